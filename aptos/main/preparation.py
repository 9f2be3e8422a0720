"""`prepare`, which needs no torch."""

import pandas as pd

from aptos.base.config_files import ConfigLike, Overrides
from aptos.data_loader.sources import prepare_rows
from aptos.trainer.config_loading import read_config


def prepare(config: ConfigLike, *, overrides: Overrides = ()) -> pd.DataFrame:
    """Check the data and fill the cache. Returns one row per photograph, with its group and fold."""
    return prepare_rows(read_config(config, overrides).data)
