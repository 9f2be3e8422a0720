"""The settings of each method of test-time adaptation. A default lives on its field and nowhere else."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from aptos.base.config import Seed, UserPath
from aptos.base.schema import Count, Decay, LearningRate, NonNegative, Positive, Share, StrictModel, validate
from aptos.utils.errors import AptosError, suggest

NormMode = Literal["running", "batch", "prior"]
PoolName = Literal["output", "prob"]
ViewSetName = Literal[
    "fundus", "rot90", "dihedral", "augmix", "augmix_flip", "augmix_flip_crop", "flip_crop_augmix", "crop", "flip_crop"
]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
USUAL_RATE = 2.5e-4  # the papers'


class Adaptation(StrictModel):
    method: str
    seed: Seed = 0
    """Of random views, and of the order in which photographs are taken."""


class Norms(Adaptation):
    bn: NormMode = "running"
    """Batch-norm statistics: the stored ones (`running`), the current batch's (`batch`), or a blend (`prior`)."""
    bn_layers: Count | None = None
    """Apply `bn` to the first so many batch-norm layers only. By default to all."""
    prior_strength: NonNegative = 16
    """For `bn=prior`, the N of the stored statistics' share, N / (N + 1)."""


class Tempered(Norms):
    temperature: Annotated[float, Field(ge=0.001, le=1000)] = 0.15
    """How softly a regression score becomes probabilities, in grades."""


class Viewing(Tempered):
    views: ViewSetName = "fundus"
    """The view set."""
    random_views: Annotated[int, Field(ge=1, le=1024)] = 15
    """Views that a random set adds to the untouched image."""


class Learning(Tempered):
    come: bool = False
    """Lower the entropy of the opinion instead of that of the softmax. The same as `--come`."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """torch's optimiser of that name."""
    lr: LearningRate | None = None
    """Learning rate. By default up to 0.00025, and learning moves no score by over 0.02. A rate lifts that limit."""
    momentum: Decay = 0
    """Of `sgd`."""
    weight_decay: NonNegative = 0
    """Of the adapted parameters."""

    @property
    def rate(self) -> float:
        return USUAL_RATE if self.lr is None else self.lr

    @property
    def at_default_strength(self) -> bool:
        return self.lr is None


class Online(Norms):
    """The state or the statistics depend on the other photographs."""

    batch_size: BatchSize = 16
    """Photographs that are adapted to together. `--batch-size` sets it too."""


class VoteSettings(Viewing):
    method: Literal["vote"] = "vote"
    views: ViewSetName | None = None  # type: ignore[assignment]
    """The view set. By default `fundus`, and no score moves by over 0.02. Naming a set lifts that limit."""
    weighted: bool = False
    """Weigh each view by one over its entropy."""
    pool: PoolName = "prob"
    """Average the probabilities, or the raw outputs."""

    @property
    def at_default_strength(self) -> bool:
        return self.views is None and self.bn == "running"


class MemoSettings(Learning, Viewing):
    method: Literal["memo"] = "memo"
    steps: Annotated[int, Field(ge=0, le=100)] = 1
    """Steps on each photograph, each with new views."""
    loss: Literal["entropy", "weighted", "cut"] = "entropy"
    """Views count equally, by one over their entropy, or only if they are among the surest."""
    cut: Decay = 0.9
    """For `loss=cut`, the share of views that is left out."""
    prediction: Literal["single", "marginal", "marginal_weighted"] = "single"
    """From the untouched image, turned as `--tta` says, or from new random views."""
    pool: PoolName = "output"
    """For a marginal prediction: average the raw outputs, or the probabilities."""
    apoz: bool = False
    """Before predicting, silence the features that are zero in most views. Experimental."""
    apoz_threshold: Share = 0.9
    """The share of views above which a feature is silenced."""


class BnSettings(Online):
    method: Literal["bn"] = "bn"
    batch_size: BatchSize = 64
    """Photographs that are adapted to together. `--batch-size` sets it too."""
    bn: Literal["batch", "prior"] = "prior"
    """Batch-norm statistics: the current batch's (`batch`), or a blend with the stored ones (`prior`)."""
    prior_strength: NonNegative = 256
    """For `bn=prior`, the N of the stored statistics' share, N / (N + 1). Another N lifts the limit on a score."""

    @property
    def at_default_strength(self) -> bool:
        return (self.bn, self.prior_strength) == ("prior", BnSettings().prior_strength)


class OnlineLearning(Online, Learning):
    momentum: Decay = 0.9
    """Of `sgd`."""
    steps: Annotated[int, Field(ge=1, le=100)] = 1
    """Steps on each batch."""

    @property
    def rate(self) -> float:
        """SAR's authors lower it for small batches."""
        return USUAL_RATE * min(1, self.batch_size / 32) if self.lr is None else self.lr


class TentSettings(OnlineLearning):
    method: Literal["tent"] = "tent"


class Filtering(OnlineLearning):
    entropy_margin: Positive | None = None
    """Learn only from photographs whose entropy is below this. By default 0.4 ln K, for K classes."""


class EataSettings(Filtering):
    method: Literal["eata"] = "eata"
    cosine_margin: Positive | None = None
    """And whose probabilities have a lower cosine with the recent mean. By default 0.05 sqrt(1000 / K)."""
    beta: NonNegative = 1
    """Weight of the penalty for moving the parameters that matter. It needs `fisher_images`."""
    fisher_images: UserPath | None = None
    """A folder of training photographs, which show which parameters matter. Up to 2,000 are used, without labels."""


class SarSettings(Filtering):
    method: Literal["sar"] = "sar"
    rho: NonNegative = 0.05
    """Radius of the neighbourhood in which the loss must be low."""
    reset_threshold: NonNegative | None = None
    """Start again when the loss's moving average falls below this. By default 0.2 ln K / ln 1000."""


class AutoSettings(Adaptation):
    method: Literal["auto"] = "auto"
    sample: Annotated[int, Field(ge=32, le=4096)] = 256
    """Photographs that are examined, at most."""
    threshold: NonNegative = 0.5
    """Adapt if the photographs are further than this from the training ones."""


METHOD_SETTINGS: dict[str, type[Adaptation]] = {
    "vote": VoteSettings,
    "bn": BnSettings,
    "memo": MemoSettings,
    "tent": TentSettings,
    "eata": EataSettings,
    "sar": SarSettings,
    "auto": AutoSettings,
}
# A setting acts only while another has one of these values.
SWITCHES: dict[str, tuple[str, tuple[object, ...]]] = {
    "bn_layers": ("bn", ("batch", "prior")),
    "prior_strength": ("bn", ("prior",)),
    "random_views": (
        "views",
        tuple(name for name in (*get_args(ViewSetName), None) if name not in ("rot90", "dihedral")),
    ),
    "momentum": ("optimizer", ("sgd",)),
    "cut": ("loss", ("cut",)),
    "pool": ("prediction", ("marginal", "marginal_weighted")),
    "apoz_threshold": ("apoz", (True,)),
}
AdaptationLike = str | Mapping[str, Any] | Adaptation | None


def _refuse_idle_settings(settings: Adaptation) -> None:
    values, fields = dict(settings), type(settings).model_fields
    for key, (switch, on) in SWITCHES.items():
        if {key, switch} <= values.keys() and values[key] != fields[key].default and values[switch] not in on:
            now, wanted = (f"{switch}={value}".lower() for value in (values[switch], on[0]))
            raise AptosError(f"--adapt {settings.method}: {key} does nothing with {now}. Add {wanted}, or drop {key}.")


def read_adaptation(given: AdaptationLike, come: bool = False) -> Adaptation | None:
    """Checked settings from a method's name, or from a mapping with `method` and settings. None for `none`.

    `settings.model_dump(mode="json")` is such a mapping.
    """
    values: dict[str, Any] = dict(given) if isinstance(given, Mapping | Adaptation) else {"method": given or "none"}
    name = str(values.pop("method", "none")).lower()
    if name != "none" and name not in METHOD_SETTINGS:
        raise AptosError(f"--adapt cannot be {name!r}. {suggest(name, ['none', *METHOD_SETTINGS])}")
    if come or values.get("come"):
        if name not in (learners := [key for key, kind in METHOD_SETTINGS.items() if issubclass(kind, Learning)]):
            raise AptosError(f"--come changes a loss, and --adapt {name} has none. Choose from: {', '.join(learners)}.")
        values["come"] = True if come else values["come"]
    if name == "none":
        if values:
            raise AptosError(f"{next(iter(values))} is a setting of test-time adaptation. Name a method with --adapt.")
        return None
    settings = validate(METHOD_SETTINGS[name], values, f"--adapt {name}")
    _refuse_idle_settings(settings)
    return settings
