"""Options that several commands share."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from aptos.inference.predictor import Predictor

Command = Callable[..., Any]
PATH = click.Path(path_type=Path)
_COLUMNS = {
    "id_column": "The header of the ids, if it is unusual. Repeat the option if each eye has a column, left first.",
    "grade_column": "The header of the grades, if it is unusual. Repeat the option if each eye has a column.",
    "ungradable": "Leave out the rows that have this value, such as 5, in place of a grade. You can repeat the option.",
    "group_column": "The header of a column, such as the patient, whose equal values tie photographs together.",
    "eye_column": "The header of the column that says which eye a photograph shows.",
    "encoding": "The text encoding of a CSV file.  [default: utf-8]",
    "sheet": "The sheet to read from an Excel workbook, if several have a column of ids.",
}
_REPEATABLE = ("id_column", "grade_column", "ungradable")


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def column_options(command: Command, names: tuple[str, ...] = tuple(_COLUMNS)) -> Command:
    """Options for an unusual label file. The command gets those that were given as one `columns` mapping."""

    @functools.wraps(command)
    def gathered(**options: Any) -> Any:
        given = {name: options.pop(name) for name in names}
        return command(columns={name: value for name, value in given.items() if value}, **options)

    for name in reversed(names):
        flag, metavar = f"--{name.replace('_', '-')}", "VALUE" if name == "ungradable" else "NAME"
        click.option(flag, metavar=metavar, multiple=name in _REPEATABLE, help=_COLUMNS[name])(gathered)
    return gathered


id_options = functools.partial(column_options, names=("id_column", "group_column", "eye_column", "encoding", "sheet"))
config_option = click.option("-c", "--config", type=PATH, required=True, help="The config file.")
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY.PATH=VALUE",
    help="Change a setting of the config, as in training.epochs=10. You can repeat the option.",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace an earlier result there, once the new one is complete."
)
device_option = click.option(
    "-d",
    "--device",
    help="Run on auto, cpu, mps, cuda or cuda:N. Numbers such as 0,1 choose the visible GPUs, as in 2019.",
)
tta_option = click.option(
    "--tta",
    type=choice("none", "rot90", "dihedral"),
    default="rot90",
    show_default=True,
    help="Average the scores of several views of each photograph: rot90 takes its four quarter turns, and dihedral "
    "also takes their mirror images.",
)

fellow_eye_option = click.option(
    "--fellow-eye",
    is_flag=True,
    help="Mix each eye's score with the same patient's other eye. No eye loses a referral by it.",
)


def _grades(context: click.Context, option: click.Parameter, text: str) -> int | list[str]:
    return int(text) if text.strip().isdecimal() else [name.strip() for name in text.split(",")]


grades_option = click.option(
    "--grades",
    metavar="N|NAMES",
    default="5",
    show_default=True,
    callback=_grades,
    help="The number of grades, or their names from grade 0 up, separated by commas.",
)
referable_option = click.option(
    "--referable",
    type=int,
    metavar="GRADE",
    help="The lowest grade that is referred.  [default: 2, or 1 of two grades]",
)


def numbers(context: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, with commas between them.") from None


cut_points_option = click.option(
    "--cut-points",
    metavar="A,B,C,D",
    callback=numbers,
    help="The scores at which each grade above 0 begins, such as 0.5,1.5,2.5,3.5.  [default: the model's own]",
)


def legacy_model_options(command: Command) -> Command:
    size = click.option(
        "--img-size",
        type=click.IntRange(32, 2048),
        multiple=True,
        metavar="N",
        help="Use this image size, not the model's own. Repeat the option to average the scores of several sizes.",
    )
    return click.option("--crop", metavar="NAME", help="The crop that a 2019 checkpoint was trained on.")(size(command))


def opens_model(command: Command) -> Command:
    """Adds the options of `aptos.load`, and gives the command its MODEL loaded."""

    @functools.wraps(command)
    def with_model(model: Path, **options: Any) -> Any:
        return command(model=take_model(model, options), **options)

    return device_option(legacy_model_options(with_model))


def take_model(model: Path, options: dict[str, Any]) -> "Predictor":
    """Load a model, with those of a command's `options` that are for that. They are taken out."""
    device = device_name(options.pop("device")) or "auto"
    from aptos import main

    if options.get("quality_model") and device == "cpu":
        options["quality_model"] = main.load(options["quality_model"], device=device)
    names = ("crop", "img_size", "cut_points", "precision", "runtime")
    own = {name: options.pop(name) for name in names if name in options}
    return main.load(model, device=device, **own)


def device_name(device: str | None) -> str | None:
    """The device that `-d` names. GPU numbers choose what is visible instead, so this must run before torch does."""
    if device is not None and re.fullmatch(r"(-?\d+(,\s*\d+)*)?", device):
        os.environ["CUDA_VISIBLE_DEVICES"] = device
        return None
    return device


def with_device(overrides: tuple[str, ...], device: str | None) -> tuple[str, ...]:
    name = device_name(device)
    return (*overrides, f"device={name}") if name else overrides


def per_option(
    text: str = "What gets one grade. "
    "An eye has the mean score of its photographs, and a patient that of the worse eye.",
) -> Callable[[Command], Command]:
    units = choice("photograph", "eye", "patient")
    return click.option("--per", type=units, default="photograph", show_default=True, help=text)
