import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not os.environ.get("APTOS_SHARED"):
        pytest.skip("needs real photographs: set APTOS_SHARED to their folder")
    if item.get_closest_marker("network") and not os.environ.get("APTOS_NETWORK"):
        pytest.skip("needs the network: set APTOS_NETWORK=1")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    return SHARED


SHARED = Path(os.environ.get("APTOS_SHARED", ".")).absolute()
