"""Why a photograph cannot be used."""

from aptos.utils.errors import AptosError

MAX_BYTES = 200_000_000
MAX_PIXELS = 200_000_000
MIN_SIDE = 16
DAMAGED = "truncated or damaged; copy or export it again"


class PhotographError(AptosError):
    """One photograph cannot be used. `status` is the word for the scores file, `reason` the whole cause."""

    def __init__(self, where: object, status: str = "unreadable", reason: str = "") -> None:
        self.status, self.reason = status, reason
        super().__init__(f"{where}: {reason}" if reason else where)
