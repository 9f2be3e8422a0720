"""SAR (Niu et al., 2023): Tent on reliable images, towards flat minima, starting again if the model collapses."""

import math

from torch import Tensor, nn

from aptos.base.adaptation import SarSettings
from aptos.inference.adaptation.method import ParameterUpdater
from aptos.inference.adaptation.norms import below_the_top
from aptos.inference.adaptation.online import OnlineMethod, entropy_margin


class Sar(OnlineMethod[SarSettings]):
    recent: float | None = None  # moving average of the loss

    def layers_to_adapt(self, images: Tensor) -> list[nn.Module]:
        return below_the_top(self.norms, lambda: self.forward(images[:2]), len(images[:2]))

    def update(self, updater: ParameterUpdater, images: Tensor, logits: Tensor) -> int:
        classes, entropies = logits.shape[1], self.entropy(logits)
        margin = entropy_margin(self.settings, classes)
        kept = entropies < margin
        uphill = updater.gradients(entropies[kept].mean()) if kept.any() else None
        if uphill is None:
            return 0

        # The gradient is taken at the worst place nearby, and applied here.
        here, scale = updater.snapshot(), self.settings.rho / (nn.utils.get_total_norm(uphill) + 1e-12)
        updater.move_to([value + scale * slope for value, slope in zip(here, uphill, strict=True)])
        entropies = self.entropy(self.head.logits(self.forward(images)))
        kept &= entropies < margin
        loss = entropies[kept].mean()
        gradients = updater.gradients(loss) if kept.any() else None
        updater.move_to(here)

        if updater.step(gradients):
            self.recent = loss.item() if self.recent is None else 0.9 * self.recent + 0.1 * loss.item()
            threshold = self.settings.reset_threshold
            if self.recent < (0.2 * math.log(classes) / math.log(1000) if threshold is None else threshold):
                self.reset()
                self.counts["resets"] += 1
        return int(kept.sum())

    def reset(self) -> None:
        super().reset()
        self.recent = None
