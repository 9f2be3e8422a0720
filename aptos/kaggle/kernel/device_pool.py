"""A model on each of the kernel's devices, and how a batch is shared out among them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, wait

import numpy as np

from aptos.base.adaptation import Online
from aptos.inference.grading import Crops, Grading, Scorer
from aptos.inference.predictor import Predictor
from aptos.kaggle.kernel.budget import InferencePlan


class DevicePool:
    """Each device takes a part of the batch, which changes no score.

    An online method learns from the whole batch, so then each device takes whole members instead.
    """

    def __init__(self, copies: Sequence[Predictor], grading: Grading, pool: Executor) -> None:
        self.copies, self.grading, self.pool = copies, grading, pool
        self.weights = np.array([member.weight for member in copies[0].members])
        self.adapters: dict[tuple[int, int], Scorer] = {}  # by device and member
        self._online = isinstance(grading.adaptation, Online)

    @property
    def batch_size(self) -> int:
        return self.copies[0].batch_size * len(self.copies)

    @property
    def full_effort(self) -> InferencePlan:
        heaviest_first = np.argsort(-self.weights, kind="stable").tolist()
        return InferencePlan(self.grading.adaptation is not None, self.grading.views, tuple(heaviest_first))

    @property
    def notes(self) -> list[str]:
        """What each member's method says of itself, such as the choice that `auto` made."""
        methods = [(member, scorer.method) for (_, member), scorer in self.adapters.items() if scorer.method]
        return list(dict.fromkeys(f"Member {member}: {note}" for member, method in methods for note in method.notes))

    def prepare_adaptation(self) -> Iterator[float]:
        """Member by member, since a method may first examine hundreds of photographs. Yields the share done."""
        devices, members = range(len(self.copies)), range(len(self.weights))
        places = [(d, m) for m in members for d in devices if not self._online or d == m % len(devices)]
        for device, member in places:
            copy = self.copies[device]
            self.adapters[device, member] = self.grading.scorer(copy.members[member], copy.compute)
            yield len(self.adapters) / len(places)

    def _share(self, device: int, crops: Crops, ids: Sequence[str], effort: InferencePlan) -> np.ndarray:
        """One device's part of the weighted sums, and zero for the photographs that it leaves to another."""
        copy, sums, rows = self.copies[device], np.zeros(len(ids)), slice(None)
        if not (effort.adapting and self._online):
            size = -(-len(ids) // len(self.copies))
            rows = slice(device * size, (device + 1) * size)
        crops, ids = {framing: batch[rows] for framing, batch in crops.items()}, ids[rows]
        for member in sorted(effort.members) if ids else ():
            if not effort.adapting:
                scores = Scorer(copy.members[member], copy.compute, None).plain(crops, effort.views)
            elif scorer := self.adapters.get((device, member)):
                scores = scorer.adapted(crops, ids, effort.views)
            else:
                continue
            sums[rows] += self.weights[member] * scores
        return sums

    def scores(self, crops: Crops, ids: Sequence[str], effort: InferencePlan) -> np.ndarray:
        """(B,) weighted means over the members of `effort`."""
        shares = [self.pool.submit(self._share, device, crops, ids, effort) for device in range(len(self.copies))]
        wait(shares)  # also if one fails, so that no device is still at work when the batch is tried again
        return np.sum([share.result() for share in shares], axis=0) / self.weights[list(effort.members)].sum()
