"""Asking Kaggle again and again, until a job of its own has ended."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from aptos.kaggle.client import AGAIN, ClientError
from aptos.utils.errors import AptosError

logger = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0  # seconds
MAX_FAILURES = 5  # in a row; a wait of hours should outlive a dropped connection
REMINDER = 600  # seconds between two lines of the log


def wait_for(what: str, ask: Callable[[], T | None], hours: float) -> T:
    """The first answer of `ask` that is not None."""
    pause, waited, reminded, failures = FIRST_PAUSE, 0.0, 0.0, 0
    while True:
        try:
            if (answer := ask()) is not None:
                return answer
            failures = 0
        except ClientError as error:
            failures += 1
            if error.http == 401 or failures > MAX_FAILURES:
                raise
        if waited >= 3600 * hours:
            raise AptosError(f"Gave up waiting for {what} after {hours:g} h. {AGAIN}")
        if not waited or waited >= reminded + REMINDER:
            logger.info(f"Waiting for {what}" + (f" ({waited / 60:.0f} min so far)." if waited else "."))
            reminded = waited
        time.sleep(pause)
        waited, pause = waited + pause, min(2 * pause, LONGEST_PAUSE)
