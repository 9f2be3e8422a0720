"""`aptos download`, against the stand-in."""

import io
import shutil
import stat
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest
from helpers import ROOT, eye
from kaggle_helpers import site  # noqa: F401

from aptos import main
from aptos.images.photographs import ImageFolder, Photograph
from aptos.kaggle import archives
from aptos.labels.label_files import read_labels
from aptos.utils.locks import only_process

APTOS, TRAIN_2015, TEST_2015 = (
    "aptos2019-blindness-detection",
    "diabetic-retinopathy-resized",
    "resized-2015-2019-blindness-detection-images",
)
PICTURE = cv2.imencode(".png", eye(height=32))[1].tobytes()
FILES_2019 = {
    "train.csv": "id_code,diagnosis\na,0\nb,4\n",
    "test.csv": "id_code\nc\n",
    "sample_submission.csv": "id_code,diagnosis\nc,0\n",
    **dict.fromkeys(["train_images/a.png", "train_images/b.png", "test_images/c.png"], PICTURE),
}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tree(folder="data/raw"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def kaggle(site, monkeypatch):  # noqa: F811
    """The three archives, and a disk whose free space is `kaggle.disk.free`."""
    train = {
        "trainLabels.csv": "image,level\n1_left,0\n",
        "resized_train/resized_train/1_left.jpeg": PICTURE,
        "trainLabels_cropped.csv": ",Unnamed: 0,image,level\n0,0,1_left,0\n",
        "resized_train_cropped/resized_train_cropped/1_left.jpeg": PICTURE,
    }
    test = {
        "labels/testLabels15.csv": "image,level,Usage\n2_left,3,Private\n",
        "labels/trainLabels15.csv": "image,level\n1_left,0\n",
        "resized test 15/2_left.jpg": PICTURE,
        "resized train 15/1_left.jpg": PICTURE,
    }
    for name, files in ((APTOS, FILES_2019), (TRAIN_2015, train), (TEST_2015, test)):
        (site.folder / f"{name}.zip").write_bytes(zipped(files))
    site.disk = SimpleNamespace(free=1e12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: site.disk)
    return site


def test_the_shipped_experiments_find_their_data(kaggle, cli):
    cli("download")
    assert tree() == sorted(FILES_2019)
    cli("download", "all")
    assert (len(kaggle.calls("competitions download")), len(kaggle.calls("datasets download"))) == (1, 2)
    assert len(tree()) == len(FILES_2019) + 4, "only what the experiments use is unpacked"

    configs = [path for path in ROOT.glob("experiments/**/*.yml") if "data/raw" in path.read_text()]
    sources = {(one.labels, one.images) for path in configs for one in main.load_config(path).data.train}
    sources = {one for one in sources if not {"deepdrid", "idrid", "odir"} & set(Path(one[0]).parts)}  # not from Kaggle
    assert len(sources) >= 3
    for labels, images in sources:
        for name in read_labels(labels).rows["id_code"]:
            assert Photograph(ImageFolder(images).find(name)).pixels().shape[0] == 32


def test_the_inner_archives_of_2019_are_opened(kaggle, cli):
    inner = {"train_images.zip": {"a.png": PICTURE, "b.png": PICTURE}, "test_images.zip": {"c.png": PICTURE}}
    tables = {name: text for name, text in FILES_2019.items() if name.endswith(".csv")}
    (kaggle.folder / f"{APTOS}.zip").write_bytes(zipped(tables | {name: zipped(one) for name, one in inner.items()}))
    inner = {
        "labels.zip": {"labels/testLabels15.csv": "image,level\n2_left,3\n"},
        "resized test 15.zip": {"resized test 15/2_left.jpg": PICTURE},
    }
    (kaggle.folder / f"{TEST_2015}.zip").write_bytes(zipped({name: zipped(one) for name, one in inner.items()}))
    cli("download", "2019", "2015-test", "-o", "elsewhere")
    old = ["diabetic-retinopathy-detection/resized_test/2_left.jpg", "diabetic-retinopathy-detection/testLabels.csv"]
    assert tree("elsewhere") == sorted([*FILES_2019, *old])


def test_a_dropped_connection_loses_no_bytes_and_shows_no_signature(kaggle, cli):
    kaggle.fail("dropped")
    output = cli("download", status=1).output
    assert "Connection aborted" in output
    assert "signed-secret" not in output
    assert "50%" not in output
    cli("download")
    assert tree() == sorted(FILES_2019)
    assert kaggle.state["bytes_served"] == (kaggle.folder / f"{APTOS}.zip").stat().st_size


def test_interrupted_unpacking_goes_on(kaggle, cli, monkeypatch):
    write, written = archives.Entry.write, []

    def stop_once(entry, target):
        written.append(target.name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write(entry, target)

    monkeypatch.setattr(archives.Entry, "write", stop_once)
    cli("download", status=130)
    assert not Path("data/raw/train.csv").exists(), "a table must not promise photographs that are not there"
    cli("download")
    assert tree() == sorted(FILES_2019)
    assert written.count("a.png") == 1


def test_a_cut_off_archive_is_fetched_anew(kaggle, cli):
    kaggle.fail("cut_off")
    assert "cut off or damaged" in cli("download", status=1).output
    cli("download", "--keep-archives")
    assert set(tree()) > {*FILES_2019, f".downloads/{APTOS}/{APTOS}.zip"}


def test_a_lost_photograph_or_an_emptied_table_is_fetched_again(kaggle, cli):
    cli("download")
    Path("data/raw/train_images/b.png").unlink()
    cli("download")
    Path("data/raw/train.csv").write_text("")
    cli("download")
    assert Path("data/raw/train.csv").stat().st_size
    assert tree() == sorted(FILES_2019)


LINK = zipfile.ZipInfo("train_images/link.png")
LINK.external_attr = (stat.S_IFLNK | 0o777) << 16


@pytest.mark.parametrize("name", ["../x.png", "train_images/../../x.png", "/x.png", "..\\x.png", "C:/x.png", LINK])
def test_a_path_that_leaves_the_folder_is_refused(kaggle, cli, name):
    (kaggle.folder / f"{APTOS}.zip").write_bytes(zipped(FILES_2019 | {name: "x"}))
    assert "leaves its folder" in cli("download", status=1).output
    assert [name for name in tree(".") if "/.downloads/" not in name] == []


def test_space_is_checked_before_fetching_and_before_unpacking(kaggle, cli):
    kaggle.disk.free = 15e9
    assert "needs about 20.0 GB of free space, and there are 15.0 GB" in cli("download", status=1).output
    assert kaggle.state["calls"] == []
    kaggle.disk.free = 100
    assert f"unpacking {APTOS}.zip needs" in cli("download", "--no-space-estimate", status=1).output
    assert not Path("data/raw/train_images").exists()


def test_a_file_of_the_users_is_not_replaced(kaggle, cli):
    Path("data/raw").mkdir(parents=True)
    Path("data/raw/train.csv").write_text(mine := FILES_2019["train.csv"].replace("4", "3"))
    assert "data/raw/train.csv" in cli("download", status=1).output
    assert Path("data/raw/train.csv").read_text() == mine
    cli("download", "--overwrite")
    assert Path("data/raw/train.csv").read_text() == FILES_2019["train.csv"]


def test_what_stands_in_the_way_is_named_with_its_fix(kaggle, cli, monkeypatch):
    kaggle.fail("rules")
    assert f"competitions/{APTOS}/rules" in cli("download", status=1).output
    kaggle.fail("cancelled")
    assert "User cancelled operation" in cli("download", status=1).output
    kaggle.fail("silent competitions download")
    assert "left no" in cli("download", status=1).output
    with only_process(Path("data/raw/.downloads"), "download"):
        assert "another download" in cli("download", status=1).output
    (kaggle.folder / f"{APTOS}.zip").write_bytes(zipped({"train.csv": "id_code,diagnosis\n"}))
    assert "no test.csv and no train_images" in cli("download", status=1).output

    monkeypatch.delenv("KAGGLE_KEY")
    assert "kaggle auth login" in cli("download", status=1).output
    monkeypatch.setattr(shutil, "which", lambda *args, **options: None)
    assert "'.[kaggle]'" in cli("download", status=1).output
