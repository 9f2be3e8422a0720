"""Photographs to batches of crops, decoded on every core while the network works on the batch before."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from aptos.base.preprocessing import CropSpec
from aptos.base.statuses import OK
from aptos.data_loader.crops import crop_photograph, is_cropped
from aptos.data_loader.flags import flag
from aptos.data_loader.images import ImageFolder, Photograph, PhotographError
from aptos.utils.errors import ProblemsError, pluralize
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads, progress

if TYPE_CHECKING:
    from torch import Tensor

Images = PathLike | Sequence[PathLike]


class CropStream:
    """The photographs of a folder, a file or a list of files: all of them, sorted by id, or just `ids`.

    Those that cannot be used end up in `failures`, by their index in `ids`. Those that can, but are not what a
    model is made for, end up in `flags`, by their id.
    """

    def __init__(
        self, images: Images, ids: Sequence[str] | None, framings: Iterable[CropSpec], cropped: bool | None = None
    ) -> None:
        self.folder = ImageFolder(images)
        self.ids = self.folder.ids if ids is None else list(ids)
        self.framings, self.cropped = set(framings), cropped
        self.failures: dict[int, PhotographError] = {}
        self.flags: dict[str, str] = {}

    def _crops(self, id_code: str) -> dict[CropSpec, np.ndarray] | PhotographError:
        """Each photograph is decoded once, however many ways it is cropped."""
        largest = max(framing.img_size for framing in self.framings)
        try:
            photograph = Photograph(self.folder.find(id_code))
            if not is_cropped(photograph.path, self.cropped) and (status := flag(photograph, largest)) != OK:
                self.flags[id_code] = status
            return {
                one: crop_photograph(photograph, one, cropped=self.cropped, decode=largest) for one in self.framings
            }
        except PhotographError as error:
            return PhotographError(str(error), error.status)  # the original's traceback holds the decoded pixels

    def shuffled(self, seed: int) -> list[int]:
        """Indices in `ids`, in a random order that does not depend on the one in which they were given."""
        by_id = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        return np.random.default_rng(seed).permutation(by_id).tolist()

    def arrays(
        self, size: int, label: str, strict: bool, order: Sequence[int] | None = None, smallest: int = 1
    ) -> Iterator[tuple[list[int], dict[CropSpec, np.ndarray]]]:
        """Indices in `ids`, and their (B, S, S, 3) uint8 crops. A last batch under `smallest` joins the one before.

        If `strict`, a bad photograph ends the batches; the rest are still read, so that the error names them all.
        """
        order = range(len(self.ids)) if order is None else order
        results = in_threads(self._crops, (self.ids[index] for index in order), ahead=size)
        waiting: list[tuple[int, dict[CropSpec, np.ndarray]]] = []

        def take(number: int) -> tuple[list[int], dict[CropSpec, np.ndarray]]:
            indices, crops = zip(*waiting[:number], strict=True)
            del waiting[:number]
            return list(indices), {f: np.stack([one[f] for one in crops]) for f in self.framings}

        for result, index in zip(progress(results, label, len(order), "photo"), order, strict=True):
            if isinstance(result, PhotographError):
                self.failures[index] = result
            else:
                waiting.append((index, result))
            if strict and self.failures:
                waiting.clear()
            elif len(waiting) == size + smallest:
                yield take(size)
        if waiting:
            yield take(len(waiting))

    def batches(
        self, size: int, label: str, strict: bool, order: Sequence[int] | None = None, smallest: int = 1
    ) -> Iterator[tuple[list[int], dict[CropSpec, "Tensor"]]]:
        """As `arrays`, in tensors."""
        import torch  # not at the top, because an exported model does without it

        for indices, crops in self.arrays(size, label, strict, order, smallest):
            yield indices, {framing: torch.from_numpy(batch) for framing, batch in crops.items()}

    def sample(self, number: int, seed: int, size: int) -> Iterator[dict[CropSpec, "Tensor"]]:
        """Batches of at most `number` photographs, drawn at random. Bad ones are left out."""
        order = self.shuffled(seed)[:number]
        return (crops for _, crops in self.batches(size, "Examining", False, order, smallest=-(-size // 2)))

    def refuse_failures(self, fix: str = "Mend or remove them.") -> None:
        if self.failures:
            heading = f"{len(self.failures):,} of {pluralize(len(self.ids), 'photograph')} cannot be graded:"
            raise ProblemsError(heading, self.failure_lines, fix)

    @property
    def failure_lines(self) -> list[str]:
        return [str(error) for error in sorted(self.failures.values(), key=lambda error: error.status == "missing")]
