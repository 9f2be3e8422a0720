"""`submit`: from a flattened folder to a score, in steps that a second run does not repeat."""

import logging
import uuid
from pathlib import Path
from typing import Any

from aptos.inference.adaptation.summary import summary_text
from aptos.kaggle.client import Client, ClientError, KernelStatus, Submission
from aptos.kaggle.folder import JOURNAL, KernelFolder, open_folder
from aptos.kaggle.journal import Attempt, Journal
from aptos.kaggle.kernel.outputs import REPORT, SCORES, SUBMISSION
from aptos.kaggle.metadata import APTOS, NO_OWNER
from aptos.kaggle.output_check import grade_problems, log_tail, output_problems, read_report
from aptos.kaggle.polling import wait_for
from aptos.kaggle.upload import known_owner, sending, upload_once
from aptos.utils.errors import AptosError, ProblemsError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.signals import Interrupted

logger = logging.getLogger(__name__)

RUN_HOURS = 12  # a run may take nine, after its time in the queue
HIDDEN_PHOTOGRAPHS = 13_000  # of APTOS, roughly
_RUNNING = ("QUEUED", "RUNNING", "NEW_SCRIPT")


class _Steps:
    """One folder on its way to a score."""

    def __init__(self, client: Client, folder: KernelFolder) -> None:
        self.client, self.folder, self.journal = client, folder, Journal(folder.path / JOURNAL)
        self.digest, self.ref = folder.digest(folder.owner), folder.kernel_ref
        self.page = f"https://www.kaggle.com/code/{self.ref}"

    @property
    def attempt(self) -> Attempt:
        return self.journal.attempt(self.digest)

    def note(self, **changes: Any) -> None:
        self.journal.note_attempt(self.digest, self.attempt.model_copy(update=changes))

    def forget(self) -> None:
        """So that the next run pushes the kernel again."""
        self.journal.note_attempt(self.digest, Attempt())

    def push(self) -> None:
        upload_once(self.client, self.folder, self.journal)
        self.note(pushed=True, kernel_version=self.client.push_kernel(self.folder.kernel))
        logger.info(f"Pushed the kernel: {self.page}")

    def fetch_output(self, version: int) -> None:
        for name in (SUBMISSION, SCORES, REPORT, f"{self.ref.partition('/')[2]}.log"):
            (self.folder.output / name).unlink(missing_ok=True)  # an earlier run's must not pass for this one's
        self.client.kernel_output(self.ref, version, self.folder.output)

    def wait_for_run(self, version: int) -> None:
        def ended() -> KernelStatus | None:
            status = self.client.kernel_status(self.ref, version)
            return None if status.state in _RUNNING else status

        status = wait_for(f"version {version} of {self.ref} to run", ended, RUN_HOURS)
        if status.state != "COMPLETE":
            self.forget()
            try:
                self.fetch_output(version)
            except ClientError:
                logger.warning("Warning: the kernel's log could not be fetched.")
            raise ProblemsError(
                f"Version {version} of {self.ref} ended with the status {status.state}. {status.failure}".strip(),
                log_tail(self.folder.output),
                f"Nothing was submitted. The whole log is at {self.page}. Mend the cause, and run this again.",
            )

    def check_output(self, version: int) -> None:
        self.fetch_output(version)
        contents, output = self.folder.contents, self.folder.output
        if problems := output_problems(output, contents) or grade_problems(output):
            self.forget()
            raise ProblemsError(
                f"The output of version {version} of {self.ref} is not fit to submit:",
                problems,
                f"Nothing was submitted. The output and the log are in {output}. To submit it anyway, use {self.page}.",
            )
        if report := read_report(output):
            logger.info(
                f"The kernel graded {pluralize(report.photographs, 'photograph')} in {report.seconds / 60:.1f} min on "
                f"{' and '.join(report.devices)}, {sum(report.fallbacks.values())} of them by fallback."
            )
            if report.adaptation:
                logger.info(summary_text(report.adaptation | {"notes": []}))
            for note in report.notes:
                logger.info(note)
            hours = report.seconds / 3600 * HIDDEN_PHOTOGRAPHS / report.photographs
            if report.dropped:
                logger.warning(f"Warning: to keep to its time budget, it dropped {', '.join(report.dropped)}.")
            elif self.folder.competition == APTOS and hours > contents.hours:
                logger.warning(
                    f"Warning: at that pace the hidden set would take {hours:.1f} h, so the script will drop "
                    f"adaptation, views or members there to end within {contents.hours:g} h."
                )

    def recover_submission(self, tag: str) -> None:
        """An earlier run sent a submission and never saw the answer. Only Kaggle knows whether it arrived."""
        try:
            self.note(submission=self.client.find_submission(self.folder.competition, tag))
        except ClientError as error:
            raise AptosError(
                f"{error}\nAn earlier run may have submitted already, so nothing was sent. If this error stays, and "
                f"`{tag}` is not at https://www.kaggle.com/competitions/{self.folder.competition}/submissions, "
                f"delete {self.journal.path} to start anew."
            ) from error

    def send(self, version: int, message: str | None) -> None:
        tag = self.attempt.tag or f"aptos-{uuid.uuid4().hex[:8]}"
        text = f"{tag}: {message or self.folder.contents.summary}"
        self.note(tag=tag, reported=False)
        try:
            self.note(submission=self.client.submit(self.folder.competition, self.ref, version, SUBMISSION, text))
        except ClientError as error:
            if error.http and error.http < 500:  # refused, so it is known not to have arrived
                self.note(tag=None)
            raise
        logger.info(f"Submitted version {version} of {self.ref} as {self.attempt.submission}.")

    def wait_for_score(self, ref: str) -> Submission:
        def scored() -> Submission | None:
            submission = self.client.submission(ref)
            return None if submission.state == "PENDING" else submission

        submission = wait_for(f"the score of submission {ref}", scored, RUN_HOURS)
        self.note(reported=True)
        if submission.state != "COMPLETE":
            raise AptosError(
                f"Kaggle could not score submission {ref}: {submission.error or 'it gives no reason'}. "
                "To use up another submission on the same script, add --again."
            )
        return submission

    def run(self, message: str | None, again: bool, kernel_version: int | None) -> Submission:
        if again and not self.attempt.is_open:
            self.forget()
        if self.attempt.tag and not self.attempt.submission:
            self.recover_submission(self.attempt.tag)
        if self.attempt.submission:
            hint = " To repeat that, add --again." if self.attempt.reported else ""
            logger.info(f"This was submitted before, as {self.attempt.submission}.{hint}")
        else:
            if kernel_version and not self.attempt.pushed:  # that version would hold another script, or other weights
                raise AptosError(f"The script in {self.folder.path} has not been pushed. Leave out --kernel-version.")
            if kernel_version and self.attempt.kernel_version not in (None, kernel_version):
                raise AptosError(f"This script is version {self.attempt.kernel_version}. Leave out --kernel-version.")
            if kernel_version:
                self.note(kernel_version=kernel_version)
            if not self.attempt.pushed:
                self.push()
            if (version := self.attempt.kernel_version) is None:
                raise AptosError(
                    f"Kaggle took the kernel, but did not say as which version. Read the number at {self.page}, "
                    "and run this again with --kernel-version N."
                )
            self.wait_for_run(version)
            self.check_output(version)
            self.send(version, message)
        assert self.attempt.submission
        return self.wait_for_score(self.attempt.submission)


def submit_folder(
    folder: PathLike, owner: str | None, message: str | None, again: bool, kernel_version: int | None
) -> Submission:
    opened, client = open_folder(Path(folder)), Client()
    with sending(client, opened, owner):
        try:
            return _Steps(client, opened).run(message, again, kernel_version)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. Kaggle works on. Go on with `aptos submit {opened.path}`.") from None


def plan_folder(folder: PathLike, owner: str | None, again: bool) -> list[str]:
    """The steps of `submit_folder`, with those marked that an earlier run has done. It asks Kaggle nothing."""
    opened = open_folder(Path(folder))
    owner, journal = known_owner(owner, opened) or NO_OWNER, Journal(opened.path / JOURNAL)
    dataset, kernel = (f"{owner}/{ref.partition('/')[2]}" for ref in (opened.dataset_ref, opened.kernel_ref))
    upload = journal.upload(opened.dataset_digest(owner))
    attempt = journal.attempt(opened.digest(owner))
    attempt = Attempt() if again and not attempt.is_open else attempt
    megabytes = sum(path.stat().st_size for path in opened.dataset.iterdir()) / 1e6
    steps = {
        f"Upload {megabytes:,.1f} MB as the private dataset {dataset}, or as its next version": upload
        or attempt.pushed,
        "Wait until that version is ready": (upload and upload.version) or attempt.pushed,
        f"Push the script as the private kernel {kernel}, with the internet off": attempt.pushed,
        f"Wait for its run, and check its {SUBMISSION}": attempt.tag,
        f"Submit that version to {opened.competition}, which uses up one of the day's submissions": attempt.submission,
        "Wait for the score, and show it": None,
    }
    return [f"{step}{' (done)' if done else ''}" for step, done in steps.items()]
