"""What the predictor expects of each network that it averages. This module does not import torch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.inference.stream import CropBatch, CropStream
from aptos.model.description import ModelDescription
from aptos.model.heads import HEADS
from aptos.model.onnx_file import needs_weights

if TYPE_CHECKING:
    from torch import nn

    from aptos.model.network import Grader
    from aptos.utils.devices import DeviceConfig


class Member(ABC):
    """Turns a batch of crops into raw outputs. `origin` names its file in messages."""

    runtime: str  # where it runs, for a reader
    batch_size: int  # the number of crops that suits one forward pass
    concurrent = False  # a call takes one core, so several batches should be scored at a time
    draws_views = False  # it is given each crop once, and draws and pools views of its own
    cache_entry: Path | None = None  # where its conversion for ONNX Runtime is kept, if it is ever converted

    def __init__(self, description: ModelDescription, origin: object, weight: float = 1) -> None:
        self.description, self.origin, self.weight = description, str(origin), weight

    @abstractmethod
    def outputs(self, crops: np.ndarray, ids: Sequence[str]) -> np.ndarray:
        """From (B, S, S, 3) uint8 RGB crops, and the id of each, to (B, N) raw outputs."""

    def save(self, stem: Path) -> Path:
        """Write a model file of this member alone, at `stem` with the suffix of its kind."""
        from aptos.model.model_file import write_model

        write_model(path := stem.with_suffix(".safetensors"), self.description, self.network.state_dict())
        return path

    @property
    def crop_spec(self) -> CropSpec:
        return self.description.crop_spec

    def score(self, outputs: np.ndarray) -> np.ndarray:
        return HEADS[self.description.head].score(outputs)

    def batches(self, stream: CropStream, size: int) -> Iterator[CropBatch]:
        """A member that learns from the batches chooses their size and order."""
        return stream.batches(size)

    def with_weight(self, weight: float) -> Self:
        member = copy.copy(self)
        member.weight = weight
        return member

    @property
    def network(self) -> "Grader":
        """The torch network, for work that needs weights or gradients."""
        raise needs_weights(self.origin)

    @cached_property
    def device_config(self) -> "DeviceConfig":
        """Where the tensors belong that are given to `network` or `as_module`."""
        from aptos.utils.devices import DeviceConfig

        return DeviceConfig.pick("cpu", "fp32")

    def as_module(self) -> "nn.Module":
        """A torch module from (B, 3, S, S) images in 0..1 to raw outputs, for work that only calls the network."""
        return self.network
