"""Pairing the ids of two tables, which may differ in sub-folder, suffix and letter case."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from aptos.images.photographs import id_key, without_suffix

UNMATCHED, AMBIGUOUS = -1, -2


def _loosest(path: str) -> str:
    return without_suffix(path.rpartition("/")[0] + "/").casefold() + id_key(path)


# From the strictest spelling to the loosest.
_SPELLINGS: tuple[Callable[[str], str], ...] = (str, without_suffix, str.casefold, _loosest)


def match_ids(ids: Iterable[str], others: Iterable[str]) -> np.ndarray:
    """For each id, the position of the same photograph among `others`, else `UNMATCHED` or `AMBIGUOUS`.

    `train/A.jpg` and `a` are one photograph, but `train/a` and `test/a` are two. The closest spelling wins, and no
    position is given twice.
    """
    own = np.asarray(ids if isinstance(ids, pd.Series | np.ndarray) else list(ids), object)
    both = np.concatenate(
        [own, np.asarray(others if isinstance(others, pd.Series | np.ndarray) else list(others), object)]
    )
    matches, free = np.full(len(own), UNMATCHED), np.ones(len(both), bool)

    def pair(rows: np.ndarray, forms: np.ndarray, whole: np.ndarray) -> None:
        """Join the rows that alone share a form, if it is the `whole` path of at least one of the two."""
        codes, distinct = pd.factorize(forms)
        is_own = rows < len(own)
        mine, theirs, wholes = (np.bincount(codes[part], minlength=len(distinct)) for part in (is_own, ~is_own, whole))
        partner = np.zeros(len(distinct), int)
        partner[codes[~is_own]] = rows[~is_own] - len(own)
        met = (mine > 0) & (theirs > 0) & (wholes > 0)
        sure = (met & (mine == 1) & (theirs == 1))[codes]
        matches[rows[met[codes] & is_own]] = AMBIGUOUS
        matches[rows[sure & is_own]] = partner[codes[sure & is_own]]
        free[rows[sure]] = False

    def finished() -> bool:
        return not (free[: len(own)].any() and free[len(own) :].any())

    pair(np.arange(len(both)), both, free.copy())
    if finished():
        return matches
    paths = np.array([name.replace("\\", "/").removeprefix("./") for name in both], object)
    depths = np.array([path.count("/") for path in paths])
    for depth in np.unique(depths[free])[::-1].tolist():
        for spell in _SPELLINGS:
            rows = np.flatnonzero(free & (depths >= depth))
            ends = (path.split("/", more)[-1] for path, more in zip(paths[rows], depths[rows] - depth, strict=True))
            pair(rows, np.array(list(map(spell, ends)), object), depths[rows] == depth)
            if finished():
                return matches
    return matches


def restore_zeros(ids: Iterable[str], known: Iterable[str]) -> np.ndarray:
    """The ids, with `08` for `8` where a spreadsheet dropped the zeros: `08` is the only such id among the `known`."""
    own = np.array(list(ids), object)
    if not (numbers := set(filter(str.isdecimal, own))):
        return own
    spellings = defaultdict(set)
    for key in filter(str.isdecimal, map(id_key, known)):
        spellings[key.lstrip("0") or "0"].add(key)
    padded = {number: min(keys) for number, keys in spellings.items() if len(keys) == 1 and keys.isdisjoint(numbers)}
    return np.array([padded.get(name, name) for name in own], object)
