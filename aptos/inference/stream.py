"""Photographs to batches of crops, decoded on every core while the network works on the batch before."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.base.statuses import LEARNABLE, OK
from aptos.images.crops import crop_photograph, is_cropped
from aptos.images.flags import flag
from aptos.images.photographs import ImageFolder, PhotographError
from aptos.images.retina import pixel_hash
from aptos.utils.errors import ProblemsError, first_line, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads, progress

Images = PathLike | Sequence[PathLike]
Crops = dict[CropSpec, np.ndarray]  # uint8 RGB: (S, S, 3) of one photograph, or (B, S, S, 3) of a batch


@dataclass(frozen=True)
class CropBatch:
    stream: "CropStream"
    rows: list[int]  # indices in the stream's ids
    crops: Crops
    outputs: dict[object, np.ndarray] = field(default_factory=dict)  # so that no member scores a batch twice

    @property
    def ids(self) -> list[str]:
        return [self.stream.ids[row] for row in self.rows]

    def part(self, rows: slice) -> "CropBatch":
        return CropBatch(self.stream, self.rows[rows], {crop_spec: one[rows] for crop_spec, one in self.crops.items()})


class CropStream:
    """The crops of some photographs, which `read` gives by id, and a record of what went wrong with them.

    In a `strict` stream, a failure ends the batches. The rest are still read, so that the error names them all.
    """

    def __init__(self, ids: Sequence[str], read: Callable[[str], Crops], strict: bool = True) -> None:
        self.ids, self.read, self.strict = list(ids), read, strict
        self.failures: dict[int, PhotographError] = {}  # by index in `ids`: those that get no score
        self.flags: dict[str, str] = {}  # by id: the status of those that are not what a model is made for
        self.hashes: dict[str, tuple[str, str]] = {}  # by id: the file's digest and its `pixel_hash`
        self.stopped = False  # set it, and no further batch is read

    def fail(self, row: int, status: str, reason: str) -> None:
        self.failures.setdefault(row, PhotographError(self.ids[row], status, reason))

    def _crops(self, id_code: str) -> Crops | PhotographError:
        try:
            return self.read(id_code)
        except PhotographError as error:
            return PhotographError(str(error), error.status)  # the original's traceback holds the decoded pixels

    def shuffled(self, seed: int) -> list[int]:
        """Indices in `ids`, in a random order that does not depend on the one in which they were given."""
        by_id = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        return np.random.default_rng(seed).permutation(by_id).tolist()

    def batches(
        self, size: int, order: Sequence[int] | None = None, smallest: int = 1, label: str = "Grading"
    ) -> Iterator[CropBatch]:
        """Of the rows in `order`, or all. A last batch of fewer than `smallest` joins the one before."""
        order = range(len(self.ids)) if order is None else order
        results = in_threads(self._crops, (self.ids[row] for row in order), ahead=size)
        waiting: list[tuple[int, Crops]] = []

        def take(number: int) -> CropBatch:
            rows, crops = zip(*waiting[:number], strict=True)
            del waiting[:number]
            return CropBatch(self, list(rows), {spec: np.stack([one[spec] for one in crops]) for spec in crops[0]})

        for result, row in zip(progress(results, label, len(order), "photo"), order, strict=True):
            if self.stopped:
                return
            if isinstance(result, PhotographError):
                self.failures[row] = result
            else:
                waiting.append((row, result))
            if self.strict and self.failures:
                waiting.clear()
            elif len(waiting) == size + smallest:
                yield take(size)
        if waiting:
            yield take(len(waiting))

    def sample(self, number: int, seed: int, size: int) -> Iterator[CropBatch]:
        """Batches of at most `number` photographs in all, drawn at random."""
        return self.batches(size, self.shuffled(seed)[:number], smallest=-(-size // 2), label="Examining")

    @property
    def model_failed(self) -> bool:
        return any(error.status in ("not_finite", "diverged") for error in self.failures.values())

    def refuse_failures(self, fix: str = "Mend or remove them.") -> None:
        if self.failures:
            heading = f"{len(self.failures):,} of {pluralize(len(self.ids), 'photograph')} cannot be graded:"
            if self.model_failed:
                fix = "If these are ordinary photographs, the model is broken. Use an earlier one, or train it again."
            raise ProblemsError(heading, self.failure_lines, fix)

    @property
    def failure_lines(self) -> list[str]:
        return [str(error) for error in sorted(self.failures.values(), key=lambda error: error.status == "missing")]


class PhotographStream(CropStream):
    """The photographs of a folder, a file or a list of files: all of them, sorted by id, or just `ids`.

    In a `forgiving` stream, an unforeseen error of a library also counts as a failure of that one photograph.
    `accepted` are the flags that do not count, because the model was trained on such photographs.
    """

    def __init__(
        self,
        images: Images | ImageFolder,
        ids: Sequence[str] | None,
        crop_specs: Iterable[CropSpec],
        cropped: bool | None = None,
        strict: bool = True,
        forgiving: bool = False,
        accepted: Collection[str] = (),
    ) -> None:
        self.folder = images if isinstance(images, ImageFolder) else ImageFolder(images)
        self.crop_specs = set(crop_specs)
        self.cropped, self.forgiving, self.accepted = cropped, forgiving, accepted
        super().__init__(self.folder.ids if ids is None else ids, self.crop, strict)

    def crop(self, id_code: str) -> Crops:
        try:
            photograph = self.folder.open(id_code)
            self.hashes[id_code] = (photograph.digest, pixel_hash(photograph))
            accepted = LEARNABLE if is_cropped(photograph.path, self.cropped) else self.accepted  # crops change colours
            if (status := flag(photograph, accepted)) != OK:
                self.flags[id_code] = status
            return {one: crop_photograph(photograph, one, cropped=self.cropped) for one in self.crop_specs}
        except Exception as error:
            if self.forgiving and not isinstance(error, PhotographError):
                raise PhotographError(id_code, "unreadable", first_line(error)) from error
            raise
