"""What trainers and predictors may expect of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class BaseModel(nn.Module, ABC):
    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) float RGB in 0..1 to the head's raw outputs, (B, N) float32."""

    @abstractmethod
    def score(self, outputs: Tensor) -> Tensor:
        """Raw outputs to (B,) scores on the scale of the grades."""

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())
