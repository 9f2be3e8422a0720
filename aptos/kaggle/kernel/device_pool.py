"""The members on each of the kernel's devices, and how a batch is shared out among them."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from aptos.inference.member import Member
from aptos.inference.scorer import Scorer
from aptos.inference.stream import CropBatch


class DevicePool:
    """`devices` has each device's members, by their number in the ensemble.

    If every device has every member, each takes a part of the batch. Otherwise each takes the whole batch.
    """

    def __init__(self, devices: Sequence[dict[int, Member]]) -> None:
        # Each device keeps one thread, because cuDNN plans its convolutions anew in every thread.
        self.devices, self._threads = devices, [ThreadPoolExecutor(1) for _ in devices]
        self.members = {number: member for members in devices for number, member in members.items()}

    def score_batch(self, batch: CropBatch, views: int, numbers: Collection[int]) -> np.ndarray:
        """(B,) weighted means over the members with these numbers."""
        replicated = all(len(members) == len(self.members) for members in self.devices)
        size = -(-len(batch.rows) // len(self.devices))
        sums, shares = np.zeros(len(batch.rows)), []
        for device, members in enumerate(self.devices):
            rows = slice(device * size, (device + 1) * size) if replicated else slice(None)
            if batch.rows[rows] and (own := [members[number] for number in members if number in numbers]):
                scores = self._threads[device].submit(Scorer(own).score_batch, batch.part(rows), views)
                shares.append((rows, sum(member.weight for member in own), scores))
        wait([scores for _, _, scores in shares])  # for all devices, even if one has failed
        for rows, weight, scores in shares:
            sums[rows] += weight * scores.result()
        return sums / sum(self.members[number].weight for number in numbers)
