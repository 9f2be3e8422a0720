"""Commands that put a model to use: predict, pseudo-label, export and import."""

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
    device_option,
    fellow_eye_option,
    grades_option,
    id_options,
    legacy_model_options,
    numbers,
    opens_model,
    overwrite_option,
    per_option,
    referable_option,
    set_option,
    take_model,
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
        cut_points_option,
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
        id_options,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("model", type=PATH, required=False)
@click.argument("images", type=PATH, required=False)
@click.option("-o", "--out", type=PATH, default="submission.csv", show_default=True, help="The submission to write.")
@click.option(
    "--scores",
    type=PATH,
    help="The CSV file for each score, status and decision.  "
    "[default: beside the submission, if there is a decision or a doubt]",
)
@overwrite_option
@per_option()
@fellow_eye_option
@click.option(
    "--probabilities",
    is_flag=True,
    help="Add each grade's probability, and p_referable, to the scores file.",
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
@device_option
@legacy_model_options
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
    columns: dict[str, str],
    **options: Any,
) -> None:
    """Grade photographs, and write a submission.

    MODEL is a model file, a run folder (its folds are averaged), an ensemble folder, an exported ONNX file, a
    2019 checkpoint or hf-hub:OWNER/NAME. IMAGES is a folder or one photograph. A calibrated model has its own --per
    and --tta as defaults.
    """
    from aptos import main
    from aptos.base.columns import Columns

    for name in ("per", "tta"):  # the model or the config may have defaults of its own
        if click.get_current_context().get_parameter_source(name) is ParameterSource.DEFAULT:
            del options[name]
    if model and images and not (config or model_checkpoint or overrides):
        predictor = take_model(model, options)
        main.predict(predictor, images, columns=Columns(**columns), **options)
    elif config and model_checkpoint and not model:
        _predict_as_in_2019(config, model_checkpoint, overrides, columns=Columns(**columns), **options)
    else:
        raise click.UsageError("Give either MODEL and IMAGES, or, as in 2019, -c CONFIG and -m MODEL.")


def _predict_as_in_2019(config: Path, model: Path, overrides: tuple[str, ...], **options: Any) -> None:
    size, *more_sizes = options.pop("img_size") or [None]
    if (
        more_sizes
        or options.pop("cut_points")
        or (options.pop("precision"), options.pop("runtime")) != ("fp32", "auto")
    ):
        raise click.UsageError("--precision, --runtime, --cut-points and several sizes need MODEL and IMAGES, not -c.")
    overrides = with_device(overrides, options.pop("device"))
    from aptos.main.legacy import predict_test_set

    stated = {"data.crop": options.pop("crop"), "testing.img_size": size}
    overrides += tuple(f"{key}={value}" for key, value in stated.items() if value)
    predict_test_set(config, model, overrides=overrides, **options)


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
@opens_model
def pseudo_label(columns: dict[str, str], **options: Any) -> None:
    """Label photographs with a model's own grades, so that another model can train on them."""
    from aptos import main
    from aptos.base.columns import Columns

    main.pseudo_label(columns=Columns(**columns), **options)


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The .onnx file to write.")
@click.option(
    "--int8",
    type=PATH,
    metavar="IMAGES",
    help="Store 8-bit numbers, fitted to these photographs. The file is smaller but seldom faster, and scores move.",
)
@overwrite_option
@legacy_model_options
def export(model: Path, out: Path, **options: Any) -> None:
    """Write a model, run or ensemble as one ONNX file.

    The file is a MODEL for predict, and is faster on a CPU. It is checked against torch before it is written.
    """
    from aptos import main

    main.export(model, out, **options)


@click.command("import")
@click.argument("weights", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The .safetensors file to write.")
@click.option("--arch", metavar="NAME", help="timm's name for the network. The hub states it, and a file does not.")
@click.option("--img-size", type=click.IntRange(32, 2048), required=True, help="The size that it was trained at.")
@click.option(
    "--crop", metavar="NAME", required=True, help="The crop that it was trained on: none is the whole photograph."
)
@click.option(
    "--head",
    type=choice("regression", "logits", "ordinal"),
    required=True,
    help="Whether it gives one score, a logit for each grade, or a logit for reaching each grade above 0.",
)
@click.option(
    "--fit",
    type=choice("pad", "stretch"),
    default="pad",
    show_default=True,
    help="How its photographs were made square. A plain resize is stretch.",
)
@click.option("--mean", metavar="R,G,B", callback=numbers, help="The mean that was subtracted.  [default: timm's]")
@click.option("--std", metavar="R,G,B", callback=numbers, help="What was then divided by.  [default: timm's]")
@grades_option
@referable_option
@overwrite_option
def import_model(**options: Any) -> None:
    """Make a model file from a timm network that was trained elsewhere.

    WEIGHTS is a file or hf-hub:OWNER/NAME. Look its size and crop up in its training code or its model card, since the
    size in the hub's config.json is often only ImageNet's.
    """
    from aptos import main

    main.import_model(**options)
