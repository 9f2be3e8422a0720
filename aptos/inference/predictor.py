"""`load`, and the model that it returns, which takes photographs to grades. This module does not import torch."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from aptos.base.adaptation import AdaptationLike, Online, read_adaptation
from aptos.base.preprocessing import CropName
from aptos.base.registry import look_up
from aptos.images.crops import CROPS
from aptos.images.in_memory import Pictures, as_folder
from aptos.inference.both_eyes import fellow_weight, with_fellow_eye
from aptos.inference.exported.member import OnnxMember
from aptos.inference.exported.traced import traced
from aptos.inference.loading import LoadOptions, open_at_sizes
from aptos.inference.quality_model import quality_check
from aptos.inference.referral import referral_table, threshold_for, with_seen
from aptos.inference.score_table import score_table
from aptos.inference.scorer import OnBatch, Scorer
from aptos.inference.stream import CropStream, Images, PhotographStream
from aptos.inference.views import view_count
from aptos.labels.label_files import read_id_rows
from aptos.labels.patients import identify
from aptos.model.onnx_file import require_onnx
from aptos.utils.errors import AptosError, bullets, pluralize, suggest
from aptos.utils.files import PathLike

if TYPE_CHECKING:
    from aptos.inference.cpu_scoring import CpuScoring

logger = logging.getLogger(__name__)

RUNTIMES = ("auto", "torch", "onnx")


def _check_options(ids: Sequence[str] | None, on_error: str, batch_size: int | None) -> None:
    if on_error not in ("fail", "fallback"):
        raise AptosError(f"on_error cannot be {on_error!r}. Choose from: fail, fallback.")
    if batch_size is not None and batch_size < 1:
        raise AptosError(f"batch_size must be at least 1, got {batch_size}.")
    if ids is not None:
        if isinstance(ids, str) or not all(isinstance(name, str) for name in ids):
            raise AptosError("ids must be a list of strings. With pandas, read them with dtype=str.")
        if repeated := [name for name, number in Counter(ids).items() if number > 1]:
            raise AptosError(f"ids repeats {pluralize(len(repeated), 'id')} (first: {repeated[0]!r}). Give each once.")


class Predictor(Scorer):
    """A model that grades photographs. `aptos.load` returns one."""

    calibration_report: dict[str, Any] | None = None  # what `calibrate` measured, on the model that it returns
    cpu: "CpuScoring | None" = None  # for torch networks on a CPU, the quickest way to score a job

    def scores(
        self, stream: CropStream, views: int, batch_size: int | None = None, on_batch: OnBatch = ()
    ) -> np.ndarray:
        score = self.cpu.scores if self.cpu else super().scores
        return score(stream, views, batch_size, on_batch)

    def predict(
        self,
        images: Images | Pictures,
        *,
        ids: Sequence[str] | None = None,
        tta: str | int | None = None,
        adapt: AdaptationLike = None,
        come: bool = False,
        on_error: Literal["fail", "fallback"] = "fail",
        fallback_grade: int = 0,
        batch_size: int | None = None,
        cropped: bool | None = None,
        per: str | None = None,
        patients: pd.DataFrame | PathLike | None = None,
        fellow_eye: bool = False,
        probabilities: bool = False,
        quality_model: "Predictor | PathLike | None" = None,
        poor_grade: int | None = None,
    ) -> pd.DataFrame:
        """Grade a folder of photographs, one photograph, or a list of them.

        They may also be PIL images or (H, W, 3) uint8 RGB arrays: one, a list, or a mapping from their ids. Those in a
        list keep their order, and are named by `ids`, or else numbered from 0.

        Returns `id_code`, `score`, `diagnosis` and `status`: one row per id, in the order of `ids`, else sorted.
        A model with a referral threshold adds `decision`. If it was fitted on some of these, `seen` marks them.
        A photograph that cannot be read is an error. With `on_error="fallback"` it gets `fallback_grade` instead, and
        its status says why. One that is too poor to judge, or shows no retina, is graded and marked in its status.
        `cropped` says whether the files already hold the model's crop. `tta` is `rot90` and `per` is `photograph`,
        unless the model was calibrated with others.

        `adapt` names a method of test-time adaptation, or is a mapping such as `{"method": "memo", "lr": 0.001}`.
        Each member adapts by itself, on a copy. What that did is logged, and is in the result's `attrs["adaptation"]`.

        With `per="eye"` or `"patient"`, a row is an eye or a patient. They are told by the table `patients` (`id_code`,
        `patient` and `eye`), by DICOM tags, or by the files' names. `fellow_eye` mixes each eye's score with the
        other's. `probabilities` adds `p0`, `p1`, ... and `p_referable`. A `quality_model` has two grades, and marks the
        photographs that get its `poor_grade`.
        """
        _check_options(ids, on_error, batch_size)
        self.check_grade(fallback_grade, "The fallback grade")
        if isinstance(patients, str | os.PathLike):
            patients = read_id_rows(patients)
        if patients is not None and "id_code" not in patients:
            raise AptosError("The table `patients` needs the columns id_code and patient, and may have eye.")
        if probabilities and self.calibration is None:
            raise AptosError(
                f"{self.members[0].origin} has no probabilities, because it was imported, held no photographs out, or "
                "is from an earlier release. Fit them with `aptos calibrate MODEL IMAGES LABELS -o DIR`, and use DIR."
            )
        if fellow_eye:
            fellow_weight(self)
        own = self.calibration
        per, views = per or (own.per if own else "photograph"), view_count(tta or (own and own.views) or "rot90")
        adaptation = read_adaptation(adapt, come)
        if isinstance(adaptation, Online) and batch_size:
            adaptation = read_adaptation({**dict(adaptation), "batch_size": batch_size})
        if isinstance(quality_model, str | os.PathLike):
            quality_model = load(quality_model)
        quality = quality_check(quality_model, poor_grade)
        crop_specs = self.crop_specs + (quality.model.crop_specs if quality else [])
        stream = PhotographStream(
            as_folder(images, ids), ids, crop_specs, cropped, strict=on_error == "fail", accepted=self.accepted_flags
        )
        if fellow_eye:
            identify(stream.ids, "eye", table=patients, folder=stream.folder)  # refused now, and not after the work
        units = identify(stream.ids, per, table=patients, folder=stream.folder) if per != "photograph" else None
        threshold = threshold_for(self, per, views, adaptation, asked=probabilities)

        if ids is not None and (unlisted := stream.folder.unlisted(ids)):
            number = pluralize(len(unlisted), "photograph")
            logger.warning(f"Warning: the ids leave {number} without a row:\n{bullets(unlisted, 5)}")
        on_batch = [partial(quality.flag, views=views)] if quality else []
        if adaptation is None:
            scores, summary = self.scores(stream, views, batch_size, on_batch), None
        else:
            from aptos.inference.adaptation.member import adapted_scores

            scores, summary = adapted_scores(self, adaptation, stream, views, batch_size, on_batch)
        result = score_table(stream, scores, self.cut_points, fallback_grade)
        if fellow_eye:
            result = with_fellow_eye(result, self, stream.folder, patients)
        result = referral_table(result, units, per, self, threshold, probabilities)
        result = with_seen(result, units, stream, self)
        if summary:
            result.attrs["adaptation"] = summary
        return result

    def calibrate(self, images: Images, labels: PathLike, out: PathLike | None = None, **options: Any) -> "Predictor":
        """A model with the same weights, and cut points, probabilities and a referral threshold for one clinic.

        `labels` is a table of true grades for some of the `images`. The threshold aims at a `sensitivity` of 0.9, or
        promises the one that is given. `per` says whether photographs, eyes or patients count, and `columns` describes
        an unusual table. Other options go to `predict`, and the threshold then holds for those alone. With `out`, the
        model is also written to that folder, which `overwrite=True` may replace.
        The new model's `calibration_report` holds the figures before and after, cross-validated by patient.
        """
        from aptos.inference.calibrating import calibrate_model

        undecided = copy.copy(self)  # only its scores are wanted, which may be of another kind than its threshold's
        undecided.calibration = self.calibration and self.calibration.model_copy(update={"referral_threshold": None})
        fitted, report = calibrate_model(self, undecided.predict, images, labels, out, **options)
        calibrated = copy.copy(self)
        calibrated.cut_points, calibrated.calibration = fitted.cut_points, fitted.calibration
        calibrated.calibration_report = report
        return calibrated


def _check_cut_points(cut_points: Sequence[float]) -> None:
    if not (np.isfinite(cut_points).all() and (np.diff(cut_points) > 0).all()):
        given = ",".join(map(str, cut_points))
        raise AptosError(f"--cut-points must be rising numbers, such as 0.5,1.5,2.5,3.5, but are {given}.")


def _with_cut_points(model: Scorer, cut_points: Sequence[float], where: object) -> Scorer:
    if len(cut_points) != model.scale.top:
        raise AptosError(
            f"{where} has {model.scale.size} grades, so --cut-points needs {model.scale.top}, not {len(cut_points)}."
        )
    return model.with_cut_points(list(map(float, cut_points)))


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    crop: CropName | None = None,
    img_size: int | Sequence[int] | None = None,
    cut_points: Sequence[float] | None = None,
    runtime: str = "auto",
) -> Predictor:
    """Open a model for prediction. It needs no config, and no network unless it is `hf-hub:OWNER/NAME`.

    A run folder averages its folds. `crop` says what a 2019 checkpoint was trained on, which such a file does not
    record. `img_size` and `cut_points` replace the model's own, and the scores of several sizes are averaged.
    `precision` is that of grading without adaptation. `runtime` is `torch` or `onnx`. With `auto`, a large job on a
    CPU goes to ONNX Runtime, if that is installed, and so does every later job of the same network.
    """
    path, options = Path(model), LoadOptions(device, precision, crop, None, runtime)
    if runtime not in RUNTIMES:
        raise AptosError(f"runtime cannot be {runtime!r}. {suggest(runtime, RUNTIMES)}")
    if crop:
        look_up(CROPS, crop, "--crop")
    if cut_points is not None:
        _check_cut_points(cut_points)
    if runtime == "onnx":
        if not options.suit_onnx:
            raise AptosError("--runtime onnx runs on the CPU in fp32. Leave out --device and --precision.")
        require_onnx("--runtime onnx")
    stored = open_at_sizes(path, options, [] if img_size is None else np.unique(img_size).tolist())
    if crop and (own := {crop_spec.crop for crop_spec in stored.crop_specs} - {crop}):
        logger.warning(f"{path} records its own crop ({', '.join(sorted(own))}), which is used instead of {crop}.")
    if cut_points is not None:
        stored = _with_cut_points(stored, cut_points, path)
    members = traced(stored.members, quick=False) if runtime == "onnx" else stored.members
    predictor = Predictor(members, stored.cut_points, stored.calibration)
    if any(not isinstance(member, OnnxMember) and member.device_config.is_cpu for member in members):
        from aptos.inference.cpu_scoring import CpuScoring

        predictor.cpu = CpuScoring(stored, may_trace=runtime == "auto" and precision in ("auto", "fp32"))
    return predictor
