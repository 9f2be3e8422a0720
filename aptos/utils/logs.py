"""Logging: the command line's set-up from logging.yml, and the log that each run keeps."""

import logging
import logging.config
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import cannot_write
from aptos.utils.yaml_files import read_yaml

DEFAULT_SETUP = Path(__file__).parents[1] / "logging.yml"

# dictConfig imports and calls whatever it is given, so a set-up may name these and nothing else.
ALLOWED_NAMES = (
    "logging.StreamHandler",
    "logging.FileHandler",
    "logging.NullHandler",
    "logging.handlers.RotatingFileHandler",
    "logging.handlers.TimedRotatingFileHandler",
    "logging.Formatter",
    "ext://sys.stderr",
    "ext://sys.stdout",
)


def _check_names(value: Any, path: Path, key: object = None) -> None:
    names_code = key in ("class", "()", ".") or (isinstance(value, str) and value.startswith(("ext://", "cfg://")))
    if names_code and (key == "()" or value not in ALLOWED_NAMES):
        raise AptosError(f"{path}: `{key}: {value}` would run code. Use only {', '.join(ALLOWED_NAMES)}.")
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            _check_names(inner, path, inner_key)
    elif isinstance(value, list):
        for inner in value:
            _check_names(inner, path)


def shows_progress() -> bool:
    """Under torchrun only the first process reports."""
    return os.environ.get("RANK", "0") == "0"


def configure_logging() -> None:
    """Apply the working folder's logging.yml, or else the default."""
    path = Path("logging.yml") if Path("logging.yml").is_file() else DEFAULT_SETUP
    setup = read_yaml(path)
    _check_names(setup, path)
    try:
        logging.config.dictConfig({**setup, "disable_existing_loggers": False})
    except (ValueError, TypeError, AttributeError) as error:
        raise AptosError(f"{path}: {first_line(error)}. Mend the file, or delete it to get the default.") from error
    if not shows_progress():
        logging.getLogger("aptos").setLevel(logging.ERROR)


class _Copy(logging.FileHandler):
    """A second copy of what stderr shows. On a full disk it keeps quiet: the next checkpoint gives the message."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def log_to(path: Path) -> Iterator[None]:
    """Also append the package's log to a file."""
    logger = logging.getLogger("aptos")
    try:
        handlers: list[logging.Handler] = [_Copy(path, encoding="utf-8")]
    except OSError as error:
        raise cannot_write(path, error) from error
    handlers[0].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    if not logger.hasHandlers():  # Python shows warnings only while there is no handler at all
        handlers.append(logging.StreamHandler())
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
