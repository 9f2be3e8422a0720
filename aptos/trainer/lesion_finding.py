"""Teaching a network where lesions are, before it learns to grade.

A grade is one number for a quarter of a million pixels, of which a dozen may decide it. A mask tells the answer at
every place, so the features of lesions are learnt from far fewer pixels.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aptos.base.config import Config
from aptos.data_loader.batches import TrainingBatches
from aptos.data_loader.lesions import KINDS
from aptos.data_loader.patches import PATCHES, PatchBatches, Patches, patch_side
from aptos.model.network import Grader
from aptos.model.optimizers import restore_optimizer
from aptos.model.schedules import FlatCosine, Position
from aptos.trainer.recipe import Recipe
from aptos.utils.devices import DeviceConfig, send
from aptos.utils.errors import first_line
from aptos.utils.progress import in_threads
from aptos.utils.seeds import Stream, generator, seed_torch

logger = logging.getLogger(__name__)

RATE_FACTOR = 2.5  # on the optimiser's rate, since a label at every place makes the gradient steadier
CLIP_NORM = 5
START_LOGIT, LOSS_SCALE = -4.5, 20  # about one place in a hundred holds a lesion


def finds_lesions(config: Config, start: Path | None) -> bool:
    """Not when fine-tuning, where it would undo what a grader has learnt, nor if the backbone is never to train."""
    training = config.training
    return bool(training.lesion_finding) and start is None and training.freeze_epochs < training.epochs


def finding_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """`logits` are (N, 5, H, W): one for each of the `KINDS`, and one for blood of either kind.

    A place beside a lesion sees it too, so it counts neither way.
    """
    kinds = masks[:, None] == torch.arange(1, len(KINDS) + 1, device=masks.device).view(-1, 1, 1)
    present = torch.cat([kinds, kinds[:, :2].any(dim=1, keepdim=True)], dim=1).float()
    targets = F.adaptive_max_pool2d(present, logits.shape[2:])
    counted = 1 + targets - F.max_pool2d(targets, 3, stride=1, padding=1)
    return LOSS_SCALE * F.binary_cross_entropy_with_logits(logits, targets, counted)


class LesionFinding:
    """It trains the network in place, through a layer of its own that is dropped afterwards."""

    def __init__(self, network: Grader, width: int, batches: TrainingBatches, device_config: DeviceConfig) -> None:
        """`width` is the number of the network's local features."""
        self.network, self.patches, self.device_config = network, PatchBatches(batches), device_config
        settings, self.seed = batches.config.training, batches.seed
        photographs = settings.epochs * len(batches.sampler) * settings.batch_size
        self.step, self.steps = 0, math.ceil(settings.lesion_finding * photographs / PATCHES)
        seed_torch(generator(Stream.FINDING, *self.seed))
        self.layer = nn.Conv2d(width, len(KINDS) + 1, 1).to(device_config.device)
        self.optimizers = list(map(Recipe.of(batches.config).optimizer.for_module, (network, self.layer)))
        self.rates = [RATE_FACTOR * group["lr"] * group.get("lr_scale", 1) for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @classmethod
    @torch.no_grad()
    def of(cls, network: Grader, batches: TrainingBatches, device_config: DeviceConfig) -> Self | None:
        """None, with a warning, if the network or the photographs do not allow it."""
        side, why = patch_side(batches.config.data.img_size), "no training photograph has grade 0"
        blank = torch.zeros(1, 3, side, side, device=device_config.device)
        try:
            width = network.eval().local_features(blank).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            why = f"{network.description.backbone} cannot take patches of {side} px ({first_line(error)})"
        else:
            if (batches.grades == 0).any():
                return cls(network, width, batches, device_config)
        logger.warning(f"Warning: {why}, so training.lesion_finding is left out.")
        return None

    def _train_step(self, patches: Patches) -> Tensor:
        images, masks = (send(tensor, self.device_config.device) for tensor in patches)
        seed_torch(generator(Stream.FINDING, *self.seed, self.step + 1))
        # fp16 would need its loss scaled, so float32 takes its place.
        with self.device_config.autocast() if self.device_config.is_bf16 else nullcontext():
            features = self.network.local_features(images.contiguous(memory_format=self.device_config.layout))
        (loss := finding_loss(self.layer(features.float()) + START_LOGIT, masks)).backward()
        nn.utils.clip_grad_norm_([*self.network.parameters(), *self.layer.parameters()], CLIP_NORM)
        for group, rate in zip(self._groups(), self.rates, strict=True):
            group["lr"] = FlatCosine().rate(rate, Position(self.step, self.steps, 1))
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        return loss.detach()

    def losses(self) -> Iterator[Tensor]:
        """Takes the remaining steps, one for each loss that is asked for."""
        self.network.train()
        steps = range(self.step, self.steps)
        load = map if self.device_config.is_cpu else in_threads  # on a CPU, the network needs the cores
        for patches in load(self.patches.load, steps):
            yield self._train_step(patches)

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"step": self.step, "layer": self.layer.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.layer.load_state_dict(state["layer"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            restore_optimizer(optimizer, saved)
