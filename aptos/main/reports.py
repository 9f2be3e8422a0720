"""`report`: one page about a run or a fitted ensemble."""

import logging
from pathlib import Path

from aptos.base.outputs import check_outputs, model_inputs, page_kind
from aptos.base.run import Run
from aptos.reporting.run_report import run_page
from aptos.utils.files import PathLike, write_text

logger = logging.getLogger(__name__)


def report(
    run: PathLike,
    out: PathLike = "report.html",
    *,
    images: PathLike | None = None,
    mistakes: int = 12,
    device: str = "auto",
) -> Path:
    """Write one offline page about a run folder, or an ensemble folder whose weights were fitted.

    It shows the worst `mistakes` as photographs. `images` is their folder, for an ensemble or if they have moved.
    """
    run, out = Run(run), Path(out)
    check_outputs([out], [images, *model_inputs([run])], page_kind("a report on a run", "aptos report"))
    write_text(out, run_page(run, mistakes, images, device))
    logger.info(f"Wrote {out}.")
    return out
