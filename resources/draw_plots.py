"""Draw the docs' plots with the package's own code: python resources/draw_plots.py"""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aptos.base.grades import RETINOPATHY_NAMES
from aptos.base.preprocessing import CropSpec
from aptos.data_loader.sampler import class_counts
from aptos.images.crops import CROPS, crop_photograph
from aptos.images.photographs import Photograph
from aptos.images.synthetic import generate_photographs
from aptos.model.schedules import SCHEDULES, Position
from aptos.reporting.contact_sheet import contact_sheet, save_figure

EPOCHS, EPOCH_STEPS, LR = 20, 60, 1e-3
PANELS = {
    "Stepped every batch": {"flat_cosine": {}, "slow_start": {}, "cyclical_decay": {}},
    "The 2019 tables": {
        "CosineAnnealingScheduler": {"start_lr": LR, "start_anneal": 4, "n_epochs": EPOCHS},
        "WarmupRolloffScheduler": {
            "start_lr": 1e-4,
            "peak_lr": LR,
            "peak_epoch": 3,
            "final_lr": 1e-5,
            "final_epoch": EPOCHS,
        },
        "CyclicalDecayScheduler": {"offset": 1e-4, "amplitude": LR, "n_periods": 2, "n_epochs": EPOCHS, "gamma": 0.9},
    },
    "As torch's": {
        "StepLR": {"step_size": 5, "gamma": 0.5},
        "MultiStepLR": {"milestones": [12, 17]},
        "ExponentialLR": {"gamma": 0.85},
    },
}
GRADE_TOTALS = {"APTOS 2019": [1805, 370, 999, 193, 295], "The 2015 set": [65335, 6200, 13149, 2086, 1914]}
BATCH_SIZE = 40


def schedules() -> Figure:
    figure, steps = Figure(figsize=(11, 3.8), layout="constrained"), np.arange(EPOCHS * EPOCH_STEPS)
    for axis, (title, curves) in zip(figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True):
        for name, args in curves.items():
            rates = [SCHEDULES[name](**args).rate(LR, Position(step, EPOCH_STEPS, EPOCHS)) for step in steps]
            axis.plot(steps / EPOCH_STEPS, rates, label=name)
        axis.set(title=title, xlabel="epoch", ylim=(0, 1.4 * LR), xticks=range(0, EPOCHS + 1, 5))
        axis.legend(frameon=False, fontsize=9)
    figure.axes[0].set_ylabel("learning rate")
    return figure


def sampler() -> Figure:
    figure, alphas = Figure(figsize=(11, 3.4), layout="constrained"), np.linspace(0, 1, 11)
    for axis, (title, totals) in zip(figure.subplots(1, 2, sharey=True), GRADE_TOTALS.items(), strict=True):
        counts = np.array([class_counts(totals, alpha, BATCH_SIZE) for alpha in alphas])
        for grade, name in enumerate(RETINOPATHY_NAMES):
            bars = axis.bar(alphas, counts[:, grade], 0.085, counts[:, :grade].sum(axis=1), label=f"{grade} {name}")
            axis.bar_label(bars, label_type="center", color="white", fontsize=8)
        axis.set(title=title, xlabel="sampler.alpha")
    figure.axes[0].set_ylabel(f"photographs in a batch of {BATCH_SIZE}")
    figure.axes[1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    return figure


def crops() -> Figure:
    with tempfile.TemporaryDirectory() as folder:
        table = generate_photographs(Path(folder), 5, seed=3, height=600)
        photograph = Photograph(Path(folder, f"{table['id_code'][3]}.png"))
    images = [crop_photograph(photograph, CropSpec(crop=name)) for name in CROPS]
    return contact_sheet({"": images}, list(CROPS))


if __name__ == "__main__":
    for draw in (schedules, sampler, crops):
        save_figure(draw(), Path(__file__).with_name(f"{draw.__name__}.png"), dpi=90)
