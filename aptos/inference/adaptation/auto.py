"""`--adapt auto`: filter the crops of another camera, and never correct for another mix of grades.

The photographs are compared with the training photographs *in the mix of grades that suits them best*. If they still
differ, and a filter brings them clearly nearer, it goes in front of the network. The network itself never changes:
new batch-norm statistics, or a new level of the scores, would rest on a guess about who is healthy.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aptos.base.adaptation import AutoSettings
from aptos.inference.adaptation.filters import FILTERS, ImageFilter
from aptos.inference.adaptation.method import DrawCrops, Method, ToImages
from aptos.inference.adaptation.profile import Reference, early_norms, observe
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, pluralize

FEWEST = 32  # photographs whose statistics can be trusted
NEARER = 0.7  # a filter must shrink the distance to this share


def _in_passes(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    for images in batches:
        yield from images.split(DeviceConfig(images.device, images.dtype).pass_size(images.shape[-1]))


class Auto(Method[AutoSettings]):
    chosen: ImageFilter | None = None
    reason = ""  # for what it has decided

    def prepare(self, draw: DrawCrops, to_images: ToImages) -> nn.Module:
        self.decide(list(draw(self.settings.sample, FEWEST)), to_images)
        return self.model if self.chosen else self.info.model

    def decide(self, batches: Sequence[Tensor], as_images: ToImages = torch.clone) -> None:
        """Once, from random batches of about 32 of the photographs. `as_images` makes each the network's input."""
        self.chosen, reason = self._choose(batches, as_images)
        if chosen := self.chosen:
            background = self.info.background
            self.model.register_forward_pre_hook(lambda _, inputs: chosen.apply(inputs[0], background))
        self.reason = f"{'Corrected for another camera' if chosen else 'Chose no adaptation'}: {reason}."

    def _choose(self, batches: Sequence[Tensor], as_images: ToImages) -> tuple[ImageFilter | None, str]:
        network, number = self.model, sum(map(len, batches))
        if not (layers := early_norms(network)):
            return None, "this network has no batch norm, in which a camera would show"
        if not isinstance(network, Grader) or network.description.profile is None:
            return None, (
                "this model has no profile of its training photographs to compare with. "
                "A run's model.safetensors has one, at its own image size"
            )
        if number < FEWEST:
            return None, f"{pluralize(number, 'photograph')} cannot show a shift; it takes {FEWEST}"

        reference = Reference.of(network.description.profile, sum(layer.num_features for layer in layers))
        statistics, _ = observe(network, _in_passes(map(as_images, batches)))
        distance, threshold = reference.distance(statistics), self.settings.threshold
        measured = f"(distance {distance:.2f} on {number} photographs; the threshold is {threshold:g})"
        if not distance > threshold:
            return None, f"they look like the training ones, grades aside {measured}"

        first = as_images(batches[0])
        filtered = (_in_passes([one.apply(first, self.info.background)]) for one in FILTERS)
        distances = [reference.distance(observe(network, passes)[0]) for passes in filtered]
        if not min(distances) < NEARER * reference.distance(statistics[: len(first)]):
            return None, f"the camera differs {measured}, but no filter suits it"
        best = FILTERS[np.argmin(distances)]
        return best, f"{best.verb} the crops {measured}"

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        if not self.reason:
            raise AptosError("auto must see the photographs first. Call its decide() with some batches of them.")
        return self.plain_answer(images)

    @property
    def notes(self) -> list[str]:
        return [self.reason]
