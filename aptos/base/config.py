"""The config schema. A default lives on its field and nowhere else.

Losses, optimisers and schedules declare their own `args`, in the modules that own them.
"""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from aptos.base.columns import Columns
from aptos.base.grades import GradeScale
from aptos.base.preprocessing import CropSpec, ImageSize, Normalization, ViewsName
from aptos.base.schema import Component, Count, CountOrZero, Decay, NonNegative, Positive, Share, StrictModel

logger = logging.getLogger(__name__)

HeadName = Literal["regression", "ordinal", "logits", "regression_logits"]
PoolingName = Literal["avg", "max_avg", "gem", "peak"]
Stride = Literal[8, 16, 32]
MonitorName = Literal["val_qwk", "val_loss", "val_accuracy", "val_mse", "qwk", "loss", "accuracy", "mse"]
SINGLE_PARTS = ("loss", "optimizer", "lr_scheduler", "loss_optimizer", "loss_lr_scheduler")


def _ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("must be [lowest, highest]")
    return pair


def _path_text(value: Any) -> Any:
    return str(value) if type(value) is int else value  # a folder may be called 2015


def _from_home(path: Path) -> Path:
    name = str(path).encode(errors="replace")
    if b"\0" in name or len(name) > 4000 or any(len(part) > 255 for part in path.parts):
        raise ValueError("must be a path of at most 4,000 characters, 255 for each name, and none of them NUL")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


Factor = Annotated[float, Field(ge=0.01, le=100)]
Portion = Annotated[float, Field(gt=0, le=1)]
Range = Annotated[tuple[Factor, Factor], AfterValidator(_ordered)]
ShareRange = Annotated[tuple[Portion, Portion], AfterValidator(_ordered)]
UserPath = Annotated[Path, BeforeValidator(_path_text), AfterValidator(_from_home)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
MAX_EPOCH_DRAWS = 20_000_000  # an epoch's row numbers are all in memory at once
MAX_STEP_DRAWS = 65_536


class Source(Columns):
    labels: UserPath
    """CSV or .xlsx file of ids and grades, or a folder that has one folder per grade."""
    images: UserPath
    """Folder of the photographs."""
    clinic: Annotated[str, Field(pattern=r"^\S(.*\S)?$", max_length=60)] | None = None
    """The clinic that took these photographs. Several sources may name the same one."""
    use: Literal["both", "train", "validate"] = "both"
    """`both`: cross-validated. `train`: never held out. `validate`: never trained on."""
    weight: Factor = 1
    """How often each of these photographs is drawn for training, compared with those of a source of weight 1."""
    cropped: bool | None = None
    """The files already hold `data.crop`, and are only resized. By default `.npy` files do, as in 2019."""
    skip_unusable: bool = False
    """Leave out missing, unreadable and black photographs with a warning, instead of refusing to start."""
    prefix: Annotated[str, Field(coerce_numbers_to_str=False)] = ""
    """Put before this source's ids and patients, where two sources use the same ones."""


class Data(GradeScale, CropSpec):
    train: Annotated[list[Source], Field(min_length=1)]
    """One or more sources of labelled photographs."""
    normalize: Normalization | Literal["auto", "2019"] = "auto"
    """`auto`: that of the starting weights. `2019`: the 2019 project's for this crop. Or a `mean` and `std`."""
    fold_by: Literal["group", "clinic"] = "group"
    """`group`: folds keep patients and duplicates together. `clinic`: fold K holds out all of the K-th clinic."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Number of cross-validation folds. With `fold_by: clinic` there is one for each clinic instead."""
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """With `fold_by: clinic`, the share of each training clinic that chooses the epoch and the cut points."""
    holdout: Decay | None = None
    """Instead of folds, hold out this share once, as fold 0. With 0, train on everything."""
    fold_seed: Seed = 0
    """Runs on the same data with the same fold seed share their folds."""
    group_duplicates: bool = True
    """Search for duplicate photographs, and keep them in one fold."""
    cache_dir: UserPath = Path("data/cache")
    """Where crops are kept. Safe to share between runs, and to delete."""
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    """Loader processes. By default none on a CPU, whose cores the network needs, and up to 8 with a GPU."""

    @field_validator("train", mode="before")
    @classmethod
    def _one_source(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @field_validator("normalize", mode="before")
    @classmethod
    def _year_or_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict | Normalization) and str(value).lower() not in ("auto", "2019"):
            raise ValueError("must be auto, 2019, or a mapping with mean and std")
        return str(value) if isinstance(value, int) else value

    @property
    def clinics(self) -> list[str]:
        """The clinics that the sources name, in the config's order."""
        return list(dict.fromkeys(source.clinic for source in self.train if source.clinic))

    @property
    def fold_clinics(self) -> list[str]:
        """Those that can be held out. With `fold_by: clinic`, the K-th is fold K."""
        return [name for name in self.clinics if any(s.clinic == name and s.use != "train" for s in self.train)]

    @property
    def fold_count(self) -> int:
        if self.fold_by == "clinic":
            return len(self.fold_clinics)
        return self.folds if self.holdout is None and any(source.use == "both" for source in self.train) else 1

    @property
    def scale(self) -> GradeScale:
        return GradeScale(grades=self.grades, referable=self.referable)

    @property
    def crop_spec(self) -> CropSpec:
        return CropSpec(crop=self.crop, img_size=self.img_size, fit=self.fit)


class Augmentation(StrictModel):
    flip: bool = True
    """Mirror left to right and top to bottom, each half of the time."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 180
    """Largest turn either way, in degrees."""
    zoom: Range = (0.9, 1.1)
    """Range of magnification."""
    stretch: Annotated[float, Field(ge=1, le=100)] = 1
    """Largest ratio between horizontal and vertical magnification."""
    shift: Share = 0
    """Largest move along each axis, as a share of the side."""
    brightness: Share = 0.15
    """Largest change of brightness, as a share."""
    contrast: Share = 0.1
    """Largest change of contrast, as a share."""
    saturation: Share = 0.1
    """Largest change of saturation, as a share."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    """Largest turn of hue, as a share of the colour circle."""
    tint: Share = 0
    """Largest change of each colour channel by itself, as a share."""
    sharpness: Share = 0
    """Largest weakening or strengthening of the finest detail, as a share."""
    noise: Share = 0
    """Largest standard deviation of the grain added to half of the photographs, on a scale of 0 to 1."""
    field: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """Largest share of the height blanked out at the top and at the bottom, as by a camera's frame."""
    erase: Share = 0
    """Chance that a rectangle is blanked out."""
    erase_area: ShareRange = (0.02, 0.1)
    """Range of that rectangle's share of the image."""
    erase_aspect: Range = (0.5, 2.0)
    """Range of its height over its width."""
    degrade: Share = 0
    """Chance that a photograph is first made smaller, blurred, noisy, dim or compressed, as by a poor camera."""
    artefacts: Share = 0
    """How often harmless dust, glare and sheen are painted on. It needs the `flat` or `even` crop."""
    dirt: Share = 0
    """How often the bright specks of a dirty lens are painted on, and less often eyelashes. Likewise."""
    lesions: Share = 0
    """Chance that lesions of grade 1, 2 or 3 are painted on a healthier eye, which then has that grade. Likewise."""
    outlines: UserPath | None = None
    """A folder of photographs with outlined lesions, so that `lesions` and `training.lesion_finding` use real ones."""
    extra: list[Component] = []
    """Registered augmentations, which run in this order after all of the above."""


class Sampler(StrictModel):
    alpha: Share | None = None
    """Give every batch the same class counts, from the true mix (0) to uniform (1). By default, plain shuffling."""
    camera_balance: Share = 0
    """Draw each grade from the cameras (image sizes) as they come (0), or towards the same mix for every grade (1)."""
    clinic_balance: Share = 0
    """Draw the clinics by their size (0), or towards equally often (1). With `alpha`, that holds within each grade."""
    epoch_batches: Count | Literal["all"] | None = None
    """Batches per epoch. By default as many as the photographs fill; `all`: until each one has been drawn."""


class ArchArgs(StrictModel):
    pretrained: bool | UserPath = True
    """`true`: ImageNet weights from the Hugging Face hub. `false`: random weights. Or a file of weights."""
    head: HeadName = "regression"
    """What the network outputs. Each head yields one score."""
    pooling: PoolingName = "avg"
    """How the feature map becomes a vector."""
    stride: Stride | None = None
    """Stop the backbone at its last feature map of this stride, which is finer and quicker than the whole."""
    dropout: Decay = 0
    """Dropout before the last layer."""
    drop_path: Decay = 0
    """Stochastic depth in the backbone."""

    @model_validator(mode="after")
    def _pools_a_map(self) -> Self:
        if self.stride and self.pooling == "avg":
            logger.warning("Warning: arch.args.stride is left out, because avg pooling needs the whole backbone.")
            return self.model_copy(update={"stride": None})
        return self


class Arch(StrictModel):
    type: str = "tf_efficientnet_b2"
    """Any timm model, your own backbone, or `efficientnet-b0` to `-b7` for the efficientnet-pytorch back end."""
    args: ArchArgs = ArchArgs()
    """The network's settings."""


class Training(StrictModel):
    epochs: Count = 20
    """Number of epochs."""
    batch_size: Annotated[int, Field(ge=2, le=8192)] = 32
    """Photographs per batch and process."""
    accumulate: Count = 1
    """Batches whose gradients make one step."""
    clip_norm: Positive | None = None
    """Largest norm of the gradient."""
    mixup: NonNegative = 0
    """Blend each photograph with one of a neighbouring grade, by a share drawn from Beta(mixup, mixup)."""
    mixstyle: Share = 0
    """Chance that the photographs of a batch trade the means and spreads of an early stage's features."""
    label_noise: Annotated[float, Field(ge=0, le=20)] = 0
    """Standard deviation of the noise added to training targets, in grades."""
    ema: Decay | None = None
    """Validate and save a moving average of the weights, with this decay per step."""
    lesion_finding: Annotated[float, Field(ge=0, le=100)] = 0
    """First learn to find lesions, in this many small patches for each photograph that the epochs will draw."""
    freeze_epochs: CountOrZero = 0
    """Train only the head for this many epochs."""
    freeze_stages: CountOrZero = 0
    """Stop training this many of the backbone's first stages, counting the stem, which makes a step much quicker."""
    freeze_stages_after: NonNegative = 1
    """Epochs, after any `freeze_epochs`, for which those stages do train. After `lesion_finding` they need none."""
    start_size: ImageSize | None = None
    """Start at this image size, and grow to `data.img_size` by the last third of the epochs."""
    monitor: MonitorName | None = None
    """What makes an epoch the best. By default `val_qwk`, or `loss` if nothing is held out."""
    early_stop: CountOrZero | None = None
    """Stop after more than this many epochs in a row without a new best."""
    keep: Literal["last", "best"] = Field(
        default_factory=lambda seen: "last" if seen.get("early_stop") is None else "best"
    )
    """The epoch that becomes the model: `last`, or with early stopping `best`, which flatters the held-out score."""
    tta: ViewsName = "rot90"
    """Views with which the held-out photographs are scored at the end."""
    cut_points: Literal["fit", "round"] = "fit"
    """`fit`: use cut points fitted on the held-out scores, if they beat rounding on others."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: bf16 on a CUDA card that has it, and from 160 px on such a CPU; fp16 on an older card; else fp32."""
    compile: bool | Literal["auto"] = False
    """`true` uses `torch.compile`, which takes minutes to start. `auto` does so on CUDA from 10,000 batches."""
    max_hours: Positive | None = None
    """Save and stop this long after the run was started or continued, so that `--continue` can go on later."""
    save_period: Count | None = None
    """Also keep a model file of every so-many-th epoch."""
    save_minutes: NonNegative = 5
    """Within an epoch, save what `--continue` needs this often."""
    tensorboard: bool = True
    """Write TensorBoard curves."""
    callbacks: list[Component] = []
    """Registered callbacks, which are told of each step and epoch."""


class Testing(StrictModel):
    data_dir: UserPath = Path("data/raw")
    """The competition's folder, for `aptos test` and `aptos predict -c`."""
    passes: Annotated[int, Field(ge=1, le=64)] = 4
    """Views that those commands average."""
    img_size: ImageSize | None = None
    """Input size for them, if not the model's own."""


class Config(StrictModel):
    name: Annotated[str, Field(pattern=r"^[^/\\.\x00][^/\\\x00]*$", max_length=150)] = "aptos"
    """Names the run's folder."""
    seed: Seed = 1
    """Of the starting weights, the order of the photographs and their augmentation."""
    save_dir: UserPath = Path("saved")
    """Runs go to `save_dir/name/date_time` unless `-o` names a folder."""
    device: str = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    data: Data
    augmentation: Augmentation = Augmentation()
    sampler: Sampler = Sampler()
    arch: Arch = Arch()
    loss: Component | None = None
    """By default the one that suits the head."""
    optimizer: Component = Component(type="adamw")
    """One of the [optimisers](#optimisers) below, or any other of timm's by its name."""
    lr_scheduler: Component = Component(type="flat_cosine")
    """The learning-rate schedule."""
    loss_optimizer: Component | None = None
    """For a loss that learns parameters of its own. By default as `optimizer`."""
    loss_lr_scheduler: Component | None = None
    """Likewise. By default as `lr_scheduler`."""
    training: Training = Training()
    testing: Testing = Testing()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.training.start_size or 0) > self.data.img_size:
            raise ValueError(
                f"training.start_size must not exceed data.img_size ({self.data.img_size}). Lower it, or set it to null"
            )
        if all(source.use == "validate" for source in self.data.train):
            raise ValueError("data.train has only sources with `use: validate`. Add one to train on")
        if self.sampler.alpha is not None and self.training.batch_size < (size := self.data.scale.size):
            raise ValueError(f"sampler.alpha needs a training.batch_size of at least {size}, to hold every grade")
        return self

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        size, batches = self.training.batch_size, self.sampler.epoch_batches
        if size * self.training.accumulate > MAX_STEP_DRAWS:
            raise ValueError(f"training.accumulate times training.batch_size must not exceed {MAX_STEP_DRAWS:,}")
        if isinstance(batches, int) and size * batches > MAX_EPOCH_DRAWS:
            raise ValueError(f"sampler.epoch_batches times training.batch_size must not exceed {MAX_EPOCH_DRAWS:,}")
        return self

    @model_validator(mode="after")
    def _clinics_are_named(self) -> Self:
        data = self.data
        if alike := [name for name in data.clinics if sum(name.lower() == one.lower() for one in data.clinics) > 1]:
            raise ValueError(f"data.train names the clinics {alike[0]!r} and {alike[1]!r}. Spell a clinic one way")
        if data.fold_by == "group":
            return self
        for number, source in enumerate(data.train):
            if not source.clinic and source.use != "train":
                raise ValueError(f"data.fold_by is clinic, but data.train.{number} names no `clinic`. Add it")
        if not data.fold_clinics:
            raise ValueError("data.fold_by is clinic, but every source has `use: train`, so none can be held out")
        for name in data.fold_clinics:
            if all(source.clinic == name or source.use == "validate" for source in data.train):
                raise ValueError(
                    f"data.fold_by is clinic, but without {name!r} nothing is left to train on. "
                    "Add a source from another clinic, or set data.fold_by to group"
                )
        if data.holdout is not None:
            raise ValueError("data.fold_by is clinic, which holds out whole clinics. Remove data.holdout")
        return self
