"""The timed jobs of `speed.py`. Each runs in a process of its own, in the folder that `speed_data.py` filled.

python benchmarks/speed_jobs.py JOB DEVICE [ARGUMENT...]   prints photographs per second

A job imports what it needs itself, so that no side pays for another's libraries or gains from its settings.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count, repeat
from pathlib import Path
from statistics import median

from aptos.utils.allocator import keep_freed_memory

BACKBONE, SIZE, BATCH = "tf_efficientnet_b2", 256, 32
MODEL = "b2.safetensors"


def files(folder: str) -> list[Path]:
    return sorted(Path(folder).iterdir())


def rate(work: Callable[[], object], photographs: int, device: str = "cpu", rounds: int = 3, warm_up: int = 1) -> float:
    """Of the median round. On a GPU a round has many calls, and waits for the device only at its end."""
    calls, wait = 1, lambda: None
    if device != "cpu":
        import torch

        calls, wait, warm_up = 30, torch.accelerator.synchronize, 10 * warm_up
    for _ in range(warm_up):
        work()
    seconds = []
    for _ in range(rounds):
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        seconds.append(time.perf_counter() - started)
    return calls * photographs / median(seconds)


def config(folder: str, device: str = "cpu", **training: object) -> dict:
    """The 2019 project's settings, with this package's usual augmentation and erasing."""
    return {
        "device": device,
        "data": {"train": [{"labels": f"{folder}.csv", "images": folder}], "img_size": SIZE, "holdout": 0},
        "augmentation": {"erase": 0.8},
        "arch": {"type": BACKBONE, "args": {"pretrained": False, "dropout": 0.3, "drop_path": 0.2}},
        "optimizer": {"type": "ranger", "args": {"lr": 1e-4}},
        "training": {"batch_size": BATCH, "epochs": 1000, "tensorboard": False, "compile": False, **training},
    }


def prepare(device: str, folder: str, crop: str = "circle") -> float:
    """All of `aptos prepare`: also the labels, the search for duplicates and the folds."""
    from aptos.base.config import Config
    from aptos.data_loader.sources import prepare_rows

    data, caches = Config(**config(folder)).data.model_copy(update={"crop": crop}), count()
    with tempfile.TemporaryDirectory() as root:
        fresh = (data.model_copy(update={"cache_dir": Path(root, str(number))}) for number in caches)
        return rate(lambda: prepare_rows(next(fresh)), len(files(folder)), rounds=9)


def prepare_2019(device: str, folder: str) -> float:
    import way_2019

    Path(f"{folder}-2019").mkdir(exist_ok=True)
    return rate(
        lambda: way_2019.prepare(files(folder), Path(f"{folder}-2019")), len(files(folder)), rounds=1, warm_up=0
    )


def decode(device: str, folder: str) -> float:
    """JPEGs at an eighth of their size, the least that the format allows."""
    import cv2

    from aptos.utils.progress import in_threads

    flags = cv2.IMREAD_REDUCED_COLOR_8 if folder == "jpeg" else cv2.IMREAD_COLOR_RGB
    paths = files(folder)
    return rate(lambda: list(in_threads(lambda path: cv2.imread(str(path), flags).shape, paths)), len(paths), rounds=9)


@contextmanager
def training_step(device: str, compiled: bool = False, loading: bool = True) -> Iterator[Callable[[], None]]:
    """The step of the package's own trainer. Without `loading` it gets one finished batch again and again."""
    from aptos.base.config import Config
    from aptos.base.run import FoldFolder
    from aptos.data_loader.batches import TrainingBatches
    from aptos.data_loader.sources import prepare_rows
    from aptos.main.fine_tuning import load_initial_weights
    from aptos.trainer.trainer import Trainer
    from aptos.utils.devices import DeviceConfig
    from aptos.utils.distributed import ProcessGroup

    settings = Config(**config("small", device, compile=compiled))
    rows = prepare_rows(settings.data)
    batches, network = (
        TrainingBatches(rows, settings, 0, ProcessGroup()),
        load_initial_weights(settings, 0, None).network,
    )
    trainer = Trainer(network, batches, rows[:0], settings, DeviceConfig.pick(device), FoldFolder(Path("fold")))

    def step() -> None:
        trainer.train_step()
        trainer.step += 1

    with trainer.running():
        if not loading:
            import torch

            images = torch.rand(BATCH, 3, SIZE, SIZE, device=device).contiguous(memory_format=trainer.compute.layout)
            ready = images, torch.rand(BATCH, device=device)
            trainer.stream, trainer._inputs = repeat(None), lambda *_: ready
        yield step
        if compiled and trainer.objective.faster.failed:
            sys.exit("torch.compile failed, so the steps were not compiled.")


def train(device: str, *options: str) -> float:
    with training_step(device, "compiled" in options, "unloaded" not in options) as step:
        return rate(step, BATCH, device, rounds=5)


def train_2019(device: str) -> float:
    import torch
    import way_2019

    torch.backends.cudnn.benchmark = True
    Path("small-2019").mkdir(exist_ok=True)
    way_2019.prepare(files("small"), Path("small-2019"))
    with closing(way_2019.training_steps(files("small-2019"), SIZE, BATCH, torch.device(device))) as steps:
        return rate(lambda: next(steps), BATCH, device)


def _timm(device: str):
    """It gets the package's layout, precision and allocator setting, and a fused AdamW."""
    import timm

    from aptos.utils.devices import DeviceConfig

    compute = DeviceConfig.pick(device)
    return compute.place(timm.create_model(BACKBONE, num_classes=1, drop_rate=0.3, drop_path_rate=0.2)), compute


def _images(number: int, device: str):
    import torch

    return torch.rand(number, SIZE, SIZE, 3, device=device).permute(0, 3, 1, 2)


def train_timm(device: str) -> float:
    import torch

    from aptos.utils.devices import tuned_kernels

    (network, compute), images = _timm(device), _images(BATCH, device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def step() -> None:
        with compute.autocast():
            network(images).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with tuned_kernels():
        return rate(step, BATCH, device, rounds=5)


def predict(device: str, model: str, precision: str = "fp32") -> float:
    import aptos

    predictor, paths = aptos.load(model, device=device, precision=precision), files("many")
    paths = paths[: 8 if (device, precision) == ("cpu", "bf16") else None]  # ten times slower where it is emulated
    predictor.predict(paths[: 4 if device == "cpu" else None])
    return rate(lambda: predictor.predict(paths), len(paths), rounds=1, warm_up=0)


def predict_2019(device: str) -> float:
    import torch
    import way_2019

    grade = way_2019.grader(SIZE, torch.device(device))
    if device != "cpu":
        grade(files("many"))
    return rate(lambda: grade(files("many")), len(files("many")), rounds=1, warm_up=0)


def predict_timm(device: str) -> float:
    import torch

    network, compute = _timm(device)
    images = _images(compute.pass_size(SIZE), device)
    with torch.inference_mode():
        return rate(lambda: network.eval()(images), len(images), device, rounds=25) / 4


def predict_network(device: str, model: str) -> float:
    """`predict` on crops that are already made."""
    import aptos
    from aptos.inference.stream import PhotographStream

    predictor, paths = aptos.load(model, device=device), files("many")[: 48 if device == "cpu" else None]
    crops = predictor.stream(paths).crop(paths[0].stem)
    PhotographStream.crop = lambda self, id_code: crops
    predictor.predict(paths[: 4 if device == "cpu" else None])
    return rate(lambda: predictor.predict(paths), len(paths), rounds=1, warm_up=0)


def memo(device: str) -> float:
    import aptos

    predictor, paths = aptos.load(MODEL, device=device), files("many")[: 12 if device == "cpu" else 64]
    predictor.predict(paths[:1], adapt="memo")
    return rate(lambda: predictor.predict(paths, adapt="memo"), len(paths), rounds=1, warm_up=0)


def memo_passes(device: str) -> float:
    """Forward and backward on MEMO's views, then forward on the photograph."""
    import torch

    from aptos.base.adaptation import MemoSettings

    network, views = _timm(device)[0].eval(), _images(1 + MemoSettings().random_views, device)

    def passes() -> None:
        torch.autograd.grad(network(views).sum(), list(network.parameters()))
        with torch.no_grad():
            network(views[:1])

    return rate(passes, 1, device, rounds=9)


JOBS = (prepare, prepare_2019, decode, train, train_2019, train_timm)
JOBS += (predict, predict_2019, predict_timm, predict_network, memo, memo_passes)

if __name__ == "__main__":
    if not sys.argv[1].endswith("_2019"):
        keep_freed_memory()  # as the command line does
    print({job.__name__: job for job in JOBS}[sys.argv[1]](*sys.argv[2:]))
