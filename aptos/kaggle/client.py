"""The official `kaggle` program, with each of its failures as an error.

It runs as a subprocess, because importing it logs in. It reports many failures with exit status 0, so a call has
succeeded only if the status is 0, the line of success is there, and no line of failure is.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from aptos.kaggle.account import LOGIN_ADVICE, redact
from aptos.utils.errors import AptosError

AGAIN = "Run the same command again."
_INSTALL = "In the clone of aptos, run: pip install --upgrade '.[kaggle]'"
_OLDEST = (2, 2, 5)  # earlier ones submit, and then cannot tell which submission that was
_NO_CREDENTIALS = re.compile(r"^Authentication required|Could not find kaggle\.json|\b401 Client Error", re.MULTILINE)
_QUOTED_LINES = 8
# Where Kaggle gives a reason of its own, the client leaves the status out, and only its hint tells it.
_HINTS = {
    "You don't have access to this resource": 403,
    "The resource was not found": 404,
    "You have been rate limited": 429,
    "This is a problem on Kaggle's side": 500,
}

# Lines of failure that come with exit status 0, and what to do about each.
_UPLOAD_FAILURES = {
    "Dataset creation error:": "If the name is taken, choose another with --name. Check --owner too.",
    "Dataset version creation error:": "Check that the dataset is yours (--owner), and your storage quota.",
    "not valid tags": "Remove `keywords` from dataset-metadata.json.",
    "Skipping folder:": "Only files are uploaded. Move the folder out.",
    "Upload unsuccessful:": f"A file did not arrive. {AGAIN}",
}
_PUSH_FAILURES = {
    "Kernel push error:": "If GPU sessions or quota are used up, wait, or stop one on Kaggle. Then run this again.",
    "not valid dataset sources": f"The kernel would run without its weights. Check --owner. {AGAIN}",
    "not valid competition sources": "The kernel would lack its data. Check --competition, and accept its rules.",
    "not valid kernel sources": "Remove `kernel_sources` from kernel-metadata.json.",
    "not valid tags": "Remove `keywords` from kernel-metadata.json.",
    "does not resolve to the specified id": "In kernel-metadata.json, make `title` the last part of `id`.",
}


class ClientError(AptosError):
    """A call failed. `http` is the status of Kaggle's answer, if the client names one."""

    def __init__(self, message: str, http: int | None = None) -> None:
        super().__init__(message)
        self.http = http


@dataclass(frozen=True)
class Reply:
    command: str
    out: str
    err: str

    def failure(self, fix: str, http: int | None = None) -> ClientError:
        lines = [line for line in redact(f"{self.out}\n{self.err}").splitlines() if line.strip()]
        quoted = [f"  > {line[:300]}" for line in lines[-_QUOTED_LINES:]]
        return ClientError("\n".join([f"`kaggle {self.command}` failed:", *quoted, fix]), http)

    def unexpected(self) -> ClientError:
        return self.failure(f"That is not the answer of kaggle 2.2.5 to a call that worked. {AGAIN}")

    def refuse(self, failures: dict[str, str]) -> "Reply":
        for marker, fix in failures.items():
            if found := [line for line in self.out.splitlines() if marker in line]:
                raise Reply(self.command, "\n".join(found), "").failure(fix)
        return self

    def find(self, pattern: str) -> re.Match[str]:
        if match := re.search(pattern, self.out, re.MULTILINE):
            return match
        raise self.unexpected()

    def field(self, name: str) -> str:
        """The value of a line `name: value`, or an empty string."""
        match = re.search(rf"^{name}:(.*)", self.out, re.MULTILINE | re.IGNORECASE)
        return redact(match[1].strip()) if match else ""

    def json(self) -> Any:
        """Lines of warning may stand before and after it."""
        try:
            return json.JSONDecoder().raw_decode(self.out, self.find(r"^[\[{]").start())[0]
        except ValueError:
            raise self.unexpected() from None


@dataclass(frozen=True)
class DatasetStatus:
    state: str  # ready, failed, deleted, or a step on the way
    version: int


@dataclass(frozen=True)
class KernelStatus:
    state: str  # QUEUED, RUNNING, COMPLETE, ERROR, CANCEL_...
    failure: str


@dataclass(frozen=True)
class Submission:
    ref: str
    state: str  # PENDING, COMPLETE or ERROR
    error: str
    public_score: str
    private_score: str


def _without_progress(lines: Iterable[str]) -> str:
    """The client's stderr, of which its progress bars go on to ours. Into a file they go seldom."""
    live, shown, kept = sys.stderr.isatty(), time.monotonic(), []
    for line in lines:
        if not re.search(r"\d%\|.*\| .*\[", line):
            kept.append(line)
        elif live:
            print(f"{line.rstrip()}\r", end="", file=sys.stderr, flush=True)
        elif time.monotonic() > shown + 15:
            print(line.rstrip(), file=sys.stderr)
            shown = time.monotonic()
    if live:
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    return "".join(kept)


def _rules(competition: str) -> str:
    return f"Sign in at https://www.kaggle.com/competitions/{competition}/rules, accept the rules, and run this again."


def _run(program: str, arguments: list[str]) -> tuple[Reply, int]:
    try:
        process = subprocess.Popen(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONUTF8": "1"},
        )
    except OSError as error:
        raise AptosError(f"{program}: cannot be run ({error.strerror}). {_INSTALL}") from error
    assert process.stdout and process.stderr
    with process, ThreadPoolExecutor(1) as pool:
        try:
            out, err = pool.submit(process.stdout.read), _without_progress(process.stderr)
            return Reply(" ".join(arguments[:2]), out.result(), err), process.wait()
        finally:
            process.kill()  # it must not go on with a submission after we were stopped


def _version(program: str) -> tuple[int, ...]:
    """Empty if the program does not say, as when it is broken, or is a release 1 without credentials."""
    with suppress(AptosError):
        if said := re.search(r"^Kaggle (?:CLI|API) (\d+(?:\.\d+)*)", _run(program, ["--version"])[0].out, re.MULTILINE):
            return tuple(map(int, said[1].split(".")))
    return ()


def _http_status(reply: Reply) -> int | None:
    if named := re.search(r"\b([45]\d\d)(?: Client Error| Server Error|\W+Forbidden|\W+Not Found)", reply.err):
        return int(named[1])
    return next((status for hint, status in _HINTS.items() if hint in reply.err), None)


class Client:
    """The `kaggle` on the PATH or, if that is absent or too old, the one installed beside aptos."""

    def __init__(self) -> None:
        found = (shutil.which("kaggle"), shutil.which("kaggle", path=sysconfig.get_path("scripts")))
        self._programs = list(dict.fromkeys(filter(None, found)))
        if not self._programs:
            raise AptosError(f"The Kaggle client is not installed. {_INSTALL}")

    @cached_property
    def _chosen(self) -> tuple[str, tuple[int, ...]]:
        versions = {}
        for program in self._programs:
            versions[program] = _version(program)
            if versions[program] >= _OLDEST:
                break
        return max(versions.items(), key=lambda item: item[1])

    @property
    def program(self) -> str:
        return self._chosen[0]

    def check_version(self) -> None:
        """Refuse an old client before anything is sent. One that names no version explains itself in its next call."""
        program, version = self._chosen
        if version and version < _OLDEST:
            found = ".".join(map(str, version))
            raise AptosError(f"{program} is kaggle {found}, and aptos needs 2.2.5 or later. {_INSTALL}")

    def _call(
        self,
        *words: str | Path,
        forbidden: str = "Check the name, and that it is yours (--owner).",
        refused: str = "Mend that, or wait. Then run this again.",
    ) -> Reply:
        """`forbidden` is the advice for HTTP 403, and `refused` that for a failure of which no more is known."""
        if words[1] != "download":  # which any release can do
            self.check_version()
        reply, status = _run(self.program, [str(word.absolute()) if isinstance(word, Path) else word for word in words])
        if status and _NO_CREDENTIALS.search(f"{reply.out}\n{reply.err}"):
            raise ClientError(f"Kaggle has no valid credentials for you. {LOGIN_ADVICE}", 401)
        if status == 2:
            raise reply.failure(f"aptos needs kaggle 2.2.5 or later. {_INSTALL}")
        if status and "Cannot access kernel" in reply.err:  # the client blames the name, for 401 as for 403
            raise ClientError(
                f"Kaggle denies access to the kernel {words[2]}. Unless it was deleted, your credentials have expired "
                f"or were revoked. {LOGIN_ADVICE} {AGAIN}"
            )
        if status:
            http = _http_status(reply)
            passing = http is not None and (http == 429 or http >= 500)
            raise reply.failure(forbidden if http == 403 else f"Wait a while. {AGAIN}" if passing else refused, http)
        if re.search(r"^User cancelled operation", reply.out, re.MULTILINE):
            raise reply.failure(AGAIN)
        return reply

    def username(self) -> str | None:
        name = self._call("config", "view").field("- username")
        return None if name in ("", "None") else name

    def download_competition(self, competition: str, folder: Path) -> None:
        self._call("competitions", "download", competition, "-p", folder, forbidden=_rules(competition))

    def download_dataset(self, ref: str, folder: Path) -> None:
        self._call("datasets", "download", ref, "-p", folder, forbidden=f"Check that {ref} is still public.")

    def dataset_status(self, ref: str) -> DatasetStatus | None:
        """None if Kaggle shows no such dataset."""
        try:
            reply = self._call("datasets", "status", ref, "--format", "json")
        except ClientError as error:
            if error.http in (403, 404):
                return None
            raise
        try:
            return DatasetStatus(reply.json()["status"], int(reply.json()["current_version_number"] or 0))
        except (KeyError, TypeError, ValueError):
            raise reply.unexpected() from None

    def create_dataset(self, folder: Path) -> None:
        self._call("datasets", "create", "-p", folder).refuse(_UPLOAD_FAILURES).find("private Dataset is being created")

    def version_dataset(self, folder: Path, note: str) -> None:
        reply = self._call("datasets", "version", "-p", folder, "-m", note)
        reply.refuse(_UPLOAD_FAILURES).find("Dataset version is being created")

    def push_kernel(self, folder: Path) -> int | None:
        """Start a run. Returns the kernel's new version, which Kaggle may leave out."""
        reply = self._call("kernels", "push", "-p", folder).refuse(_PUSH_FAILURES)
        number = reply.find(r"Kernel version (?:(\d+) )?successfully pushed")[1]
        return int(number) if number else None

    def kernel_status(self, ref: str, version: int) -> KernelStatus:
        reply = self._call("kernels", "status", f"{ref}/{version}")
        return KernelStatus(reply.find(r'has status "(?:\w+\.)?(\w+)"')[1].upper(), reply.field("Failure message"))

    def kernel_output(self, ref: str, version: int, folder: Path) -> None:
        self._call("kernels", "output", f"{ref}/{version}", "-p", folder, "-o")

    def submit(self, competition: str, kernel: str, version: int, file: str, message: str) -> str:
        """Use up one of the day's submissions. Returns its ref."""
        options = ("-k", kernel, "-v", str(version), "-f", file, "-m", message)
        refused = (
            "If that gives no cause, the day's submissions may be used up: see `kaggle competitions submission-limits "
            f"{competition}`. The competition may also be closed, or have a rule that the kernel breaks. {AGAIN}"
        )
        reply = self._call(
            "competitions", "submit", competition, *options, forbidden=_rules(competition), refused=refused
        )
        return reply.find(r"^Submission ref: (\w+)")[1]

    def find_submission(self, competition: str, tag: str) -> str | None:
        """The ref of the user's recent submission whose message holds `tag`."""
        options = ("--format", "json", "--page-size", "100")
        reply = self._call("competitions", "submissions", competition, *options, forbidden=_rules(competition))
        if re.search(r"^No submissions found", reply.out, re.MULTILINE):
            return None
        try:
            return next((str(row["ref"]) for row in reply.json() if tag in (row["description"] or "")), None)
        except (KeyError, TypeError):
            raise reply.unexpected() from None

    def submission(self, ref: str) -> Submission:
        reply = self._call("competitions", "submission", ref)
        state = reply.find(r"^Status: *(?:\w+\.)?(\w+)")[1].upper()
        return Submission(ref, state, *map(reply.field, ("Error", "Public ?Score", "Private ?Score")))
