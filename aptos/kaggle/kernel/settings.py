"""What `flatten` tells the script. It stands at the script's top, as plain values."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from aptos.base.adaptation import Adaptation, read_adaptation
from aptos.base.preprocessing import ViewsName
from aptos.base.schema import Positive, StrictModel
from aptos.kaggle.metadata import APTOS

Name = Annotated[str, Field(min_length=1)]


class KernelSettings(StrictModel):
    competition: Name = APTOS
    ids_file: Name = "test.csv"
    """The competition's table of the ids to grade."""
    images_folder: Name = "test_images"
    id_column: Name = "id_code"
    """Of that table, and of the submission."""
    grade_column: Name = "diagnosis"
    tta: ViewsName = "rot90"
    adapt: dict[str, Any] | None = None
    """The method of adaptation, and its settings. Its `fisher_images` is a folder of the competition's."""
    fellow_eye: bool = False
    """Mix each eye's score with the other eye's. The ids must name both, as `17_left` does."""
    fallback_grade: Annotated[int, Field(ge=0)] = 0
    hours: Positive = 8.0
    """The time budget. Kaggle stops a kernel after nine."""
    dataset: str = ""
    """The name of the weights on Kaggle, without their owner."""
    hashes: dict[str, str] = {}
    """SHA-256 of each of their files."""

    @property
    def fisher_folder(self) -> str | None:
        return (self.adapt or {}).get("fisher_images")

    @property
    def method(self) -> str:
        """For a reader."""
        adapt = self.adapt or {"method": "none"}
        return f"tta {self.tta}, adapt {adapt['method']}{' with COME' if adapt.get('come') else ''}"

    def adaptation_in(self, data: Path) -> Adaptation | None:
        """For the competition's data in this folder."""
        if self.adapt and self.fisher_folder:
            return read_adaptation(self.adapt | {"fisher_images": str(data / self.fisher_folder)})
        return read_adaptation(self.adapt)
