"""The network: normalisation, a backbone, pooling and a head."""

import copy
import logging
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from aptos.base.base_model import BaseModel
from aptos.model.backbones import BACKBONES, TimmBackbone, build_backbone
from aptos.model.description import ModelDescription
from aptos.model.fuse_bn import fuse_batch_norms
from aptos.model.heads import HEADS
from aptos.model.pooling import POOLINGS, GeM, Peak
from aptos.utils.errors import AptosError, first_line

logger = logging.getLogger(__name__)


class Grader(BaseModel):
    """A network built from its description, with random weights."""

    mean: Tensor
    std: Tensor
    origin = ""  # a sentence for the log about the starting weights

    def __init__(self, description: ModelDescription) -> None:
        super().__init__()
        self.description = description
        self.frozen = False
        for name, values in description.normalization:
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)

        size = description.crop_spec.img_size
        self.backbone = build_backbone(description.backbone, size, description.drop_path)
        if (stride := description.stride) and not (
            isinstance(self.backbone, TimmBackbone) and self.backbone.stop_at(stride)
        ):
            logger.warning(f"Warning: {description.backbone} cannot stop at stride {stride}, so all of it runs.")
            self.description = description.model_copy(update={"stride": None})
        width = self._measure_width(size)
        self.pool: nn.Module = nn.Dropout(description.dropout)  # `avg` is the backbone's own pooling
        if description.pooling != "avg":
            self.pool = pool = POOLINGS[description.pooling](width, description.dropout)
            width = pool.width
            if description.signed_gem and isinstance(pool, GeM):
                pool.signed = any(isinstance(layer, nn.LayerNorm) for layer in self.backbone.modules())
        self.fc = nn.Linear(width, HEADS[description.head].width(description.scale.size))

    @torch.no_grad()
    def _measure_width(self, size: int) -> int:
        try:
            width = self._pool_input(self.backbone.eval()(torch.zeros(1, 3, size, size))).shape[1]
        except (RuntimeError, AssertionError) as error:
            if (name := self.description.backbone) in BACKBONES:
                raise
            fix = "Change data.img_size or --img-size."
            raise AptosError(f"{name} cannot take {size} px ({first_line(error)}). {fix}") from error
        self.backbone.train()
        return width

    def _pool_input(self, features: Tensor) -> Tensor:
        return self.backbone.pool(features) if self.description.pooling == "avg" else self.backbone.as_map(features)

    def features(self, images: Tensor) -> Tensor:
        """The backbone's last features, in its own layout; `backbone.as_map` makes them (B, C, H, W)."""
        return self.backbone((images - self.mean) / self.std)

    def local_features(self, images: Tensor) -> Tensor:
        """(B, C, H, W): the last that the network knows of each place, before it pools them."""
        features = self.backbone.as_map(self.features(images))
        return self.pool.found(features) if isinstance(self.pool, Peak) else features

    def outputs(self, features: Tensor) -> Tensor:
        pooled = self.pool(self._pool_input(features))
        # bf16 has steps of 0.016 between scores of 2 and 4, so the last layer stays in float32.
        with torch.autocast(pooled.device.type, enabled=False):
            return self.fc(pooled.to(self.fc.weight.dtype))

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(self.features(images))

    def score(self, outputs: Tensor) -> Tensor:
        return HEADS[self.description.head].score(outputs)

    def probe(self) -> Tensor:
        """A fixed input for the backbone: smooth and faint, since strong colours can blow the activations up."""
        blotches = 0.1 * torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        return nn.functional.interpolate(blotches, self.description.crop_spec.img_size, mode="bilinear").to(self.mean)

    def for_prediction(self) -> Self:
        """A faster copy of a network in eval mode, for images of its own size. It cannot be trained or saved."""
        return copy.deepcopy(self, {id(self.backbone): fuse_batch_norms(self.backbone, self.probe())})

    def freeze_backbone(self, frozen: bool) -> None:
        """A frozen backbone keeps its weights and its batch-norm statistics."""
        self.frozen = frozen
        self.backbone.requires_grad_(not frozen)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    @torch.no_grad()
    def start_head(self, mix: np.ndarray) -> None:
        """Answer with this mix of grades at first, so that early gradients do not wreck the backbone."""
        mix = mix.clip(min=1e-3)
        self.fc.weight.zero_()
        self.fc.bias.copy_(torch.from_numpy(HEADS[self.description.head].bias(mix / mix.sum())))
