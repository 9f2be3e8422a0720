"""Heat maps: which places of a photograph raise its score, and by how much.

They are integrated gradients (Sundararajan et al., 2017) from the same eye with its detail smoothed away. The
method needs only a differentiable score, so it suits every head, pooling and backbone. It also resolves single
lesions whatever the network's stride, which limits a class activation map.

Only what raises the score is drawn, and every map has the same colour scale. A lesion wider than about a fifth of the
crop survives the smoothing, and is marked in part or not at all. Lesions stand in for each other, so painting over a
spot may lower the score by less than its heat.
"""

from collections import defaultdict

import cv2
import numpy as np
import torch

from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.images.uncropping import uncrop
from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.views import VIEW_COUNTS, view
from aptos.model.network import Grader
from aptos.utils.devices import DeviceConfig, memory_advice

STEPS = VIEW_COUNTS["rot90"]  # from the smoothed eye to the real one, each in another view. More found no more lesions.
MEDIAN, BLUR = 1 / 4, 1 / 40  # in sides of the crop: the window that removes detail, and the sigma that calms a map


def _without_detail(crop: np.ndarray) -> np.ndarray:
    """A median keeps the retina's outline and colour, which a blur would not."""
    return cv2.medianBlur(crop, min(int(MEDIAN * len(crop)) | 1, 255))  # OpenCV takes no wider window


@torch.enable_grad()
def _contributions(network: Grader, ends: np.ndarray, device_config: DeviceConfig) -> np.ndarray:
    """(S, S): what each pixel adds to the score, from the first of two crops to the second."""
    start, end = device_config.images(torch.from_numpy(ends)).split(1)
    gradient = torch.zeros_like(end)
    for step in range(STEPS):
        image = start.lerp(end, (step + 0.5) / STEPS).requires_grad_()
        score = network.score(network(view(image, step).contiguous(memory_format=device_config.layout)))
        gradient += torch.autograd.grad(score, image)[0] / STEPS
    return (gradient * (end - start))[0].sum(dim=0).cpu().numpy()


def check_explainable(model: Scorer) -> None:
    """Heat maps need torch networks, which an exported model lacks."""
    for member in model.members:
        member.network  # noqa: B018


def crop_heat(member: Member, crop: np.ndarray) -> np.ndarray:
    """(S, S), from 0: the grades that 1% of the crop's area adds to the score."""
    ends = np.stack([_without_detail(crop), crop])
    pixels = _contributions(member.network, ends, member.device_config)
    heat = cv2.GaussianBlur(pixels * pixels.size, (0, 0), BLUR * len(crop)).clip(min=0)
    # The steps may miss a sudden rise, as a classifier's is, so all heat together is at least what the detail adds.
    # In a healthy eye, what raises the score and what lowers it cancel, so it is at most the score.
    without, score = member.score(member.outputs(ends, ["", ""])).tolist()
    found = float(heat.mean())
    total = min(max(found, score - without), max(score, 0))
    return heat * (total / max(found, 1e-9)) / 100


@memory_advice("Use --device cpu.")
def heat_map(model: Scorer, photograph: Photograph, cropped: bool | None = None) -> np.ndarray:
    """(H, W) float32 over the retina's box: the members' weighted mean of `crop_heat`."""
    alike = defaultdict(list)
    for member, weight in zip(model.members, model.weights.tolist(), strict=True):
        alike[member.crop_spec].append((member, weight))
    maps = []
    for crop_spec, members in alike.items():
        crop = crop_photograph(photograph, crop_spec, cropped=cropped)
        heat = np.sum([weight * crop_heat(member, crop) for member, weight in members], axis=0)
        maps.append(uncrop(np.nan_to_num(heat), photograph, crop_spec, cropped))
    return np.sum([cv2.resize(one, maps[0].shape[::-1]) for one in maps], axis=0)
