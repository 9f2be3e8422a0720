"""Pack a tiny file of every format that this release stores, for tests/test_stored_formats.py.

Run `python tests/stored/write_archive.py` before a release that changes a format, and keep the earlier archives.
"""

import json
import shutil
import signal
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch.optim.swa_utils import update_bn

from aptos import __version__, main
from aptos.base.checked_files import HASHES
from aptos.base.preprocessing import CropSpec
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.images.synthetic import generate_photographs
from aptos.kaggle.folder import JOURNAL
from aptos.kaggle.journal import Attempt, Journal
from aptos.trainer.trainer import Trainer
from aptos.utils.files import file_hash

BACKBONE = "test_efficientnet"
CONFIG = {
    "device": "cpu",
    "data": {"train": [{"labels": "train.csv", "images": "images"}], "img_size": 32, "folds": 2, "cache_dir": "cache"},
    "arch": {"type": BACKBONE, "args": {"pretrained": "start.safetensors"}},
    "optimizer": {"type": "adamw", "args": {"lr": 0.01}},
    "training": {"epochs": 2, "freeze_epochs": 2, "batch_size": 6, "tensorboard": False},
}


def write_start() -> None:
    """Weights that repeat, and stay frozen, so that they pack into a few kilobytes."""
    torch.manual_seed(0)
    network = timm.create_model(BACKBONE)
    for tensor in network.state_dict().values():
        if tensor.ndim > 1:
            tensor.copy_(tensor.flatten()[torch.arange(tensor.numel()) % 67].view_as(tensor))
    crops = np.stack([crop_photograph(Photograph(path), CropSpec(img_size=32)) for path in Path("images").iterdir()])
    update_bn([torch.from_numpy(crops).permute(0, 3, 1, 2) / 127.5 - 1], network)  # or all would score alike
    save_file(network.state_dict(), "start.safetensors")


def write_files() -> None:
    generate_photographs(Path("images"), 24, seed=0, height=32, suffix=".jpg").to_csv("train.csv", index=False)
    write_start()
    main.train(CONFIG, "run", fold="all")
    main.train(CONFIG, "other", fold="all", overrides={"data.crop": "tight"})
    main.ensemble_from_runs(["run", "other"], "ensemble")
    shutil.rmtree("other")

    step = Trainer.train_step
    with (
        patch.object(Trainer, "train_step", lambda self: (step(self), signal.raise_signal(signal.SIGINT))),
        suppress(KeyboardInterrupt),
    ):
        main.train(CONFIG, "unfinished")

    main.export("run", "run.onnx")
    for name in ("run", "ensemble"):
        main.predict(main.load(name), "images", "submission.csv", scores=f"{name}.csv", overwrite=True)
    with TemporaryDirectory() as other:
        generate_photographs(Path(other), 40, seed=1, height=32).to_csv(labels := "local.csv", index=False)
        local = main.load("run").calibrate(other, labels, "calibrated", sensitivity=0.8)
    main.predict(local, "images", "submission.csv", scores="calibrated.csv", probabilities=True, overwrite=True)
    main.pseudo_label(main.load("run"), "images", "pseudo.csv")
    main.audit("train.csv", "images", "audit")
    main.flatten("run", "kaggle", owner="someone")
    Path("kaggle/kernel/script.py").write_text("# Left out: it is the package's source.\n")
    Journal(Path("kaggle", JOURNAL)).note_attempt("digest", Attempt(pushed=True, kernel_version=3))


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(f"aptos-{__version__}.tar.xz")
    with TemporaryDirectory() as folder, chdir(folder):
        write_files()
        for path in Path().rglob("*"):
            if path.suffix in (".yml", ".json", ".csv", ".log"):  # a run records absolute paths
                text = path.read_text().replace(f"{Path.cwd()}/start.safetensors", "/start.safetensors")
                path.write_text(text.replace(f"{Path.cwd()}/", ""))
        for listing in Path().rglob(HASHES):
            names = json.loads(listing.read_text()).keys() - {"format_version"}
            listing.write_text(
                json.dumps({"format_version": 1} | {name: file_hash(listing.parent / name) for name in names})
            )
        with tarfile.open(archive, "w:xz", preset=9) as packed:
            packed.add(".", filter=anonymous)
    print(f"{archive}: {archive.stat().st_size:,} bytes")
