"""Exported members dressed as torch networks, for the code that works on tensors: voting, `compare` and `test`."""

from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from aptos.inference.exported.runtime import Session
from aptos.model.network import Grader
from aptos.model.onnx_file import needs_weights
from aptos.utils.progress import in_threads


class ExportedNetwork(Grader):
    """It has no layers, weights or gradients, and says so to whoever asks for them."""

    def __init__(self, session: Session) -> None:
        nn.Module.__init__(self)
        self.session, self.description = session, session.entry.description

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad:
            self._refuse()
        passes = (part.numpy() for part in images.split(self.session.pass_size))
        return torch.from_numpy(np.concatenate(list(in_threads(self.session.outputs, passes))))

    def _unchanged(self, *args: Any, **options: Any) -> Self:
        return self

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise needs_weights(self.session.where)

    __deepcopy__ = train = requires_grad_ = for_prediction = _unchanged
    state_dict = named_parameters = named_modules = features = _refuse
