"""`runs`: the runs under a folder side by side."""

from pathlib import Path

import pandas as pd

from aptos.analysis.run_table import run_table
from aptos.base.outputs import check_tables, table_kind
from aptos.utils.csv_files import write_table
from aptos.utils.files import PathLike


def runs(folder: PathLike = "saved", out: PathLike | None = None, *, against: PathLike | None = None) -> pd.DataFrame:
    """A row for each run at any depth under `folder`, the best first: its figures, then each setting that varies.

    `minutes` are those of training and validation. With `against`, a run, there is also each run's paired `gain`.
    """
    check_tables([out], [], table_kind("a table of runs", "run", "folds", "finished"))
    table = run_table(Path(folder), against)
    if out:
        write_table(out, table)
    return table
