"""What `upload` and `submit` have done with a folder so far. A step that cannot be undone is noted before it starts."""

from pathlib import Path
from typing import Any

from aptos.base.schema import StrictModel, validate
from aptos.utils.files import read_json, write_json

JOURNAL_VERSION = 1


class Upload(StrictModel):
    digest: str
    after: int
    """The dataset's version before the upload; 0 if there was none."""
    version: int | None = None
    """The new one, once it is ready."""


class Attempt(StrictModel):
    pushed: bool = False
    kernel_version: int | None = None
    tag: str | None = None
    """Set before the submission is sent, and part of its message, so that it can be found if the answer is lost."""
    submission: str | None = None
    reported: bool = False
    """Whether the user has been told how the submission ended."""

    @property
    def is_open(self) -> bool:
        """Begun, and the user has not seen it end. Even `--again` goes on with it: that may be the same command."""
        return self.pushed and not self.reported


class Entries(StrictModel):
    format_version: int = JOURNAL_VERSION
    upload: Upload | None = None
    attempts: dict[str, Attempt] = {}
    """By the digest of the script, its weights and its owner."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = validate(Entries, read_json(path, JOURNAL_VERSION), path) if path.exists() else Entries()

    def _save(self, **changes: Any) -> None:
        self.entries = self.entries.model_copy(update=changes)
        write_json(self.path, self.entries.model_dump())

    def upload(self, digest: str) -> Upload | None:
        """The last upload, if it was of these files."""
        last = self.entries.upload
        return last if last and last.digest == digest else None

    def note_upload(self, upload: Upload | None) -> None:
        self._save(upload=upload)

    def attempt(self, digest: str) -> Attempt:
        return self.entries.attempts.get(digest, Attempt())

    def note_attempt(self, digest: str, attempt: Attempt) -> None:
        self._save(attempts=self.entries.attempts | {digest: attempt})
