"""Input at and past the stated limits, and ids that could be taken for something else."""

import csv
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pytest
from helpers import eye, read_csv, save_image, tiny_config, tiny_model_file, write_yaml
from PIL import Image

import aptos
from aptos.base.preprocessing import CropSpec
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.labels.label_files import read_id_rows
from aptos.utils.formulas import guard, unguard

CAPPED = """
import resource, sys
import numpy as np
from aptos.trainer.config_loading import read_config
from aptos.base.preprocessing import CropSpec
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph
from aptos.labels.label_files import read_labels
from aptos.utils.errors import AptosError
from concurrent.futures import ThreadPoolExecutor

def crop(path):
    return crop_photograph(Photograph(path), CropSpec(img_size=64))

used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + int(sys.argv[1]) * 10**6, -1))
for statement in sys.argv[2:]:
    try:
        exec(statement)
    except AptosError as error:
        print(error)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


def capped(megabytes, *statements):
    """The messages with which `statements` are refused, in a process that may take only so much more memory."""
    done = subprocess.run([sys.executable, "-c", CAPPED, str(megabytes), *statements], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@on_linux
def test_what_is_past_a_limit_is_refused_within_100_megabytes():
    Image.new("1", (14200, 14100)).save("pixels.png")
    for name, size in {"bytes.png": 200_000_001, "long.yml": 10**9, "long.csv": 100_000_001}.items():
        with Path(name).open("wb") as file:
            file.truncate(size)
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 30)]
    Path("aliases.yml").write_text("\n".join(["a0: &a0 [x]", *levels]))
    Path("deep.yml").write_text("a: " + "[" * 5000)
    Path("rows.csv").write_text("id_code,diagnosis\n" + "a,1\n" * 2_000_001)
    Path("line.csv").write_text("id_code,diagnosis" + "," * 5_000_000)
    Path("wide.csv").write_text("id_code,diagnosis" + ",x" * 20_000)
    book = openpyxl.Workbook()
    book.active.merged_cells.add("C5:XFC1048576")
    book.save("cells.xlsx")
    causes = {
        "read_labels('rows.csv')": "2,000,000 rows",
        "read_labels('line.csv')": "characters in a row",
        "read_labels('wide.csv')": "16,384 columns",
        "read_labels('cells.xlsx')": "too much for a workbook",
        "crop('pixels.png')": "200 megapixels",
        "crop('bytes.png')": "200 MB",
        "read_config('long.yml')": "1 MB",
        "read_config('aliases.yml')": "expands",
        "read_config('deep.yml')": "more than 50 deep",
        "read_labels('long.csv')": "100 MB",
    }
    for (statement, cause), message in zip(causes.items(), capped(100, *causes), strict=True):
        assert cause in message and statement.split("'")[1] in message


@on_linux
def test_photographs_of_200_megapixels_are_cropped_by_three_threads_within_the_memory_of_one():
    image = cv2.resize(eye(height=480), (640, 480))
    cv2.imwrite("huge.png", cv2.resize(image[..., ::-1], (16320, 12240), interpolation=cv2.INTER_NEAREST))
    assert capped(1700, "np.save('crops', list(ThreadPoolExecutor(3).map(crop, ['huge.png'] * 3)))") == []
    expected = crop_photograph(Photograph(save_image("small.png", image)), CropSpec(img_size=64))
    assert np.abs(np.load("crops.npy").astype(int) - expected).mean() < 2


def test_far_cells_of_a_workbook_cost_nothing():
    book = openpyxl.Workbook()
    book.active.append(["id_code", "diagnosis"])
    book.active.append(["a", 1])
    for row in (*range(3, 2000), 1_048_576):
        book.active.cell(row, 16_384).number_format = "0.0"
    book.save("far.xlsx")
    start = time.process_time()
    assert read_id_rows("far.xlsx")["id_code"].tolist() == ["a"]
    assert time.process_time() - start < 2


def test_an_id_cannot_reach_outside_the_folder_of_photographs(cli, tmp_path):
    save_image("in/a.png", eye())
    save_image("secret.png", eye())
    outside = ["../secret", "..\\secret.png", str(tmp_path / "secret"), "in/../secret"]
    Path("ids.csv").write_text("\n".join(["id_code", "a", *outside]))
    cli("predict", tiny_model_file(), "in", "--ids", "ids.csv", "--on-error", "fallback", "--scores", "scores.csv")
    assert read_csv("scores.csv")["status"].tolist() == ["ok", *["missing"] * len(outside)]


@pytest.mark.parametrize("text", ["=1+1", "'=1+1", "''-2", "@a", "'a", "a=1", ""])
def test_guarded_text_is_no_formula_and_reads_back_the_same(text):
    assert not guard(text).startswith(tuple("=+-@"))
    assert unguard(guard(text)) == text


def test_ids_stay_text_in_every_table_and_page(cli, own_dataset):
    odd, labels = ["=1+1", "@SUM(1)", "-2+3", "<b>x"], read_csv(own_dataset / "train.csv")
    images = own_dataset / "train_images"
    for name in odd:  # copies, so that the audit lists them
        shutil.copy(images / f"{labels['id_code'][0]}.png", images / f"{name}.png")
        labels.loc[len(labels)] = [name, 4]
    labels.to_csv("train.csv", index=False)
    config = write_yaml(tiny_config(own_dataset, {"data.train.0.labels": "train.csv", "training.epochs": 1}))
    cli("audit", "--labels", "train.csv", "--images", images, "-o", "out/audit")
    cli("train", "-c", config, "-o", "out/run", "--fold", "all")
    cli("train", "--continue", "out/run")
    cli("report", "out/run", "--mistakes", "4", "-o", "out/report.html")
    cli("pseudo-label", "out/run", images, "-o", "out/pseudo.csv")
    assert "formula" in cli("predict", "out/run", images, "--scores", "out/scores.csv").stderr

    assert set(read_id_rows("submission.csv")["id_code"]) == set(labels["id_code"])
    for path in Path("out").rglob("*.csv"):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not set(cells) & set(odd[:3]), path
    for path in ("scores.csv", "pseudo.csv", "run/oof.csv", "run/folds.csv", "audit/duplicates.csv"):
        assert set(odd) <= set(read_id_rows(f"out/{path}")["id_code"])
    assert aptos.evaluate("out/run/oof.csv", "train.csv")["n"] == len(labels)
    assert "&lt;b&gt;x" in Path("out/audit/report.html").read_text()
    assert [path for path in Path("out").rglob("*.html") if "<b>x" in path.read_text()] == []
