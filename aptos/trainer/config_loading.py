"""Loading a config, today's or of 2019, with every check."""

import copy
import logging
import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from aptos.base.config import SINGLE_PARTS, Config
from aptos.base.config_files import ConfigLike, Overrides, assign, describe_source, parse_overrides
from aptos.base.registry import look_up
from aptos.base.schema import validate
from aptos.images.crops import CROPS
from aptos.legacy.config import is_legacy, is_legacy_key, translate
from aptos.trainer.label_frames import store_label_frames
from aptos.utils.errors import AptosError
from aptos.utils.yaml_files import read_yaml

logger = logging.getLogger(__name__)


def _spell_out(tree: dict[str, Any]) -> None:
    """Expand what people abbreviate: `loss: mse`, args without the default type, a section left empty."""
    for key, value in list(tree.items()):
        default = Config.model_fields[key].default if key in Config.model_fields else None
        if value is None and key in Config.model_fields:
            del tree[key]
        elif key in (*SINGLE_PARTS, "arch") and isinstance(value, str):
            tree[key] = {"type": value}
        elif key in SINGLE_PARTS and isinstance(value, dict) and default is not None:
            value.setdefault("type", default.type)


def _without_unfit_paint(config: Config, where: object) -> Config:
    """The presets paint, and another crop or scale can still be set on top of one."""
    off: list[str] = []
    if not look_up(CROPS, config.data.crop, f"{where}: data.crop").local_contrast:
        off = ["augmentation.artefacts", "augmentation.dirt", "augmentation.lesions", "training.lesion_finding"]
        why = f"painting needs data.crop {' or '.join(name for name in CROPS if CROPS[name].local_contrast)}"
    elif config.data.scale.size != 5:
        off, why = ["augmentation.lesions"], "painted lesions need the five-grade scale"
    if off := [key for key in off if attrgetter(key)(config)]:
        logger.warning(f"Warning: {why}, so {' and '.join(off)} will be 0.")
    for section, name in (key.split(".") for key in off):
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: 0.0})})
    return config


def _suits(loss: Any, head: Any) -> bool:
    from aptos.model.losses import LOSSES

    part = LOSSES.get(str(loss.get("type"))) if isinstance(loss, dict) else None
    return part is None or part.head == str(head).lower()


def read_config(source: ConfigLike, overrides: Overrides = (), where: object = None) -> Config:
    """A config from a file or a mapping, in this schema or that of 2019, with `key.path=value` overrides."""
    if not isinstance(source, Config | Mapping | str | os.PathLike):
        raise AptosError(
            f"A config is a YAML file or a mapping, not a {type(source).__name__}. A table of labels goes inside it: "
            '{"data": {"train": {"labels": TABLE, "images": FOLDER}}}.'
        )
    if isinstance(source, Config):
        tree = source.model_dump(mode="json", exclude_unset=True)
    else:
        tree = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else read_yaml(source)
    where = where or describe_source(source)
    pairs = parse_overrides(overrides)
    if is_legacy(tree):
        old = [(key, value) for key, value in pairs if is_legacy_key(tree, key, value)]
        for key, value in old:
            assign(tree, key, value)
        tree, pairs = translate(tree, where, dict(pairs)), [pair for pair in pairs if pair not in old]
    _spell_out(tree)
    for key, value in pairs:
        assign(tree, key, value)
        _spell_out(tree)
    changed = {key.partition(".")[0] if key.startswith("loss") else key: value for key, value in pairs}
    if (
        "arch.args.head" in changed
        and "loss" not in changed
        and not _suits(tree.get("loss"), changed["arch.args.head"])
    ):
        del tree["loss"]  # the new head brings its own
    store_label_frames(tree)
    where = f"{where} with --set" if overrides else where
    return _without_unfit_paint(validate(Config, tree, where), where)


def load_config(source: ConfigLike, overrides: Overrides = ()) -> Config:
    """A YAML file or a mapping, today's or of 2019, checked in full and with every default filled in.

    `overrides` are as for `--set`: `["training.epochs=5"]`, or `{"training.epochs": 5}`.
    """
    from aptos.trainer.recipe import Recipe  # here, so that `read_config` needs no torch

    config = read_config(source, overrides)
    return Recipe.of(config, describe_source(source)).spelled_out(config)
