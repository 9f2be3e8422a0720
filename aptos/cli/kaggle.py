"""Commands for Kaggle: download, flatten, upload and submit."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from aptos.cli.adaptation import adaptation_options
from aptos.cli.options import (
    PATH,
    Command,
    choice,
    cut_points_option,
    device_name,
    device_option,
    fellow_eye_option,
    legacy_model_options,
    overwrite_option,
    tta_option,
)

_owner_option = click.option(
    "--owner", metavar="USER", help="Your Kaggle user name.  [default: the one that is logged in]"
)


def _flatten_options(command: Command) -> Command:
    """Those without a default here take that of `KernelSettings`."""
    options = (
        tta_option,
        cut_points_option,
        adaptation_options,
        fellow_eye_option,
        click.option(
            "--hours",
            type=click.FloatRange(0, min_open=True),
            help="The script ends within this many hours. Kaggle allows 9.  [default: 8]",
        ),
        click.option(
            "--fallback-grade",
            type=click.IntRange(0),
            help="The grade to give a photograph that cannot be graded.  [default: 0]",
        ),
        click.option("--gpu/--no-gpu", default=True, help="Whether the kernel asks for GPUs.  [default: gpu]"),
        click.option("--name", metavar="SLUG", help="The name of the kernel on Kaggle.  [default: after MODEL]"),
        _owner_option,
        click.option(
            "--competition", metavar="SLUG", help="The competition to enter.  [default: aptos2019-blindness-detection]"
        ),
        click.option(
            "--ids-file", metavar="NAME", help="The competition's table of ids to grade.  [default: test.csv]"
        ),
        click.option(
            "--images-folder", metavar="NAME", help="The competition's folder of photographs.  [default: test_images]"
        ),
        click.option("--id-column", metavar="NAME", help="The competition's header of the ids.  [default: id_code]"),
        click.option(
            "--grade-column", metavar="NAME", help="The competition's header of the grades.  [default: diagnosis]"
        ),
        click.option(
            "--check-images",
            type=PATH,
            metavar="DIR",
            help="Try the script on a few photographs from this folder.  [default: generated photographs]",
        ),
        device_option,
        legacy_model_options,
        overwrite_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def _for_flatten(options: dict[str, Any]) -> dict[str, Any]:
    options = options | {"device": device_name(options["device"])}
    return {name: value for name, value in options.items() if value is not None}


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Without those that the command line left at their defaults."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source(name) is not ParameterSource.DEFAULT}


@click.command()
@click.argument("sets", type=choice("2019", "2015-train", "2015-test", "2015", "all"), nargs=-1, metavar="[SET]...")
@click.option(
    "-o", "--out", type=PATH, metavar="DIR", default="data/raw", show_default=True, help="The folder to unpack into."
)
@click.option("--keep-archives", is_flag=True, help="Leave the zip files in DIR/.downloads.")
@click.option("--overwrite", is_flag=True, help="Replace files there that differ from the download's.")
@click.option(
    "--space-estimate/--no-space-estimate",
    "estimate_space",
    default=True,
    help="Whether to refuse at once if the estimated sizes do not fit the disk.",
)
def download(sets: tuple[str, ...], out: Path, **options: Any) -> None:
    """Download and unpack Kaggle's photographs.

    They go where the configs in experiments/ expect them.
    SET is 2019 (the default), 2015-train, 2015-test, 2015 (both) or all. After an interruption, run it again.
    """
    from aptos import main

    main.download(sets or ("2019",), out, **options)


@click.command()
@click.argument("model", type=PATH, required=False)
@click.option("-o", "--out", type=PATH, metavar="DIR", help="The folder to write.")
@_flatten_options
def flatten(model: Path | None, out: Path | None, **options: Any) -> None:
    """Turn a model into one script that runs on Kaggle.

    The script, which Kaggle calls a kernel, is written to DIR/kernel/script.py, and its weights to DIR/dataset.
    It is tried on a few photographs first, and must give the grades of `predict`. MODEL cannot be an ONNX file.

    Without any argument, this writes data/flat-imports.txt and data/flat-code.txt, as in 2019.
    """
    if not (model and out) and _given(click.get_current_context().params):
        raise click.UsageError("Give both MODEL and -o DIR. Only the 2019 form, without any argument, needs neither.")
    options = _for_flatten(options)
    from aptos import main

    if model and out:
        main.flatten(model, out, **options)
        click.echo(f"Wrote {out}. Go on with `aptos submit {out}`, which also puts in your user name.", err=True)
    else:
        main.flatten_to_text()


@click.command()
@click.argument("folder", type=PATH, required=False, metavar="[DIR]")
@_owner_option
@click.option("-r", "--run-directory", "run", type=PATH, help="Upload this run's config and checkpoints, as in 2019.")
@click.option("-e", "--epochs", type=int, multiple=True, help="With -r, upload this epoch. You can repeat the option.")
@click.option("--name", metavar="SLUG", help="With -r, give the dataset this name.  [default: after the run's folder]")
def upload(folder: Path | None, owner: str | None, run: Path | None, epochs: tuple[int, ...], name: str | None) -> None:
    """Upload weights as your private dataset, or as its next version.

    DIR is a folder that `flatten` wrote. The command prints OWNER/NAME once Kaggle has the dataset ready.
    """
    if bool(folder) == bool(run) or (folder and (epochs or name)):
        raise click.UsageError("Give either a DIR that `aptos flatten` wrote, or, as in 2019, -r RUN (and -e, --name).")
    from aptos import main

    if run:
        click.echo(main.upload_run(run, epochs, owner=owner, name=name))
    else:
        assert folder is not None
        click.echo(main.upload(folder, owner=owner))


@click.command()
@click.argument("source", type=PATH, metavar="DIR|MODEL")
@click.option(
    "-m", "--message", help="The text that Kaggle shows beside the submission.  [default: the model and its options]"
)
@click.option("--dry-run", is_flag=True, help="Print the steps, and do none.")
@click.option("--again", is_flag=True, help="Start anew, even if this very script was submitted before.")
@click.option(
    "--kernel-version",
    type=click.IntRange(1),
    metavar="N",
    help="The number of the kernel's version, if Kaggle did not report it.",
)
@click.option(
    "-o", "--out", type=PATH, metavar="DIR", help="The folder to flatten a MODEL into.  [default: upload/NAME]"
)
@_flatten_options
def submit(source: Path, **options: Any) -> None:
    """Submit a model to the competition, and show its score.

    This uploads the weights, runs the kernel on Kaggle, checks its output, and submits it.
    DIR is a folder that `flatten` wrote. A MODEL is flattened first, with the options of `flatten`. After an
    interruption, run the same command again: it goes on from where it stopped, and never submits twice.
    """
    given = _given(_for_flatten(options))
    from aptos import main

    result = main.submit(source, **given)
    if isinstance(result, list):
        click.echo("\n".join(f"{number}. {step}" for number, step in enumerate(result, start=1)))
        return
    public, private = (score or "not published" for score in (result.public_score, result.private_score))
    click.echo(f"Submission {result.ref}: public score {public}, private score {private}")


COMMANDS = (download, flatten, upload, submit)
