"""A way to predict, written as one word: `dihedral`, `tent+come` or `memo,loss=cut,lr=0.005`."""

from dataclasses import dataclass

from aptos.base.adaptation import SETTINGS, Adaptation, read_adaptation
from aptos.base.config_files import with_overrides
from aptos.inference.views import VIEW_COUNTS, view_count
from aptos.utils.errors import AptosError, suggest

BASELINE = "rot90"
USUAL = (
    *("none", "rot90", "dihedral", "vote", "vote,weighted=true", "memo,lr=0", "memo", "memo+come"),
    *("bn", "bn,bn_layers=6", "tent,lr=0", "tent", "tent+come", "eata", "eata+come", "sar", "sar+come", "auto"),
)


@dataclass(frozen=True)
class Contender:
    name: str
    views: int
    adaptation: Adaptation | None = None


def read_contender(text: str, seed: int) -> Contender:
    """Settings are those of `--adapt-set`, and `tta`."""
    first, *settings = (part.strip() for part in text.split(","))
    first = first.lower()
    method, name = first.removesuffix("+come"), ",".join([first, *settings])
    if method not in (names := [*VIEW_COUNTS, *SETTINGS]):
        raise AptosError(f"--method cannot be {method!r}. {suggest(method, names)}")
    if method in VIEW_COUNTS:
        if name != method:
            raise AptosError(f"--method {text}: {method} has no settings and no loss. Write it alone.")
        return Contender(name, view_count(method))
    values = with_overrides({"method": method, "seed": seed}, settings, "--method")
    views = view_count(str(values.pop("tta", BASELINE)))
    return Contender(name, views, read_adaptation(values, come=first != method))
