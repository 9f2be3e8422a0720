"""`evaluate`: prediction files against true grades."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from aptos.analysis.evaluation import TableLike, evaluate_tables, evaluation_review
from aptos.analysis.review import SHOWN
from aptos.base.columns import Columns, listed_headers
from aptos.base.grades import read_scale
from aptos.base.outputs import check_outputs, page_kind
from aptos.images.photographs import ImageFolder, Photograph
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, write_text

if TYPE_CHECKING:
    from aptos.inference.predictor import Predictor

VALIDATION_PAGE = page_kind("a validation report", "aptos validation")


def _heat_maps_of(model: "Predictor | PathLike") -> Callable[[Photograph], np.ndarray]:
    from aptos.inference.heat_maps import check_explainable, heat_map
    from aptos.main.prediction import loaded

    check_explainable(model := loaded(model))
    return partial(heat_map, model)


def evaluate(
    predictions: TableLike,
    labels: TableLike,
    *,
    against: TableLike | None = None,
    against_column: str | None = None,
    groups: PathLike | None = None,
    columns: Columns | None = None,
    grades: int | Sequence[str] = 5,
    referable: int | None = None,
    per: str = "photograph",
    by: str | Sequence[str] | None = None,
    report: PathLike | None = None,
    images: PathLike | None = None,
    model: "Predictor | PathLike | None" = None,
    mistakes: int = SHOWN,
) -> dict[str, Any]:
    """QWK, accuracy, the confusion matrix and the figures for referable disease, with 95% intervals.

    `against` adds the figures of another model or a second reader on the same photographs, and the paired differences.
    `against_column` is the header of that reader's grades, by default in the label file itself. Intervals resample
    whole groups: patients, a prediction file's `group` column, and the `id_code,group` file that `groups` names.
    `grades` is the number of grades, or their names, and `referable` is the lowest one that is referred.

    `per` is `photograph`, `eye` or `patient`. `by` names columns of either file, whose values are subgroups. `report`
    is an HTML file to write. If `images` is the folder of the photographs, it shows at most `mistakes` of them, the
    worst first, and with the `model` that made the predictions also their heat maps.

    Each table is a file or a DataFrame. A patient has the prediction of the worse eye, as in `predict`. If an eye has
    several scores, pass the output of `predict --per`. The true grade of an eye or a patient is the worst among its
    photographs. What the predictions mark as `seen` by the model is left out.

    The result is what `aptos evaluate --json` prints. A figure or a bound that is undefined is None.

    - `data`, `per`, `scale`, `n` and `groups` say what was scored, and in how many resampled groups.
    - `qwk`, `qwk_ci`, `accuracy` and `confusion`, whose rows are the true grades.
    - `referable` has `sensitivity`, `specificity`, `auroc`, `ppv` and `npv`, each with a `_ci` beside it, and the
      two-by-two `confusion` of referable (rows) and referred (columns).
    - `referred_by` is `decision` if the predictions have that column, and else `grade`. With decisions,
      `referable_by_grade` has the same figures of the same cases, had they been referred by their grades.
    - `not_graded` has `n`, `share`, and whether that is `known`. With retakes it also has how many were `referable`,
      and the figures `as_referred`.
    - `calibration`, given `p_referable`, has `ece`, and `bins` with `n`, `predicted` and `observed`.
    - `counts` has `supplied`, `supplied_as`, `fallbacks`, `flagged`, `joined`, `without_true_grade`,
      `without_prediction`, `seen`, `labels_left_out`, `analysed` and `patients`.
    - `subgroups`, given `by`, has the figures by column and then by value.
    - `against` has the second file's figures, and `differences` in `qwk`, `sensitivity`, `specificity` and `auroc`,
      first less second, each with a `_ci`. `better` and `worse` name those beyond chance, `noise` says that there
      are none, and `verdict` puts it in words. `difference` and `difference_ci` repeat those of QWK.
    - `notes` says what else to know, such as which rows were left out.
    """
    against = labels if against is None and against_column else against
    if report:
        files = [one for one in (predictions, against, labels) if not isinstance(one, pd.DataFrame)]
        check_outputs([report], [groups, images, *files], VALIDATION_PAGE)
    elif images and per == "photograph":
        raise AptosError("--images is for the pictures in the report. Add --report FILE.html, or leave it out.")
    if model and not (report and images):
        raise AptosError("--model is for the heat maps in the report. Add --report and --images, or leave it out.")
    scale, folder = read_scale(grades, referable), ImageFolder(images) if images else None
    columns, by = columns or Columns(), listed_headers(by)
    evaluation = evaluate_tables(
        predictions,
        labels,
        against,
        against_column=against_column,
        columns=columns,
        scale=scale,
        per=per,
        by=by,
        groups=groups,
        folder=folder,
    )
    if report:
        from aptos.reporting.validation_report import render_validation

        draw = _heat_maps_of(model) if model else None
        review = evaluation_review(evaluation, columns, by, folder, draw) if folder and mistakes else None
        write_text(report, render_validation(evaluation.figures, evaluation.rows, review, mistakes))
    return evaluation.figures
