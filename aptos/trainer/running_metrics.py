"""Running totals of an epoch. They stay on the device, so that a step does not wait for it."""

import torch
from torch import Tensor

from aptos.base.grades import GradeScale
from aptos.metrics.figures import kappa


class RunningMetrics:
    """`totals` holds the cells of the confusion matrix, then the sums of the loss and of the squared error."""

    def __init__(self, scale: GradeScale, device: torch.device) -> None:
        self.size = scale.size
        self.cut_points = torch.tensor(scale.rounding, device=device)
        self.totals = torch.zeros(scale.size**2 + 2, device=device)

    def update(self, total_loss: Tensor, scores: Tensor, targets: Tensor) -> None:
        truth, grades = ((values[:, None] >= self.cut_points).sum(dim=1) for values in (targets, scores))
        self.totals.index_add_(0, self.size * truth + grades, torch.ones_like(scores))
        self.totals[-2] += total_loss
        self.totals[-1] += ((scores - targets) ** 2).sum()

    def figures(self, totals: Tensor, prefix: str = "") -> dict[str, float]:
        """From the `totals` of all processes. Each figure is over all photographs, never a mean over batches."""
        sums = totals.cpu().double().numpy()
        matrix = sums[:-2].reshape(self.size, self.size)
        number = matrix.sum()
        values = {
            "loss": sums[-2] / number,
            "qwk": kappa(matrix),
            "accuracy": matrix.trace() / number,
            "mse": sums[-1] / number,
            "n": number,
        }
        return {prefix + name: float(value) for name, value in values.items()}
