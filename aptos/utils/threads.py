"""How the libraries' threads wait for work. This module does not import torch."""

import os

# By default an idle thread of torch spins for milliseconds. If another program has one of the cores, it spins on the
# core that its late partner needs, at every one of a step's thousands of operations. These make it sleep soon instead.
_SHORT_WAITS = {
    "GOMP_SPINCOUNT": "3000",  # GNU's OpenMP, as on Linux
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's
}


def shorten_spinning() -> None:
    """It must come before torch is imported, and lasts for the process. What the user has set stays."""
    if not any(name in os.environ for name in (*_SHORT_WAITS, "OMP_WAIT_POLICY")):
        os.environ.update(_SHORT_WAITS)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # each core already has a photograph of its own
