"""`--adapt auto`: correct for another camera, and never for another mix of grades.

Batch statistics make any set look like the training set, so they also make a sick one look healthier. Here the
photographs are compared with the training photographs *in the mix of grades that suits them best*. If they still
differ, a filter on the crops is tried, and then the batch-norm statistics or the level of the scores are corrected.
Then the network is fixed, and grades each photograph by itself.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aptos.base.adaptation import AutoSettings
from aptos.base.grades import GradeScale
from aptos.inference.adaptation.filters import FILTERS, ImageFilter
from aptos.inference.adaptation.level import find_level
from aptos.inference.adaptation.method import DrawCrops, Method, ToImages
from aptos.inference.adaptation.norms import batch_norms, stored_statistics, watching
from aptos.inference.adaptation.profile import Reference, early_norms, observe
from aptos.model.feature_statistics import channel_statistics
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig
from aptos.utils.errors import AptosError, pluralize

FEWEST = 32  # photographs whose statistics can be trusted
NEARER = 0.7  # a filter must shrink the distance to this share
EVEN_CROP = "even"  # it evens out light, colour and contrast, which is all that new batch-norm statistics would repair
ROUNDS = 6
SETTLED = 0.02  # the share of photographs that may still change their grade
BROKEN = 0.85  # scores that correlate less with those of a renormalised network have lost their order


def _in_passes(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    for images in batches:
        yield from images.split(DeviceConfig(images.device, images.dtype).pass_size(images.shape[-1]))


def _mapping(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift that take each channel's mean and standard deviation to those wanted."""
    scale = (wanted[1] / found[1]).clamp(0.1, 10)
    return scale, wanted[0] - scale * found[0]


def _renormalised(network: Grader, batches: Iterable[Tensor]) -> Grader:
    """A copy whose batch norms all store these photographs' statistics.

    Its scores may have the wrong level, but their order outlasts most shifts. So it can judge a gentler correction.
    """
    network = copy.deepcopy(network)
    for layer in batch_norms(network):
        layer.train().reset_running_stats()
        layer.momentum = None  # the plain mean over the batches
    for images in batches:
        network(images)
    return network.eval()


class Auto(Method[AutoSettings]):
    reason = ""  # for what it has decided

    def prepare(self, draw: DrawCrops, to_images: ToImages) -> nn.Module:
        self.decide(list(draw(self.settings.sample, 32)), to_images)
        return self.info.model if self.idle else self.model

    @torch.no_grad()
    def decide(self, batches: Sequence[Tensor], as_images: ToImages = torch.clone) -> None:
        """Once, from random batches of about 32 of the photographs. `as_images` makes each the network's input."""
        network, number, self.idle = self.model, sum(map(len, batches)), True
        if not (layers := early_norms(network)):
            self.reason = "Chose no adaptation: this network has no batch norm, in which a camera would show."
        elif not isinstance(network, Grader) or network.description.profile is None:
            self.reason = (
                "Chose no adaptation: this model has no profile of its training photographs to compare with. "
                "A run's model.safetensors has one, at its own image size."
            )
        elif number < FEWEST:
            self.reason = (
                f"Chose no adaptation: {pluralize(number, 'photograph')} cannot show a shift; it takes {FEWEST}."
            )
        else:
            reference = Reference.of(network.description.profile, sum(layer.num_features for layer in layers))
            self._examine(network, reference, batches, as_images)

    def _examine(self, network: Grader, reference: Reference, batches: Sequence[Tensor], as_images: ToImages) -> None:
        statistics, scores = observe(network, _in_passes(map(as_images, batches)))
        distance, threshold = reference.distance(statistics), self.settings.threshold
        measured = f"(distance {distance:.2f} on {len(scores)} photographs; the threshold is {threshold:g})"
        if not distance > threshold:
            self.reason = f"Chose no adaptation: they look like the training ones, grades aside {measured}."
            return

        done, first = [], as_images(batches[0])
        if chosen := self._best_filter(network, reference, first, reference.distance(statistics[: len(first)])):
            background = self.info.background
            network.register_forward_pre_hook(lambda _, inputs: chosen.apply(inputs[0], background))
            scores = observe(network, _in_passes(map(as_images, batches)))[1]
            done.append(f"{chosen.verb} the crops")
        if network.description.crop_spec.crop != EVEN_CROP:
            layers = self._correct_norms(network, reference, scores, batches, as_images)
            done += [f"corrected the batch norms in {layers}"] if layers else []
        elif self.settings.level and (level := find_level(scores, self.info.cut_points)):
            self.level = level
            done.append(f"took the lowest scores for healthy eyes and lowered them by {level.peak - level.wanted:.2f}")

        self.idle = not done
        if self.idle:
            self.reason = f"Chose no adaptation: the camera differs {measured}, but no correction suits it."
        else:
            self.reason = f"Corrected for another camera {measured}: {'; '.join(done)}."

    def _best_filter(self, network: Grader, reference: Reference, images: Tensor, now: float) -> ImageFilter | None:
        """The one that brings these images nearest to the training ones, if that is clearly nearer than `now`."""
        filtered = (_in_passes([one.apply(images, self.info.background)]) for one in FILTERS)
        distances = [reference.distance(observe(network, passes)[0]) for passes in filtered]
        return FILTERS[np.argmin(distances)] if min(distances) < NEARER * now else None

    def _correct_norms(
        self, network: Grader, reference: Reference, before: np.ndarray, batches: Sequence[Tensor], as_images: ToImages
    ) -> str:
        """Returns which layers were corrected, if any.

        Correcting the early layers can amplify noise, so it must agree with a renormalised network better than before.
        """
        untouched, renormalised = copy.deepcopy(network), _renormalised(network, map(as_images, batches))
        scale = network.description.scale
        after = self._correct(reference, scale, scale.round(before), batches, as_images)
        second = observe(renormalised, _in_passes(map(as_images, batches)))[1]
        with np.errstate(invalid="ignore"):  # equal scores have no order to agree with
            plain, corrected = np.nan_to_num(np.corrcoef([second, before, after])[0, 1:])
        if max(plain, corrected) < BROKEN:
            self.model = renormalised
            return "all layers, which pulls the mix of grades towards the training one"
        if corrected < plain:
            self.model = untouched
            return ""
        return "the early layers"

    def _correct(
        self,
        reference: Reference,
        scale: GradeScale,
        grades: np.ndarray,
        batches: Sequence[Tensor],
        as_images: ToImages,
    ) -> np.ndarray:
        """Change the stored statistics of the early layers. Returns the last round's scores."""
        layers = early_norms(self.model)
        wanted: dict[nn.Module, Tensor] = {}
        found: dict[nn.Module, list[Tensor]] = {}

        def map_batch(layer: nn.Module, values: Tensor) -> Tensor:
            found.setdefault(layer, []).append(statistics := channel_statistics(values))
            shape = (-1, *[1] * (values.ndim - 2))
            scale, shift = _mapping(statistics.mean(dim=0), wanted[layer])
            return torch.addcmul(shift.view(shape), values, scale.view(shape))

        for _ in range(ROUNDS):
            mix = reference.mix_of(grades)
            expected = torch.from_numpy(reference.expected(mix)).to(stored_statistics(layers[0])[0])
            wanted.update(zip(layers, expected.split([layer.num_features for layer in layers], dim=1), strict=True))
            found.clear()
            with watching(layers, map_batch):
                scores = torch.cat([self.head.answer(self.forward(as_images(batch))) for batch in batches])
            grades = scale.round(scores.cpu().numpy())
            if np.abs(reference.mix_of(grades) - mix).sum() / 2 <= SETTLED:
                break

        for layer in filter(found.__contains__, layers):  # the mapping folds into this copy's stored statistics
            gain, shift = _mapping(torch.cat(found[layer]).mean(dim=0), wanted[layer])
            mean, variance = stored_statistics(layer)
            layer.running_mean = (mean - shift) / gain
            layer.running_var = (variance + layer.eps) / gain**2 - layer.eps
        return scores.cpu().numpy()

    def answer(self, images: Tensor, ids: Sequence[str] | None) -> Tensor:
        if not self.reason:
            raise AptosError("auto must see the photographs first. Call its decide() with some batches of them.")
        scores = self.head.answer(torch.stack(self.turned(images)).mean(dim=0))
        return self.level(scores) if self.level else scores

    @property
    def notes(self) -> list[str]:
        return [self.reason]
