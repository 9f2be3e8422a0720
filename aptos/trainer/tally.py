"""Running totals of an epoch. They stay on the device, so that a step does not wait for it."""

import torch
from torch import Tensor

from aptos.base.grades import GRADES
from aptos.model.metrics import kappa

_CELLS = GRADES**2


def empty_tally(device: torch.device) -> Tensor:
    """The cells of the confusion matrix, then the sums of the loss and of the squared error."""
    return torch.zeros(_CELLS + 2, device=device)


def add_batch(tally: Tensor, total_loss: Tensor, scores: Tensor, targets: Tensor) -> None:
    truth, grades = ((values + 0.5).floor().nan_to_num().clamp(0, GRADES - 1).long() for values in (targets, scores))
    tally.index_add_(0, GRADES * truth + grades, torch.ones_like(scores))
    tally[_CELLS] += total_loss
    tally[_CELLS + 1] += ((scores - targets) ** 2).sum()


def figures(tally: Tensor, prefix: str = "") -> dict[str, float]:
    """Each figure over all photographs at once, never as a mean over batches."""
    totals = tally.cpu().double().numpy()
    matrix, number = totals[:_CELLS].reshape(GRADES, GRADES), totals[:_CELLS].sum()
    values = {
        "loss": totals[_CELLS] / number,
        "qwk": kappa(matrix),
        "accuracy": matrix.trace() / number,
        "mse": totals[_CELLS + 1] / number,
        "n": number,
    }
    return {prefix + name: float(value) for name, value in values.items()}
