"""Fills the working folder for the rows of `speed.py` that take ten times the photographs.

python benchmarks/scaling.py NUMBER

The network is tiny, so that whatever grows with the photographs is not hidden behind it.
"""

import sys
from pathlib import Path

import yaml

from aptos.images.synthetic import generate_photographs


def write_sets(number: int) -> None:
    """`1x` and `10x`, each with its labels and its config, and `other` photographs for the model that scores those."""
    table = generate_photographs(Path("10x"), 10 * number, seed=0, height=128, suffix=".jpg")
    Path("1x").mkdir()
    for name in table["id_code"][:number]:
        Path(f"1x/{name}.jpg").hardlink_to(f"10x/{name}.jpg")
    other = generate_photographs(Path("other"), number, seed=1, height=128, suffix=".jpg")
    for name, rows in (("10x", table), ("1x", table[:number]), ("other", other)):
        rows.to_csv(f"{name}.csv", index=False)
        config = {
            "data": {"train": [{"labels": f"{name}.csv", "images": name}], "img_size": 128, "cache_dir": f"{name}-c"},
            "arch": {"type": "test_efficientnet", "args": {"pretrained": False}},
            "training": {"epochs": 1, "tta": "none"},
        }
        Path(f"{name}.yml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    write_sets(int(sys.argv[1]))
