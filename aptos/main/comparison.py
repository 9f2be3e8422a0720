"""`compare`: methods of test-time augmentation and adaptation, side by side on labelled photographs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from aptos.analysis.comparison import compare_methods, read_methods, unseen_labels
from aptos.base.columns import Columns
from aptos.base.outputs import PLOT_FILE, check_outputs, check_tables, table_kind
from aptos.images.shifts import read_shifts
from aptos.inference.predictor import Predictor
from aptos.inference.stream import Images
from aptos.main.prediction import loaded
from aptos.reporting.comparison import comparison_plot, comparison_text
from aptos.utils.csv_files import write_table
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike, atomic_file

logger = logging.getLogger(__name__)


def compare(
    model: Predictor | PathLike,
    images: Images,
    labels: PathLike,
    out: PathLike | None = None,
    *,
    methods: Sequence[str] = (),
    shifts: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    cropped: bool | None = None,
    show: Callable[[str], object] = logger.info,
) -> pd.DataFrame:
    """A row for each shift and method: QWK, its paired gains over plain rot90, accuracy, time and referable grades.

    The gains are in QWK, sensitivity, specificity and AUROC, with cases referred by their grades.
    `methods` and `shifts` are as on the command line. Photographs that the model was trained or calibrated on are left
    out, and `limit` takes so many of the others at random. The table is written to `out` after every method, with a
    plot beside it. `show` gets each shift's rows as text.
    """
    check_tables([out], [labels], table_kind("a comparison", "shift", "method", "gain"))
    plot = Path(out).with_suffix(".png") if out else None
    if out and plot and plot.exists() and not Path(out).exists():
        raise AptosError(f"The plot would replace {plot}, which no comparison wrote. Give -o another name.")
    check_outputs([plot], [labels], PLOT_FILE)
    chosen_shifts = dict.fromkeys(shift for text in shifts or ["none"] for shift in read_shifts(text))
    model = loaded(model)
    specs = read_methods(model, methods, seed)
    truth = unseen_labels(model, images, labels, columns or Columns(), limit, seed)

    rows: list[dict] = []
    for shift in chosen_shifts:
        first = len(rows)
        for row in compare_methods(model, images, truth, specs, shift, seed, cropped):
            rows.append(row)
            if out:
                write_table(out, pd.DataFrame(rows).round(5))
        show(comparison_text(str(shift), rows[first:]))
        if plot:
            with atomic_file(plot) as file:
                comparison_plot(pd.DataFrame(rows)).savefig(file, format="png")
    if out:
        logger.info(f"Wrote {out} and {plot}.")
    return pd.DataFrame(rows)
