"""Checking that the folds in a run folder are its own. This module does not import torch."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from aptos.base.run import Run, RunRecord
from aptos.utils.errors import AptosError


def _stored_description(file: Path) -> dict[str, Any] | None:
    """None if there is none to read; whoever loads the file then says what is wrong with it."""
    try:
        with safe_open(file, "numpy") as opened:
            stored = json.loads(opened.metadata()["aptos"])
    except (SafetensorError, OSError, TypeError, KeyError, ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and isinstance(stored.get("framing"), dict) else None


def _mismatches(description: Mapping[str, Any], number: int, record: RunRecord) -> Iterator[str]:
    arch, data = record.config["arch"], record.config["data"]
    found = {**description, **description["framing"]}
    expected = {"fold": number, "backbone": arch["type"], "head": arch["args"]["head"]}
    for key, value in (expected | {key: data[key] for key in ("crop", "img_size", "fit") if key in data}).items():
        if found.get(key, value) != value:
            yield f"its {key} is {found[key]}, not {value}"


def _stranger(path: Path, run: Run, number: int, reason: str) -> AptosError:
    return AptosError(
        f"{path}: does not belong here in {run} ({reason}). Put the run's own back, or remove {run.fold(number).path}."
    )


def check_fold_file(run: Run, number: int, file: Path, description: Mapping[str, Any]) -> None:
    """A model or checkpoint with this description is of that fold, and of the run's network and crop."""
    if reasons := list(_mismatches(description, number, run.record)):
        raise _stranger(file, run, number, "; ".join(reasons))


def check_folds(run: Run) -> None:
    """Refuse a fold, or a fold's model, that was copied in from another run or from another fold."""
    fingerprint = run.record.fingerprint
    for number in run.begun_folds:
        folder, own = run.fold(number), run.fold(number).record
        for file in (folder.model, folder.best):
            if description := _stored_description(file):
                check_fold_file(run, number, file, description)
                if (
                    file == folder.model
                    and len({own.checksum, str(description.get("checksum") or "")} - {None, ""}) > 1
                ):
                    raise _stranger(file, run, number, "it is not the model that the fold's training wrote")
        if fingerprint and own.fingerprint not in ("", fingerprint):
            raise _stranger(folder.path, run, number, "it was trained with other settings or data")
