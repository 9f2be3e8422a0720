"""The 2019 project's configs, translated into today's schema. No other module knows their keys."""

import logging
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from aptos.base.registry import resolve
from aptos.base.schema import Component, Count, Decay, NonNegative, Share, StrictModel, validate
from aptos.utils.errors import AptosError, suggest

logger = logging.getLogger(__name__)

# The crop was a source edit in 2019, so no file of that time records it. This was the last one in use.
FINAL_CROP: Literal["tight"] = "tight"
# The authors' dropout, which efficientnet-pytorch applies by itself.
_DROPOUT = {"b0": 0.2, "b1": 0.2, "b2": 0.3, "b3": 0.3, "b4": 0.4, "b5": 0.4, "b6": 0.5, "b7": 0.5}
_METRICS = {"quadratic_weighted_kappa": "qwk", "accuracy": "accuracy", "mse": "mse", "loss": "loss"}
_LOSSES = {
    "mse_loss": "mse",
    "l1_loss": "l1",
    "ce_loss": "cross_entropy",
    "RobustLossGeneral": "robust",
    "RobustLossAdaptive": "robust_adaptive",
    "RobustLoss": "robust_adaptive",
    "WassersteinLoss": "wasserstein",
}
_PAIRS = ("MultiOptimizer", "MultiTorchScheduler", "MultiScheduler", "MultiCustomScheduler")
# Where torch's defaults, which a 2019 config relied on, are not ours.
_TORCH_DEFAULTS = {"SGD": {"momentum": 0.0}, "AdamW": {"lr": 1e-3}}


class _Verbose(StrictModel):
    verbose: int = 0


class _EffNet(_Verbose):
    num_classes: Literal[1, 5]
    pretrained: bool | str
    model: Literal["b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7"] = "b2"


class _Loader(_Verbose):
    data_dir: str
    batch_size: Count
    validation_split: Decay
    num_workers: int
    img_size: Count
    alpha: Share | None = None
    epoch_size: Count | None = None
    train: Literal[True] = True
    shuffle: bool = True


class _MixupLoader(_Loader):
    mixup: NonNegative = 0.4


class _Pair(StrictModel):
    model: Component = Field(alias="model_config")
    loss: Component = Field(alias="loss_config")


class _Training(_Verbose):
    epochs: Count
    save_period: Count
    noise_std: NonNegative = 0
    tensorboard: bool = True
    monitor: str | Literal[False] = "off"  # YAML reads a bare `off` as false
    early_stop: int | None = None


class _Testing(_Verbose):
    data_dir: str
    ensemble_size: Count
    img_size: Count
    batch_size: Count | None = None
    num_workers: int | None = None


class _Config(StrictModel):
    model_config = ConfigDict(extra="ignore")  # as in 2019

    short_name: str
    save_dir: str
    seed: int
    n_gpu: int
    arch: Component
    data_loader: Component
    metrics: list[Literal["quadratic_weighted_kappa", "accuracy", "conf_matrix", "mse"]] = []
    loss: Component
    optimizer: Component
    lr_scheduler: Component
    training: _Training
    testing: _Testing | None = None
    apex: str | None = None

    @field_validator("loss", mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


_ARCHS = {"EffNet": _EffNet, "EffNetMaxAvg": _EffNet, "ResNet18MaxAvg": _EffNet}
_LOADERS = {"NpyDataLoader": _Loader, "MixupDataLoader": _MixupLoader, "PngDataLoader": _Loader}
# By loader: the range of the crop's area, then the chance, area and aspect of erasing.
_TRANSFORMS = {
    "npydataloader": ((0.80, 0.95), 0.8, (0.05, 0.15), (0.4, 2.5)),
    "mixupdataloader": ((0.90, 0.98), 0.2, (0.03, 0.08), (0.5, 2.0)),
    "pngdataloader": ((0.90, 0.98), 0.0, (0.03, 0.08), (0.5, 2.0)),
}


def is_legacy(tree: Mapping[str, Any]) -> bool:
    return "data" not in tree and ("data_loader" in tree or "short_name" in tree)


def is_legacy_key(tree: Mapping[str, Any], key: str, value: Any) -> bool:
    """Whether a `--set` key means the 2019 file itself. Any other key is applied to its translation."""
    first, _, rest = key.partition(".")
    if first in ("data_loader", "short_name", "n_gpu", "apex", "metrics"):
        return True
    if key in ("arch.type", "loss", "loss.type"):
        return (
            isinstance(value, str)
            and value in (*_ARCHS, *_LOSSES)
            and (key != "loss.type" or isinstance(tree.get("loss"), dict))
        )
    if first in ("training", "testing"):
        return rest in (_Training if first == "training" else _Testing).model_fields
    if first == "arch":
        return rest.removeprefix("args.") in _EffNet.model_fields
    return first in ("optimizer", "lr_scheduler") and rest.startswith("args.") and first in tree


def efficientnet(variant: str) -> str:
    """timm's name for the network, and the ImageNet weights, that efficientnet-pytorch had in 2019."""
    return f"tf_efficientnet_{variant}.aa_in1k"


def input_size(tree: Any) -> int | None:
    """The size at which the config inside a 2019 checkpoint says to predict."""
    for path in (("testing", "img_size"), ("data_loader", "args", "img_size")):
        value = tree
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int):
            return value
    return None


def _arch(old: _Config, where: object) -> dict[str, Any]:
    args = resolve(_ARCHS, old.arch, "arch", where)
    name = old.arch.type.lower()
    resnet = name.startswith("resnet")
    return {
        "type": "resnet18" if resnet else efficientnet(args.model),
        "args": {
            "pretrained": args.pretrained,
            "head": "regression" if args.num_classes == 1 else "logits",
            "pooling": "max_avg" if name.endswith("maxavg") else "avg",
            "dropout": _DROPOUT[args.model],
            "drop_path": 0 if resnet else 0.2,
        },
    }


def _augmentation(loader: str) -> dict[str, Any]:
    area, erase, erase_area, erase_aspect = _TRANSFORMS[loader.lower()]
    # A random resized crop is a zoom, with as much stretch and shift as keeps it inside the image.
    return {
        "zoom": [round(share**-0.5, 3) for share in reversed(area)],
        "stretch": round(1 / mean(area), 3),
        "shift": round((1 - mean(area) ** 0.5) / 2, 3),
        **dict.fromkeys(("rotation", "brightness", "contrast", "saturation"), 0),
        **{"erase": erase, "erase_area": erase_area, "erase_aspect": erase_aspect},
    }


def _loss(loss: Component, where: object) -> dict[str, Any]:
    if loss.type not in _LOSSES:
        raise AptosError(f"{where}: loss cannot be {loss.type!r}. {suggest(loss.type, _LOSSES)}")
    args = {key: value for key, value in loss.args.items() if value is not None}
    if args.pop("n_classes", 5) != 5:
        raise AptosError(f"{where}: loss.args.n_classes must be 5, the number of grades.")
    return {"type": _LOSSES[loss.type], "args": args}


def _part(part: Component) -> dict[str, Any]:
    """An optimiser or schedule. Their 2019 names are still valid; two of Ranger's settings were renamed."""
    args = {**_TORCH_DEFAULTS.get(part.type, {}), **part.args}
    if "N_sma_threshhold" in args:
        args["threshold"] = args.pop("N_sma_threshhold")
    if "b1" in args or "b2" in args:
        args["betas"] = [args.pop("b1", 0.95), args.pop("b2", 0.999)]
    return {"type": part.type, "args": args}


def _parts(part: Component, key: str, where: object) -> dict[str, Any]:
    if part.type not in _PAIRS:
        return {key: _part(part)}
    pair = validate(_Pair, part.args, where, (key, "args"))
    return {key: _part(pair.model), f"loss_{key}": _part(pair.loss)}


def _monitor(training: _Training, where: object) -> dict[str, Any]:
    if training.monitor in (False, "off"):
        if training.early_stop is not None:
            logger.warning(f"{where}: as in 2019, training.early_stop is ignored without a training.monitor.")
        return {"keep": "last"}
    choices = {
        f"{'min' if new in ('loss', 'mse') else 'max'} {prefix}{old}": prefix + new
        for old, new in _METRICS.items()
        for prefix in ("val_", "")
    }
    monitor = " ".join(str(training.monitor).split())
    if monitor not in choices and monitor not in choices.values():
        raise AptosError(f"{where}: training.monitor cannot be {monitor!r}. {suggest(monitor, ['off', *choices])}")
    return {"monitor": choices.get(monitor, monitor), "keep": "best", "early_stop": training.early_stop}


def translate(tree: Mapping[str, Any], where: object, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A 2019 config in today's schema. `overrides` only tell whether the user has named the crop."""
    old = validate(_Config, tree, where)
    loader = resolve(_LOADERS, old.data_loader, "data_loader", where)
    optimizers = _parts(old.optimizer, "optimizer", where)
    for optimizer in optimizers.values():
        optimizer["args"].setdefault("filter_bias_and_bn", False)  # 2019 decayed every parameter
    folder, from_png = Path(loader.data_dir), old.data_loader.type.lower() == "pngdataloader"
    if "data.crop" not in overrides:
        logger.warning(
            f"{where} is a 2019 config, which does not record its crop. Assuming {FINAL_CROP}; "
            "for another, add --set data.crop=ben (or circle, or ben_tight)."
        )
    if old.n_gpu > 1:
        logger.warning(
            f"n_gpu is {old.n_gpu}: for several GPUs, run `torchrun --nproc-per-node {old.n_gpu} -m aptos ...`."
        )
    network = f"{old.arch.type}{old.arch.args.get('model', '')}"
    rate = optimizers["optimizer"]["args"].get("lr")
    testing = old.testing and {
        "data_dir": old.testing.data_dir,
        "passes": old.testing.ensemble_size,
        "img_size": old.testing.img_size,
    }
    return {
        "name": f"{old.short_name}-{network}-{old.loss.type}-{old.optimizer.type}-lr={rate}-a={loader.alpha}",
        "seed": old.seed,
        "save_dir": old.save_dir,
        "device": "auto" if old.n_gpu else "cpu",
        "data": {
            "train": [{"labels": folder / "train.csv", "images": folder / "train_images", "cropped": not from_png}],
            "crop": FINAL_CROP,
            "fit": "stretch",
            "normalize": "2019",
            "img_size": loader.img_size,
            "holdout": loader.validation_split,
        },
        "augmentation": _augmentation(old.data_loader.type),
        "sampler": {"alpha": loader.alpha, "epoch_batches": loader.epoch_size or "all"},
        "arch": _arch(old, where),
        "loss": _loss(old.loss, where),
        **optimizers,
        **_parts(old.lr_scheduler, "lr_scheduler", where),
        "training": {
            "epochs": old.training.epochs,
            "batch_size": loader.batch_size,
            "mixup": getattr(loader, "mixup", 0),
            "label_noise": old.training.noise_std,
            "save_period": old.training.save_period,
            "tensorboard": old.training.tensorboard,
            "cut_points": "round",
            **_monitor(old.training, where),
        },
        "testing": testing,
    }
