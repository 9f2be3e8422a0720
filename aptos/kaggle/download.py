"""`download`: the 2019 and 2015 photographs, in the folders that the shipped experiments name."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aptos.images.photographs import without_suffix
from aptos.kaggle.archives import DamagedArchiveError, check_space, unpack
from aptos.kaggle.client import AGAIN, Client
from aptos.kaggle.metadata import APTOS
from aptos.labels.label_files import read_id_rows
from aptos.utils.errors import AptosError, pluralize, suggest
from aptos.utils.files import PathLike, check_writable
from aptos.utils.locks import LOCK, only_process

logger = logging.getLogger(__name__)

ARCHIVES = ".downloads"
_FOLDER_2015 = "diabetic-retinopathy-detection"


@dataclass(frozen=True)
class DataSet:
    """`tables` and `folders` map the archive's names to ours. The nth table lists the nth folder's photographs."""

    ref: str  # a competition, or OWNER/NAME
    archive_bytes: float  # both are estimates: the client tells no size before it fetches
    unpacked_bytes: float
    tables: dict[str, str]
    folders: dict[str, str]
    extras: dict[str, str] = field(default_factory=dict)

    def archive(self, out: Path) -> Path:
        name = self.ref.rpartition("/")[2]
        return out / ARCHIVES / name / f"{name}.zip"

    def is_in(self, out: Path) -> bool:
        try:
            return not self.lacking(out)
        except AptosError:  # a table is missing, or a power cut has left it empty
            return False

    def lacking(self, out: Path) -> list[str]:
        """The ids in its tables that have no photograph."""
        ids = []
        for table, folder in zip(self.tables.values(), self.folders.values(), strict=True):
            present = {without_suffix(path.name) for path in (out / folder).glob("*") if path.stat().st_size}
            ids += [name for name in read_id_rows(out / table)["id_code"] if without_suffix(name) not in present]
        return ids


DATA_SETS = {
    "2019": DataSet(
        APTOS,
        archive_bytes=10e9,
        unpacked_bytes=10e9,
        tables={"train.csv": "train.csv", "test.csv": "test.csv"},
        folders={"train_images": "train_images", "test_images": "test_images"},
        extras={"sample_submission.csv": "sample_submission.csv"},
    ),
    "2015-train": DataSet(
        "tanlikesmath/diabetic-retinopathy-resized",
        archive_bytes=8e9,
        unpacked_bytes=7e9,
        tables={"trainLabels_cropped.csv": f"{_FOLDER_2015}/trainLabels_cropped.csv"},
        folders={"resized_train_cropped": f"{_FOLDER_2015}/resized_train_cropped"},
    ),
    "2015-test": DataSet(
        "benjaminwarner/resized-2015-2019-blindness-detection-images",
        archive_bytes=19e9,
        unpacked_bytes=11e9,
        tables={"testLabels15.csv": f"{_FOLDER_2015}/testLabels.csv"},
        folders={"resized test 15": f"{_FOLDER_2015}/resized_test"},
    ),
}
_CHOICES = {**{name: [name] for name in DATA_SETS}, "2015": ["2015-train", "2015-test"], "all": list(DATA_SETS)}


def _peak_bytes(wanted: Sequence[DataSet], out: Path, keep_archives: bool) -> float:
    """The most that the sets take at once, beyond what an interrupted download has left."""
    peak = held = 0.0
    for data in wanted:
        fetched = data.archive(out).stat().st_size if data.archive(out).is_file() else 0
        unpacked = sum(path.stat().st_size for name in data.folders.values() for path in (out / name).glob("*"))
        held += max(0, data.archive_bytes - fetched) + max(0, data.unpacked_bytes - unpacked)
        peak = max(peak, held)
        held -= 0 if keep_archives else data.archive_bytes
    return peak


def _fetch(client: Client, data: DataSet, out: Path, overwrite: bool) -> None:
    archive = data.archive(out)
    logger.info(f"Downloading {data.ref} (about {data.archive_bytes / 1e9:.0f} GB).")
    # The client goes on with a partial archive, and leaves a whole one alone.
    (client.download_dataset if "/" in data.ref else client.download_competition)(data.ref, archive.parent)
    if not archive.is_file():
        raise AptosError(f"The Kaggle client reported no failure, but left no {archive}. {AGAIN}")
    try:
        unpack(archive, out, data.extras | data.tables, data.folders, overwrite)
    except DamagedArchiveError as error:
        archive.unlink()  # or the client would take it for up to date
        raise AptosError(f"{error} It was deleted. {AGAIN}") from error
    if ids := data.lacking(out):
        logger.warning(f"Warning: {data.ref} has no photograph for {pluralize(len(ids), 'id')} (first: {ids[0]}).")


def download(
    sets: Sequence[str] = ("2019",),
    out: PathLike = "data/raw",
    *,
    keep_archives: bool = False,
    overwrite: bool = False,
    estimate_space: bool = True,
) -> Path:
    """Fetch and unpack `2019`, `2015-train`, `2015-test`, `2015` or `all`. A set that is complete is left alone."""
    out, sets = Path(out), [sets] if isinstance(sets, str) else sets
    if unknown := [name for name in sets if name not in _CHOICES]:
        raise AptosError(f"There is no data set {unknown[0]!r}. {suggest(unknown[0], _CHOICES)}")
    wanted = {name: DATA_SETS[name] for choice in sets for name in _CHOICES[choice]}
    for name in [name for name, data in wanted.items() if not overwrite and data.is_in(out)]:
        logger.info(f"The {name} set is already in {out}.")
        del wanted[name]
    if not wanted:
        return out

    client = Client()
    check_writable(out / ARCHIVES / "archive")
    if estimate_space:
        needed = _peak_bytes(list(wanted.values()), out, keep_archives)
        check_space(out, needed, "the download", " To try anyway, add --no-space-estimate.")
    with only_process(out / ARCHIVES, "download"):
        for name, data in wanted.items():
            _fetch(client, data, out, overwrite)
            if not keep_archives:
                shutil.rmtree(data.archive(out).parent)
            logger.info(f"The {name} set is in {out}: {', '.join([*data.tables.values(), *data.folders.values()])}.")
    if not keep_archives:
        with suppress(OSError):  # it may hold another set's archive
            (out / ARCHIVES / LOCK).unlink(missing_ok=True)
            (out / ARCHIVES).rmdir()
    return out
