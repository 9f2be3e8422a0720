"""`report`: one page about a run or a fitted ensemble."""

import logging
from pathlib import Path

from aptos.analysis import review
from aptos.base.outputs import check_outputs, check_tables, model_inputs, page_kind, table_kind
from aptos.base.run import Run
from aptos.metrics.figures import scale_of
from aptos.reporting.run_report import run_page
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike, write_text

logger = logging.getLogger(__name__)


def report(
    run: PathLike,
    out: PathLike = "report.html",
    *,
    images: PathLike | None = None,
    suspects: PathLike | None = None,
    mistakes: int = review.SHOWN,
    device: str = "auto",
) -> Path:
    """Write one offline page about a run folder, or an ensemble folder whose weights were fitted.

    It shows at most `mistakes` photographs, the worst first. `images` is their folder, for an ensemble or if they have
    moved. `suspects` is a CSV file to write, of the labels that the model disagrees with, the least likely first.
    """
    run, out = Run(run), Path(out)
    inputs = [images, *model_inputs([run])]
    check_outputs([out], inputs, page_kind("a report on a run", "aptos report"))
    check_tables([suspects], [*inputs, out], table_kind("a table of suspect labels", "id_code", "target", "p_label"))
    write_text(out, run_page(run, mistakes, images, device))
    logger.info(f"Wrote {out}.")
    if suspects:
        table = review.suspects(run.oof, scale_of(run.metrics))
        write_table(suspects, table.filter(["id_code", "target", "diagnosis", "score", "p_label", "clinic"]))
        logger.info(f"Wrote {suspects}.")
    return out
