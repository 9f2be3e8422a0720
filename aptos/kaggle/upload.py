"""`upload`: a folder of weights as a private dataset, or as its next version."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aptos.kaggle.client import AGAIN, Client, ClientError, DatasetStatus
from aptos.kaggle.folder import JOURNAL, KernelFolder, open_folder
from aptos.kaggle.journal import Journal, Upload
from aptos.kaggle.metadata import NO_OWNER, check_word
from aptos.kaggle.polling import wait_for
from aptos.utils.errors import AptosError
from aptos.utils.files import PathLike
from aptos.utils.locks import only_process

logger = logging.getLogger(__name__)

PROCESSING_HOURS = 1
_SETTLED = ("ready", "failed", "deleted")


def known_owner(owner: str | None, folder: KernelFolder | None = None) -> str | None:
    """The Kaggle user that was named, now or in the folder. Only the client knows who is logged in."""
    written = folder.owner if folder and folder.owner != NO_OWNER else None
    found = owner or written
    return check_word(found, "--owner") if found else None


def find_owner(client: Client, owner: str | None, folder: KernelFolder | None = None) -> str:
    if not (found := known_owner(owner, folder) or client.username()):
        raise AptosError("The Kaggle client does not say who you are. Add --owner with your Kaggle user name.")
    return check_word(found, "--owner")


@contextmanager
def sending(client: Client, folder: KernelFolder, owner: str | None) -> Iterator[None]:
    """Lock the folder, and write its owner into it. A name under which Kaggle takes nothing is not kept."""
    with only_process(folder.path, "upload or submission"):
        before = folder.owner
        folder.set_owner(find_owner(client, owner, folder))
        try:
            yield
        except ClientError:
            if not Journal(folder.path / JOURNAL).upload(folder.dataset_digest(folder.owner)):
                folder.set_owner(before)
            raise


def send_dataset(client: Client, folder: Path, ref: str, note: str) -> int:
    """Create or version the dataset. Returns its version before that, or 0."""

    def settled() -> list[DatasetStatus | None] | None:
        # The version that is still being made could be taken for ours.
        status = client.dataset_status(ref)
        return [status] if status is None or status.state in _SETTLED else None

    (before,) = settled() or wait_for(f"an earlier upload of {ref}", settled, PROCESSING_HOURS)
    if before and before.state == "deleted":
        raise AptosError(f"The dataset {ref} was deleted on Kaggle. Choose another name with --name.")
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    logger.info(f"Uploading {megabytes:,.1f} MB as {'the next version of' if before else 'the private dataset'} {ref}.")
    if before is None:
        client.create_dataset(folder)
        return 0
    client.version_dataset(folder, note)
    return before.version


def wait_until_ready(client: Client, ref: str, after: int) -> int:
    """The first version above `after`. Until then Kaggle may call the old one ready, and would mount that."""

    def new_version() -> int | None:
        status = client.dataset_status(ref)
        if status and status.state in ("failed", "deleted"):
            raise AptosError(f"Kaggle gave the dataset {ref} the status `{status.state}`. {AGAIN}")
        return status.version if status and status.state == "ready" and status.version > after else None

    version = wait_for(f"Kaggle to process {ref}", new_version, PROCESSING_HOURS)
    logger.info(f"Version {version} of https://www.kaggle.com/datasets/{ref} is ready.")
    return version


def upload_once(client: Client, folder: KernelFolder, journal: Journal) -> None:
    """See to it that the dataset's latest version holds the folder's weights."""
    ref, digest = folder.dataset_ref, folder.dataset_digest(folder.owner)
    done = journal.upload(digest)
    if done and done.version:
        if client.dataset_status(ref) == DatasetStatus("ready", done.version):
            logger.info(f"Version {done.version} of {ref} already holds these weights.")
            return
        done = None
    if done is None:
        done = Upload(digest=digest, after=send_dataset(client, folder.dataset, ref, f"aptos {digest}"))
        journal.note_upload(done)
    try:
        version = wait_until_ready(client, ref, done.after)
    except AptosError as error:
        if not isinstance(error, ClientError):  # it failed, or never appeared: the next run starts afresh
            journal.note_upload(None)
        raise
    journal.note_upload(done.model_copy(update={"version": version}))


def upload(folder: PathLike, *, owner: str | None = None) -> str:
    """Upload the weights of a folder that `flatten` wrote, and wait until they are ready. Returns OWNER/NAME."""
    opened, client = open_folder(Path(folder)), Client()
    with sending(client, opened, owner):
        upload_once(client, opened, Journal(opened.path / JOURNAL))
    return opened.dataset_ref
