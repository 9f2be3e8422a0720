"""Commands that put a model to use: predict, pseudo-label and export."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from aptos.cli.adaptation import adaptation_options
from aptos.cli.options import (
    PATH,
    Command,
    choice,
    device_name,
    device_option,
    id_options,
    legacy_model_options,
    overwrite_option,
    per_option,
    set_option,
    tta_option,
    with_device,
)

on_error_option = click.option(
    "--on-error",
    type=choice("fail", "fallback"),
    default="fail",
    show_default=True,
    help="Whether a photograph that cannot be graded stops the command.",
)


def quality_options(command: Command) -> Command:
    model = click.option(
        "--quality-model",
        type=PATH,
        metavar="MODEL",
        help="A model of two grades, poor and good. A photograph that it finds poor gets the status poor_quality.",
    )
    grade = click.option(
        "--poor-grade",
        type=click.IntRange(0, 1),
        help="The quality model's grade for a poor photograph.  [default: by its names, or else 0]",
    )
    return model(grade(command))


def _grading_options(command: Command) -> Command:
    options = (
        click.option("--ids", type=PATH, help="Grade only the ids in this CSV file, such as test.csv, in its order."),
        tta_option,
        adaptation_options,
        on_error_option,
        click.option(
            "--batch-size",
            type=click.IntRange(1),
            help="How many photographs to grade at a time.  [default: to suit the device]",
        ),
        click.option(
            "--cropped/--uncropped",
            default=None,
            help="Whether the files already hold the crop.  [default: .npy files do]",
        ),
        device_option,
        click.option(
            "--precision",
            type=choice("fp32", "bf16", "fp16", "auto"),
            default="fp32",
            show_default=True,
            help="16 bits can be faster, and move scores by about 0.01. auto is as in training.",
        ),
        click.option(
            "--runtime",
            type=choice("auto", "torch", "onnx"),
            default="auto",
            show_default=True,
            help="What runs the networks. On a CPU, auto gives a large job to ONNX Runtime, if that is installed.",
        ),
        legacy_model_options,
        id_options,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("model", type=PATH, required=False)
@click.argument("images", type=PATH, required=False)
@click.option("-o", "--out", type=PATH, default="submission.csv", show_default=True, help="The submission to write.")
@click.option("--scores", type=PATH, help="Also write each photograph's score and status to this CSV file.")
@per_option()
@click.option(
    "--probabilities",
    is_flag=True,
    help="Add each grade's probability, p_referable and a decision (refer, routine or retake) to the scores file.",
)
@quality_options
@click.option(
    "--fallback-grade",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The grade that --on-error fallback gives to a photograph that cannot be graded.",
)
@_grading_options
@click.option(
    "-c",
    "--config",
    "--config-filename",
    type=PATH,
    help="Grade the test set in this config's testing.data_dir, as in 2019.",
)
@click.option("-m", "--model-checkpoint", type=PATH, help="With -c, use this model, as in 2019.")
@set_option
def predict(
    model: Path | None,
    images: Path | None,
    config: Path | None,
    model_checkpoint: Path | None,
    overrides: tuple[str, ...],
    device: str | None,
    precision: str,
    runtime: str,
    crop: Any,
    img_size: int | None,
    columns: dict[str, str],
    **options: Any,
) -> None:
    """Grade photographs, and write a submission.

    MODEL is a model file, a run folder (its folds are averaged), an ensemble folder, an exported ONNX file or a
    2019 checkpoint. IMAGES is a folder or one photograph.
    """
    as_in_2019 = config and model_checkpoint and not model
    if not as_in_2019 and (not images or config or model_checkpoint or overrides):
        raise click.UsageError("Give either MODEL and IMAGES, or, as in 2019, -c CONFIG and -m MODEL.")
    if as_in_2019 and (precision, runtime) != ("fp32", "auto"):
        raise click.UsageError("--precision and --runtime go with MODEL and IMAGES, not with -c.")
    overrides = with_device(overrides, device)
    from aptos import main
    from aptos.base.columns import Columns

    if (quality := options["quality_model"]) and device_name(device) == "cpu":
        options["quality_model"] = main.load(quality, device="cpu")
    if config and model_checkpoint:
        from aptos.main.legacy import predict_test_set

        stated = [f"{key}={value}" for key, value in (("data.crop", crop), ("testing.img_size", img_size)) if value]
        if click.get_current_context().get_parameter_source("tta") is ParameterSource.DEFAULT:
            del options["tta"]
        predict_test_set(
            config, model_checkpoint, overrides=[*overrides, *stated], columns=Columns(**columns), **options
        )
    else:
        assert model is not None and images is not None
        device = device_name(device) or "auto"
        predictor = main.load(model, device=device, precision=precision, crop=crop, img_size=img_size, runtime=runtime)
        main.predict(predictor, images, columns=Columns(**columns), **options)


@click.command("pseudo-label")
@click.argument("model", type=PATH)
@click.argument("images", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The label file to write.")
@click.option("--soft/--hard", default=True, help="Label with the score, or with the grade.  [default: soft]")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="Leave out doubtful photographs. Confidence is 0.5 between two grades, and over 0.9 in the middle of one.",
)
@overwrite_option
@_grading_options
def pseudo_label(
    model: Path,
    images: Path,
    device: str | None,
    precision: str,
    runtime: str,
    crop: Any,
    img_size: int | None,
    columns: dict[str, str],
    **options: Any,
) -> None:
    """Label photographs with a model's own grades, so that another model can train on them."""
    device = device_name(device) or "auto"
    from aptos import main
    from aptos.base.columns import Columns
    from aptos.base.outputs import check_tables
    from aptos.main.prediction import PSEUDO_LABEL_FILE

    check_tables([options["out"]], [], PSEUDO_LABEL_FILE)  # `--overwrite` is for earlier pseudo-labels alone
    predictor = main.load(model, device=device, precision=precision, crop=crop, img_size=img_size, runtime=runtime)
    main.pseudo_label(predictor, images, columns=Columns(**columns), **options)


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The .onnx file to write.")
@click.option(
    "--int8",
    type=PATH,
    metavar="IMAGES",
    help="Store 8-bit numbers, fitted to these photographs. The file is smaller but seldom faster, and scores move.",
)
@legacy_model_options
def export(model: Path, out: Path, **options: Any) -> None:
    """Write a model, run or ensemble as one ONNX file.

    The file is a MODEL for predict, and is faster on a CPU. It is checked against torch before it is written.
    """
    from aptos import main

    main.export(model, out, **options)
