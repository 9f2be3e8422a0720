"""Heat maps: which places of a photograph raise its score, and by how much.

They are integrated gradients (Sundararajan et al., 2017) from the same eye with its detail smoothed away. The
method needs only a differentiable score, so it suits every head, pooling and backbone. It also resolves single
lesions, where a class activation map of the last features, at a 32nd of the input's size, gives one broad blob.

Only what raises the score is drawn, and every map has the same colour scale. A lesion wider than about a fifth of the
crop survives the smoothing, and is marked in part or not at all. Lesions stand in for each other, so painting over a
spot may lower the score by less than its heat.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from aptos.base.preprocessing import CropSpec
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch, Crops, CropStream
from aptos.inference.views import VIEW_COUNTS, view
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig, memory_advice

STEPS = 16  # from the smoothed eye to the real one
MEDIAN, BLUR = 1 / 4, 1 / 40  # in sides of the crop: the window that removes detail, and the sigma that calms a map
_VIEWS = VIEW_COUNTS["rot90"]


@dataclass(frozen=True)
class HeatMap:
    crop_spec: CropSpec
    crop: np.ndarray  # (S, S, 3) uint8 RGB
    heat: np.ndarray  # (S, S), from 0: the grades that 1% of the crop's area adds to the score


@dataclass(frozen=True)
class Explanation:
    score: float  # as `predict` gives it with rot90 views
    maps: list[HeatMap]  # one for each way of cropping


def _without_detail(crop: np.ndarray) -> np.ndarray:
    """A median keeps the retina's outline and colour, which a blur would not."""
    return cv2.medianBlur(crop, min(int(MEDIAN * len(crop)) | 1, 255))  # OpenCV takes no wider window


@torch.enable_grad()
def _contributions(network: Grader, crop: np.ndarray, device_config: DeviceConfig) -> np.ndarray:
    """(S, S): what each pixel's detail adds to the score. The steps take the views in turn, which averages them."""
    start, end = device_config.images(torch.from_numpy(np.stack([_without_detail(crop), crop]))).split(1)
    gradient = torch.zeros_like(end)
    for step in range(STEPS):
        image = start.lerp(end, (step + 0.5) / STEPS).requires_grad_()
        score = network.score(network(view(image, step % _VIEWS).contiguous(memory_format=device_config.layout)))
        gradient += torch.autograd.grad(score, image)[0] / STEPS
    return (gradient * (end - start))[0].sum(dim=0).cpu().numpy()


def _heat_map(members: list[Member], crops: Crops, score: float) -> HeatMap:
    """Of members that differ at most in size, and whose mean score is `score`."""
    crop_spec = max((member.crop_spec for member in members), key=lambda crop_spec: crop_spec.img_size)
    size, densities = crop_spec.img_size, []
    for member in members:
        pixels = _contributions(member.network, crops[member.crop_spec][0], member.device_config)
        densities.append(cv2.resize(pixels * pixels.size, (size, size)))
    density = np.average(densities, axis=0, weights=[member.weight for member in members])
    heat = cv2.GaussianBlur(density, (0, 0), BLUR * size).clip(min=0)
    # In a healthy eye, what raises the score and what lowers it cancel. So all heat together is at most the score.
    heat *= np.clip(score / max(heat.mean(), 1e-6), 0, 1)
    return HeatMap(crop_spec, crops[crop_spec][0], heat / 100)


@memory_advice("Use --device cpu.")
def explain_stream(model: Scorer, stream: CropStream, show: Callable[[str, Explanation], object]) -> None:
    """Call `show` with the id and the explanation of each photograph that can be graded.

    Members that differ only in size share a map. Other crops show other parts of the retina, and get their own.
    """
    alike = defaultdict(list)
    for member in model.members:
        alike[member.network.description.crop_spec.crop, member.crop_spec.fit].append(member)

    def explain(batch: CropBatch) -> None:
        if batch.rows[0] not in stream.failures:
            scores = [Scorer(members).score_batch(batch, _VIEWS).item() for members in (model.members, *alike.values())]
            maps = [
                _heat_map(members, batch.crops, own) for members, own in zip(alike.values(), scores[1:], strict=True)
            ]
            show(batch.ids[0], Explanation(scores[0], maps))

    model.scores(stream, _VIEWS, batch_size=1, on_batch=[explain])
