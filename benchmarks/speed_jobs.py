"""The timed jobs of `speed.py` and `speed_gpu.py`, which run each in a process of its own.

A job works in the folder that `speed_data.py` filled, and most give photographs per second. It imports what it needs
itself, so that no side pays for another's libraries or gains from its settings.
"""

import sys
import tempfile
import time
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, repeat
from pathlib import Path
from statistics import median
from typing import NamedTuple

from aptos.utils.allocator import collect_garbage_seldom, keep_freed_memory
from aptos.utils.threads import shorten_spinning


class Case(NamedTuple):
    """An EfficientNet or a MobileNet, and where it runs."""

    name: str = "b2"
    size: int = 256
    batch: int = 32
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{'MobileNetV3' if self.name == 'mobile' else self.name.upper()} at {self.size} px"

    @property
    def model(self) -> str:
        return f"{self.name}.safetensors"


class Plan(NamedTuple):
    """How large the jobs of `speed.py` are."""

    large: Case
    small: Case
    graded: int  # photographs in a whole `predict` command
    thumbnails: int
    changes: list[str]  # to the presets


FULL = Plan(Case(), Case("mobile", 288), 300, 4000, [])
TRIAL = Plan(Case("b0", 32, 2), Case("mobile", 32), 4, 200, ["data.img_size=64"])


def _as_the_command_line(huge: bool = True) -> None:
    shorten_spinning()
    collect_garbage_seldom()
    keep_freed_memory(huge)


def files(folder: str) -> list[Path]:
    return sorted(Path(folder).iterdir())


def rate(work: Callable[[], object], photographs: int, rounds: int = 3, warm_up: int = 1) -> float:
    """Of the median round."""
    seconds = []
    for _ in range(warm_up + rounds):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return photographs / median(seconds[warm_up:])


def in_turns(*sides: Callable[[], object], rounds: int) -> list[float]:
    """The median seconds of each, after a warm-up. Taking turns spreads the machine's moods over all."""
    seconds = [[1 / rate(side, 1, rounds=1, warm_up=0) for side in sides] for _ in range(1 + rounds)]
    return [median(own) for own in zip(*seconds[1:], strict=True)]


def step_rate(step: Callable[[], object], case: Case, cpu_rounds: int = 5) -> float:
    """On a GPU a round has many steps, and waits for the card only at its end."""
    if case.device == "cpu":
        return rate(step, case.batch, cpu_rounds, warm_up=2)
    import torch

    def steps() -> None:
        for _ in range(12):  # Ranger's Lookahead acts in every sixth
            step()
        torch.cuda.synchronize()

    return rate(steps, 12 * case.batch)


def config(case: Case, folder: str, **training: object) -> dict:
    """The 2019 project's settings, with this package's usual augmentation and erasing."""
    data = {"train": [{"labels": f"{folder}.csv", "images": folder}], "img_size": case.size, "holdout": 0}
    arch = {"type": f"tf_efficientnet_{case.name}", "args": {"pretrained": False, "dropout": 0.3, "drop_path": 0.2}}
    if case.name == "mobile":
        arch = {"type": "mobilenetv3_large_100", "args": {"pretrained": False, "stride": 16, "pooling": "peak"}}
    return {
        "device": case.device,
        "data": data | {"crop": "even"},
        "augmentation": {"erase": 0.8},
        "arch": arch,
        "optimizer": {"type": "ranger", "args": {"lr": 1e-4}},
        "training": {"batch_size": case.batch, "epochs": 100, "tensorboard": False, **training},
    }


def preset(name: str, changes: list[str]):
    """The config that `aptos init` writes for the full-size JPEGs, with random weights."""
    from aptos.trainer.config_loading import load_config
    from aptos.trainer.presets import fitted_values, render_preset
    from aptos.utils.yaml_files import parse_yaml

    sources = [{"labels": "jpeg.csv", "images": "jpeg"}]
    text = render_preset(name, name=name, sources=sources, **fitted_values(name, files("jpeg")))
    return load_config(parse_yaml(text, name), ["device=cpu", "data.holdout=0", "arch.args.pretrained=false", *changes])


def cached_rows(settings):
    """32 rows, with all in the cache that `degrade` would put there in the first epochs."""
    from aptos.data_loader.cache import Cache
    from aptos.data_loader.sources import prepare_rows

    rows = prepare_rows(settings.data).sample(32, replace=True, random_state=0)
    cache = Cache(settings.data.cache_dir, settings.data.crop_spec)
    for path, digest in zip(rows["path"], rows["digest"], strict=True):
        cache.retina(path, digest)
    return rows.reset_index(drop=True)


def load_preset(changes: list[str]) -> tuple[int, float, float]:
    """The image size, and a worker's mean milliseconds for a batch: with the `gpu` preset, and with no augmentation."""
    _as_the_command_line()
    from aptos.data_loader.batches import CropDataset, Draw

    settings = preset("gpu", changes)
    rows, draws = cached_rows(settings), [Draw(list(range(32)), position=(number,)) for number in range(20)]

    def load(crops: CropDataset) -> None:
        for draw in draws:
            crops.load(draw)

    sides = (partial(load, CropDataset(rows, settings.data, one)) for one in (settings.augmentation, None))
    return settings.data.img_size, *(1000 * seconds / len(draws) for seconds in in_turns(*sides, rounds=3))


def prepare_and_decode(size: int, times: int) -> tuple[float, float]:
    """All of `aptos prepare`, with the labels, the search for duplicates and the folds; and `decode`."""
    _as_the_command_line(huge=False)
    from aptos.base.config import Config
    from aptos.data_loader.sources import prepare_rows

    data, caches = Config(**config(Case(size=size), "jpeg")).data, count()
    with tempfile.TemporaryDirectory() as root:
        fresh = (data.model_copy(update={"cache_dir": Path(root, str(number))}) for number in caches)
        ours, theirs = in_turns(lambda: prepare_rows(next(fresh)), partial(_decode, files("jpeg"), times), rounds=3)
    return len(files("jpeg")) / ours, len(files("jpeg")) / theirs


def prepare_2019() -> float:
    import way_2019

    with tempfile.TemporaryDirectory() as out:
        return rate(lambda: way_2019.prepare(files("few"), Path(out)), len(files("few")), rounds=1, warm_up=0)


def _decode(paths: list[Path], times: int) -> None:
    """On every core, and `times` smaller. An eighth is the least that the format allows."""
    import cv2

    from aptos.utils.progress import in_threads

    flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{times}")
    list(in_threads(lambda path: cv2.imread(str(path), flags).shape, paths))


def decode(folder: str) -> float:
    return rate(partial(_decode, files(folder), 8), len(files(folder)))


def decode_torchvision(case: Case) -> float:
    """On the device, which only decodes at full size. It then reduces them, and sends them to the host for cropping."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    paths = files("many")[: 2 * case.batch]

    def work() -> None:
        for start in range(0, len(paths), case.batch):
            data = [read_file(str(path)) for path in paths[start : start + case.batch]]
            for image in decode_jpeg(data, ImageReadMode.RGB, device=case.device):
                torch.nn.functional.avg_pool2d(image.half(), 8).byte().cpu()

    return rate(work, len(paths))


@contextmanager
def training(settings, rows) -> Iterator:
    """The package's own trainer, and a function that takes its next step."""
    from aptos.base.run import FoldFolder
    from aptos.data_loader.batches import TrainingBatches
    from aptos.trainer.fine_tuning import load_initial_weights
    from aptos.trainer.lesion_finding import finds_lesions
    from aptos.trainer.trainer import Trainer
    from aptos.utils.devices import DeviceConfig
    from aptos.utils.distributed import ProcessGroup

    network = load_initial_weights(settings, 0, None).network
    batches = TrainingBatches(rows, settings, 0, ProcessGroup())
    device_config = DeviceConfig.for_training(settings.device, settings.training.precision, settings.data.img_size)
    trainer = Trainer(
        network, batches, rows[:0], settings, device_config, FoldFolder(Path("fold")), finds_lesions(settings, None)
    )

    def step() -> None:
        trainer.train_step()
        trainer.step += 1

    with trainer.running():
        yield trainer, step
    if getattr(trainer.objective.faster, "failed", False):
        raise RuntimeError("The steps could not be compiled.")


def _training_case(case: Case, compile: bool = False):
    _as_the_command_line()
    from aptos.base.config import Config
    from aptos.data_loader.sources import prepare_rows

    settings = Config(**config(case, "small", compile=compile))
    return training(settings, prepare_rows(settings.data))


def train(case: Case) -> float:
    with _training_case(case) as (_, step):
        return step_rate(step, case)


def train_and_unloaded(case: Case, compile: bool) -> tuple[float, float]:
    """The second rate is of the same loop on one batch, which is already on the device."""
    with _training_case(case, compile) as (trainer, step):
        loaded, batch = step_rate(step, case), next(trainer.stream)
        trainer.stream = repeat(replace(batch, crops=batch.crops.to(case.device)))
        return loaded, step_rate(step, case)


def train_laptop(changes: list[str]) -> tuple[int, float, float]:
    """The image size, the rate of the preset's epochs, and that of the same steps with nothing to load or augment."""
    _as_the_command_line()
    from unittest.mock import patch

    settings = preset("laptop", ["sampler.epoch_batches=200", *changes])
    with training(settings, cached_rows(settings)) as (trainer, step):

        def step_in_memory() -> None:
            inputs = trainer.inputs, trainer.inputs.new_ones(len(trainer.inputs))
            with patch.multiple(trainer, stream=repeat(None), _inputs=lambda *_: inputs):
                trainer.train_step()

        seconds = in_turns(step, step_in_memory, rounds=8)
    return settings.data.img_size, *(settings.training.batch_size / one for one in seconds)


def train_preset(settings: object) -> tuple[float, dict]:
    """The seconds that a whole run takes from an empty cache, and its figures."""
    _as_the_command_line()
    import aptos

    started = time.perf_counter()
    run = aptos.train(settings, "preset-run")
    return time.perf_counter() - started, run.metrics


def train_2019(case: Case) -> float:
    import torch
    import way_2019

    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as crops:
        way_2019.prepare(files("small"), Path(crops))
        steps = way_2019.training_steps(files(crops), case.name, case.size, case.batch, torch.device(case.device))
        with closing(steps):
            return step_rate(lambda: next(steps), case, cpu_rounds=2)


def _timm(case: Case):
    """It gets the package's layout, precision and allocator setting."""
    import timm

    from aptos.utils.devices import DeviceConfig

    keep_freed_memory()
    network = timm.create_model(f"tf_efficientnet_{case.name}", num_classes=1, drop_rate=0.3, drop_path_rate=0.2)
    device_config = DeviceConfig.pick(case.device)
    return device_config.place(network), device_config


def _images(number: int, case: Case):
    import torch

    return torch.rand(number, case.size, case.size, 3, device=case.device).permute(0, 3, 1, 2)


def train_timm(case: Case) -> float:
    import torch

    torch.backends.cudnn.benchmark = True
    (network, device_config), images = _timm(case), _images(case.batch, case)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def step() -> None:
        with device_config.autocast():
            outputs = network(images)
        outputs.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step_rate(step, case)


def _grading(case: Case, **options: str) -> tuple[object, Callable[[], float]]:
    """A model that is loaded and warmed up, and a function that times it."""
    _as_the_command_line()
    import aptos

    predictor, on_cpu = aptos.load(case.model, device=case.device, **options), case.device == "cpu"
    paths = files("many")[: 32 if on_cpu else None]
    predictor.predict(paths)
    return predictor, lambda: rate(lambda: predictor.predict(paths), len(paths), rounds=3 if on_cpu else 1, warm_up=0)


def predict(case: Case, runtime: str) -> float:
    return _grading(case, runtime=runtime)[1]()


def predict_and_unloaded(case: Case, precision: str) -> tuple[float, float]:
    """The second rate is on a crop that is already made."""
    from aptos.inference.stream import PhotographStream

    predictor, measure = _grading(case, precision=precision)
    loaded, crops = measure(), predictor.stream("many").crop("0")
    PhotographStream.crop = lambda self, id_code: crops
    return loaded, measure()


def predict_2019(case: Case) -> float:
    import torch
    import way_2019

    grade, paths = way_2019.grader(case.name, case.size, torch.device(case.device)), files("many")
    if case.device != "cpu":
        grade(paths[: way_2019.WORKERS])
    paths = paths[: (6 if case.device == "cpu" else 12) * way_2019.WORKERS]
    return rate(lambda: grade(paths), len(paths), rounds=1, warm_up=0)


def predict_timm(case: Case) -> float:
    """Four views of each photograph, in batches of the size that suits the device."""
    import torch

    network, device_config = _timm(case)
    images = _images(device_config.pass_size(case.size), case)
    torch.optim.swa_utils.update_bn([images], network)  # or the activations fade into numbers that a CPU is slow with
    with torch.inference_mode():
        return rate(lambda: network.eval()(images).cpu(), len(images), rounds=15, warm_up=2) / 4


def memo(case: Case) -> float:
    _as_the_command_line()
    import aptos

    predictor, paths = aptos.load(case.model, device=case.device), files("many")[: 2 if case.device == "cpu" else 16]
    predictor.predict(paths[:1], adapt="memo", come=True)
    return rate(lambda: predictor.predict(paths, adapt="memo", come=True), len(paths), rounds=1, warm_up=0)


if __name__ == "__main__":
    job, arguments = sys.argv[1:]
    print(globals()[job](*(Case(*one) if isinstance(one, tuple) else one for one in literal_eval(arguments))))
