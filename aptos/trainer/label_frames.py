"""Labels that are given as a DataFrame. They become a file, which a run needs to be continued and reported on."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aptos.base.config import Config
from aptos.labels.tables import frame_table
from aptos.utils.files import write_text
from aptos.utils.formulas import guard

logger = logging.getLogger(__name__)


def store_label_frames(tree: dict[str, Any]) -> None:
    """In a config that is yet to be checked, replace each such table by a file that is named after its content."""
    sources = tree["data"].get("train") if isinstance(tree.get("data"), dict) else None
    for number, source in enumerate(sources if isinstance(sources, list | tuple) else [sources]):
        if isinstance(source, dict) and isinstance(source.get("labels"), pd.DataFrame):
            table = frame_table(source["labels"], f"data.train.{number}.labels")
            cells = pd.DataFrame(np.column_stack(table.cells), columns=table.header)
            text = cells.map(guard).to_csv(index=False, lineterminator="\n")
            folder = Path(str(tree.get("save_dir", Config.model_fields["save_dir"].default))).expanduser()
            source["labels"] = folder / "labels" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.csv"
            write_text(source["labels"], text)
            logger.info(f"The table in {table.path} is kept as {source['labels']}.")
