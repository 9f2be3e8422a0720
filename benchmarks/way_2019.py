"""The 2019 project's way of preparing, training and predicting, rewritten for timing.

It gets the benefit of the doubt: every core, and one crop per photograph where the original cropped in every pass.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from efficientnet_pytorch import EfficientNet
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

WORKERS = min(16, cpu_count())
PREDICTION_BATCH = 64
NORMALIZE = transforms.Normalize((0.619, 0.568, 0.530), (0.123, 0.099, 0.067))


def retina_box(image: np.ndarray) -> tuple[slice, slice]:
    lit = (cv2.GaussianBlur(image, (7, 7), 0) > 12).any(axis=2)
    rows, columns = np.flatnonzero(lit.any(axis=1)), np.flatnonzero(lit.any(axis=0))
    return slice(rows[0], rows[-1]), slice(columns[0], columns[-1])


def tight_crop(path: Path) -> np.ndarray:
    image = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
    image = image[retina_box(image)]
    height, width = image.shape[:2]
    side = min(int(0.87 * width), height)
    top, left = (height - side) // 2, (width - side) // 2
    return cv2.resize(image[top : top + side, left : left + side], (600, 600), interpolation=cv2.INTER_AREA)


def prepare(paths: list[Path], out: Path) -> None:
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda path: np.save(out / path.stem, tight_crop(path)), paths))


class Files(Dataset[tuple[Tensor, float]]):
    def __init__(self, paths: list[Path], read: Callable[[Path], np.ndarray], *steps: Callable) -> None:
        self.paths, self.read, self.transform = paths, read, transforms.Compose([transforms.ToPILImage(), *steps])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, float]:
        return self.transform(self.read(self.paths[index])), index % 5


def _network(name: str, device: torch.device) -> EfficientNet:
    return EfficientNet.from_name(f"efficientnet-{name}", num_classes=1).to(device)


@torch.no_grad()
def _ranger_step(weight: Tensor, mean: Tensor, square: Tensor, slow: Tensor, step: int) -> None:
    lr, b1, b2 = 1e-4, 0.95, 0.999
    mean.mul_(b1).add_(weight.grad, alpha=1 - b1)
    square.mul_(b2).addcmul_(weight.grad, weight.grad, value=1 - b2)
    limit = 2 / (1 - b2) - 1
    length = limit - 2 * step * b2**step / (1 - b2**step)
    if length > 5:
        rectifier = (1 - b2**step) * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        weight.addcdiv_(mean, square.sqrt().add_(1e-5), value=-lr * math.sqrt(rectifier) / (1 - b1**step))
    else:
        weight.add_(mean, alpha=-lr / (1 - b1**step))
    if step % 6 == 0:
        weight.copy_(slow.lerp_(weight, 0.5))


def training_steps(crops: list[Path], name: str, size: int, batch_size: int, device: torch.device) -> Iterator[None]:
    """Takes a step each time that it is advanced. `crops` are the files that `prepare` writes."""
    heavy = Files(
        crops,
        np.load,
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.RandomResizedCrop(size, scale=(0.8, 0.95)),
        transforms.ToTensor(),
        NORMALIZE,
        transforms.RandomErasing(0.8, (0.05, 0.15), (0.4, 2.5)),
    )
    loader = DataLoader(heavy, batch_size, sampler=RandomSampler(heavy, True, 10**6), num_workers=WORKERS)
    network = _network(name, device)
    states = [(w, torch.zeros_like(w), torch.zeros_like(w), w.detach().clone()) for w in network.parameters()]
    for step, (images, grades) in enumerate(loader, start=1):
        network.zero_grad()
        loss = torch.nn.functional.mse_loss(network(images.to(device))[:, 0], grades.float().to(device))
        loss.backward()
        for state in states:
            _ranger_step(*state, step)
        loss.item()
        yield


def grader(name: str, size: int, device: torch.device) -> Callable[[list[Path]], Tensor]:
    """From photographs to the mean score of four turns."""
    network = _network(name, device).eval()

    @torch.no_grad()
    def grade(paths: list[Path]) -> Tensor:
        crop = transforms.RandomResizedCrop(size, scale=(0.9, 0.98))
        medium = Files(paths, tight_crop, crop, transforms.ToTensor(), NORMALIZE)
        scores = []
        batch = min(PREDICTION_BATCH, -(-len(paths) // WORKERS))  # so that a short list keeps every worker busy
        for images, _ in DataLoader(medium, batch, num_workers=WORKERS):
            images = images.to(device)
            scores.append(torch.stack([network(images.rot90(turn, (2, 3))) for turn in range(4)]).mean(dim=0).cpu())
        return torch.cat(scores)

    return grade
