"""Photographs to batches of crops, decoded on every core while the network works on the batch before."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from aptos.base.preprocessing import Framing
from aptos.data_loader.crops import crop_photograph
from aptos.data_loader.images import ImageFolder, Photograph, PhotographError
from aptos.utils.errors import ProblemsError, count
from aptos.utils.files import PathLike
from aptos.utils.progress import in_threads, progress

Images = PathLike | Sequence[PathLike]


class CropStream:
    """The photographs of a folder, a file or a list of files: all of them, sorted by id, or just `ids`.

    Those that cannot be used end up in `failures`, by their index in `ids`.
    """

    def __init__(
        self, images: Images, ids: Sequence[str] | None, framings: Iterable[Framing], cropped: bool | None = None
    ) -> None:
        self.folder = ImageFolder(images)
        self.ids = self.folder.ids if ids is None else list(ids)
        self.framings, self.cropped = set(framings), cropped
        self.failures: dict[int, PhotographError] = {}

    def _crops(self, id_code: str) -> dict[Framing, np.ndarray] | PhotographError:
        """Each photograph is decoded once, however many ways it is cropped."""
        largest = max(framing.img_size for framing in self.framings)
        try:
            photograph = Photograph(self.folder.find(id_code))
            return {
                one: crop_photograph(photograph, one, cropped=self.cropped, decode=largest) for one in self.framings
            }
        except PhotographError as error:
            return PhotographError(str(error), error.status)  # the original's traceback holds the decoded pixels

    def batches(self, size: int, label: str, strict: bool) -> Iterator[tuple[list[int], dict[Framing, Tensor]]]:
        """Indices in `ids`, and their (B, S, S, 3) uint8 crops.

        If `strict`, a bad photograph ends the batches; the rest are still read, so that the error names them all.
        """
        indices, waiting = [], []
        results = progress(in_threads(self._crops, self.ids, ahead=size), label, len(self.ids), "photo")
        for index, result in enumerate(results):
            if isinstance(result, PhotographError):
                self.failures[index] = result
            else:
                indices.append(index)
                waiting.append(result)
            if waiting and (len(waiting) == size or index == len(self.ids) - 1):
                if not (strict and self.failures):
                    yield (
                        indices,
                        {f: torch.from_numpy(np.stack([one[f] for one in waiting])) for f in self.framings},
                    )
                indices, waiting = [], []

    def refuse_failures(self, fix: str = "Mend or remove them.") -> None:
        if self.failures:
            heading = f"{len(self.failures):,} of {count(len(self.ids), 'photograph')} cannot be graded:"
            raise ProblemsError(heading, self.failure_lines, fix)

    @property
    def failure_lines(self) -> list[str]:
        return [str(error) for error in sorted(self.failures.values(), key=lambda error: error.status == "missing")]
