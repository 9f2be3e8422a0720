"""`--adapt auto`: decide from unlabelled photographs whether to adapt."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from aptos.base.adaptation import AutoSettings
from aptos.inference.adaptation.method import Method


class Auto(Method[AutoSettings]):
    def decide(self, batches: Sequence[Tensor], as_images: Callable[[Tensor], Tensor]) -> None:
        pass

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        return self.bridge.answer(torch.stack(self.turned(images)).mean(dim=0))
