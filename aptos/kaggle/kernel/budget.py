"""Keeping to a time budget: what can be given up, in which order, and when."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

# As shares of the budget. A pace is trusted after the first, and is measured over no more than the second.
SHORTEST_SPAN, LONGEST_SPAN = 0.005, 0.05
GRACE, SHORTEST_GRACE = 0.05, 120  # past the budget, the cheapest plan goes on for this share, or so many seconds


@dataclass(frozen=True)
class InferencePlan:
    """What is spent on a photograph."""

    adapting: bool
    views: int
    members: tuple[int, ...]  # their indices, the heaviest first
    adapting_is_free: bool = False  # adaptation has done its work, and giving it up would save no time

    def cheaper(self) -> "tuple[InferencePlan, str] | None":
        """The next cheaper plan, and what it gives up."""
        if self.adapting and not self.adapting_is_free:
            return replace(self, adapting=False), "adaptation"
        if self.views > 1:
            return replace(self, views=self.views // 2), f"views ({self.views} to {self.views // 2})"
        if len(self.members) > 1:
            return replace(self, members=self.members[:-1]), f"member {self.members[-1]}"
        return None


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock, self._start = seconds, clock, clock()
        self._records: deque[tuple[float, int]] = deque()  # the time, and how many photographs were left

    @property
    def spent(self) -> float:
        return self._clock() - self._start

    @property
    def is_exhausted(self) -> bool:
        return self.spent > self.seconds + max(GRACE * self.seconds, SHORTEST_GRACE)

    def forget_pace(self) -> None:
        self._records.clear()

    def record(self, left: int) -> None:
        """After each batch. The first, which warms the devices up, is thus not measured."""
        self._records.append((self.spent, left))
        while len(self._records) > 2 and self._records[-1][0] - self._records[1][0] >= LONGEST_SPAN * self.seconds:
            self._records.popleft()

    def forecast(self) -> float:
        """The seconds that the whole run will take at the recent pace; until that is known, those spent."""
        if len(self._records) < 2:
            return self.spent
        (first, left_before), (last, left) = self._records[0], self._records[-1]
        if last - first < SHORTEST_SPAN * self.seconds:
            return self.spent
        return self.spent + left * (last - first) / max(1, left_before - left)
