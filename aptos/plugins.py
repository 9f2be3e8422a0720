"""What your own code imports to add a part. docs/extending.md has an example of each kind.

    from aptos.plugins import register

    @register("crop", "green")
    def green(retina, size):
        return retina[..., [1, 1, 1]]

Give the file to a command with `--plugin FILE`, or import it in Python.
"""

from aptos.base.callback import Callback
from aptos.base.registry import register
from aptos.data_loader.transforms import Transform
from aptos.images.crops import scale_to
from aptos.model.losses import Loss
from aptos.model.optimizers import Optimizer
from aptos.model.schedules import Position, Schedule
from aptos.trainer.recipe import Recipe  # noqa: F401  (so that every built-in part has taken its name)

__all__ = ["Callback", "Loss", "Optimizer", "Position", "Schedule", "Transform", "register", "scale_to"]
