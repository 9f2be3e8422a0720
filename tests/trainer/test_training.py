import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_dataset, read_csv, same_weights, tiny_config, write_yaml
from safetensors.torch import load_file
from sklearn.metrics import cohen_kappa_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import aptos
from aptos import AptosError, main
from aptos.base.base_trainer import best_epoch
from aptos.base.checked_files import write_checked
from aptos.base.run import Run
from aptos.inference.checkpoints import read_model
from aptos.model.losses import LOSSES
from aptos.model.optimizers import OPTIMIZERS
from aptos.model.schedules import SCHEDULES
from aptos.trainer import job, starting
from aptos.trainer.trainer import Objective, Trainer

SCHEDULE_ARGS = {
    "StepLR": {"step_size": 1},
    "MultiStepLR": {"milestones": [1]},
    "ExponentialLR": {"gamma": 0.5},
    "CosineAnnealingScheduler": {"start_lr": 1e-3, "start_anneal": 1, "n_epochs": 2},
    "WarmupRolloffScheduler": {"start_lr": 1e-4, "peak_lr": 1e-3, "peak_epoch": 1, "final_lr": 0, "final_epoch": 2},
    "CyclicalDecayScheduler": {"offset": 1e-4, "amplitude": 1e-3, "n_periods": 1, "n_epochs": 2, "gamma": 0.9},
}
PARTS = {
    **{name: {"loss": name, "arch.args.head": loss.head} for name, loss in LOSSES.items()},
    **{name: {"optimizer.type": name} for name in OPTIMIZERS},
    **{name: {"lr_scheduler": {"type": name, "args": SCHEDULE_ARGS.get(name)}} for name in SCHEDULES},
    **{name: {"arch.args.pooling": name} for name in ("gem", "max_avg")},
    "peak": {"arch.args.pooling": "peak", "arch.args.stride": 16},
    "bf16": {"training.precision": "bf16"},
    "efficientnet-pytorch": {"arch.type": "efficientnet-b0"},
}


@pytest.fixture
def train(dataset):
    return lambda overrides=(), out="run", **options: aptos.train(tiny_config(dataset, overrides), out, **options)


@pytest.fixture
def inputs(monkeypatch):
    """The (images, targets) of every training step."""
    seen, forward = [], Objective.forward

    def spy(self, images, targets):
        if self.network.training:
            seen.append((images, targets))
        return forward(self, images, targets)

    monkeypatch.setattr(Objective, "forward", spy)
    return seen


def history(run, fold=0):
    return pd.read_csv(run.fold(fold).history)


def test_a_run_folder_follows_the_documented_layout(trained_run, dataset):
    folds, oof, metrics = trained_run.folds, trained_run.oof, trained_run.metrics
    assert list(folds) == ["id_code", "diagnosis", "group", "fold"]
    assert sorted(oof["id_code"]) == sorted(read_csv(dataset / "train.csv")["id_code"])
    assert (
        oof[["id_code", "target", "fold"]].to_numpy().tolist()
        == folds[["id_code", "diagnosis", "fold"]].to_numpy().tolist()
    )
    assert metrics["qwk"] == pytest.approx(
        cohen_kappa_score(oof["target"], oof["diagnosis"], weights="quadratic", labels=range(5))
    )
    assert sum(camera["n"] for camera in metrics["per_camera"].values()) == metrics["n"] == 45
    assert (metrics["folds"], metrics["epoch_chosen_on_held_out"]) == ([0, 1, 2], False)
    assert "train.csv" in metrics["data"]
    assert main.load_config(trained_run.config_file).optimizer.args["weight_decay"] == 0.01
    assert torch.load(trained_run.fold(2).last, weights_only=True)["format_version"] == 3
    assert trained_run.fold(2).best.is_file()


def test_held_out_scores_are_what_predict_gives(trained_run, dataset):
    """D3."""
    held_out = trained_run.oof.query("fold == 1")
    predicted = aptos.load(trained_run.fold(1).model).predict(
        dataset / "train_images", ids=held_out["id_code"].tolist()
    )
    assert predicted["score"].to_numpy() == pytest.approx(held_out["score"].to_numpy(), abs=1e-5)


def test_a_network_learns_the_lesions(tmp_path):
    data = make_dataset(tmp_path / "data", 240)
    run = aptos.train(tiny_config(data, {"training.epochs": 10, "training.batch_size": 16, "data.img_size": 64}), "run")
    assert run.metrics["qwk"] > 0.75


def test_the_seed_decides_the_weights(train, trained_run):
    assert same_weights(train(fold=1).fold(1).model, trained_run.fold(1).model)
    assert not same_weights(train({"seed": 2}, "other", fold=1).fold(1).model, trained_run.fold(1).model)


@pytest.mark.parametrize("part", PARTS)
def test_every_part_takes_training_steps(train, part):
    """D12."""
    run = train({**PARTS[part], "sampler.epoch_batches": 2, "training.save_period": 1, "training.tta": "none"})
    first, second = (load_file(run.fold(0).epoch(number)) for number in (1, 2))
    assert np.isfinite(run.oof["score"]).all()
    assert not torch.equal(first["fc.weight"], second["fc.weight"])


def test_the_adaptive_loss_has_its_own_optimiser(train):
    def learned(out, lr):
        run = train({"loss": "robust_adaptive", "loss_optimizer": {"type": "sgd", "args": {"lr": lr}}}, out)
        return [value.item() for value in torch.load(run.fold(0).last)["loss"].values()]

    assert learned("still", 0) == [0, 0]
    assert 0 not in learned("moving", 0.1)


def test_held_out_photographs_are_never_trained_on(train):
    """D9, D11."""
    run = train({"sampler.alpha": None})
    assert history(run)["val_n"].tolist() == [15, 15]
    assert "on 30 photographs" in (run.path / "train.log").read_text()


def test_mixup_works_without_validation(train, inputs):
    """D10."""
    run = train({"training.mixup": 1, "data.holdout": 0})
    targets = torch.cat([targets for _, targets in inputs])
    assert (targets != targets.round()).float().mean() > 0.3
    assert run.fold(0).model.is_file()
    with pytest.raises(AptosError, match="held nothing out"):
        _ = run.metrics


def test_label_noise_reaches_the_loss_and_not_the_metrics(train, inputs):
    run = train({"training.label_noise": 0.1, "optimizer.args.lr": 0, "sampler.epoch_batches": 20})
    targets = torch.cat([targets for _, targets in inputs])
    assert (targets - targets.round()).std() == pytest.approx(0.1, abs=0.015)
    assert targets.min() < 0
    clean = train({"optimizer.args.lr": 0, "sampler.epoch_batches": 20}, "clean")
    assert history(run)["mse"].tolist() == history(clean)["mse"].tolist()


def test_the_image_size_grows(train, inputs):
    train({"training.start_size": 32, "data.img_size": 64, "training.epochs": 3, "sampler.epoch_batches": 1})
    assert [images.shape[-1] for images, _ in inputs] == [32, 48, 64]


def test_a_frozen_backbone_keeps_weights_and_statistics(train):
    run = train({"training.freeze_epochs": 2, "training.epochs": 3, "training.save_period": 1})
    first, second, third = (load_file(run.fold(0).epoch(number)) for number in (1, 2, 3))
    assert {key for key in first if not torch.equal(first[key], second[key])} == {"fc.weight", "fc.bias"}
    assert not torch.equal(second["backbone.net.conv_stem.weight"], third["backbone.net.conv_stem.weight"])


def one_sgd_step(train, out, **settings):
    """What a single step at rate 1 would do to the head's weights, which start at zero."""
    overrides = {
        "arch.type": "test_convnext",  # without batch norm, which would tell a batch from its halves
        "augmentation": {"flip": False, "rotation": 0, "zoom": [1, 1], "brightness": 0, "contrast": 0, "saturation": 0},
        "optimizer": {"type": "sgd", "args": {"lr": 0.01}},  # at 1 the scores would be off the scale
        "lr_scheduler": "constant",
        "sampler.epoch_batches": settings.get("accumulate", 1),
        **{f"training.{key}": value for key, value in {"epochs": 1, **settings}.items()},
    }
    return 100 * load_file(train(overrides, out).fold(0).model)["fc.weight"]


def test_accumulating_two_halves_equals_one_batch(train):
    whole = one_sgd_step(train, "whole", batch_size=16)
    assert torch.allclose(one_sgd_step(train, "halves", batch_size=8, accumulate=2), whole, atol=1e-5)
    assert not torch.allclose(one_sgd_step(train, "half", batch_size=8), whole, atol=1e-3)


def test_clipping_limits_the_step(train):
    assert 0.005 < one_sgd_step(train, "clipped", clip_norm=0.01).norm() <= 0.01001 < one_sgd_step(train, "free").norm()


def test_the_saved_model_is_the_moving_average(train):
    settings = {"sampler.epoch_batches": 1, "training.epochs": 8, "training.save_period": 1, "lr_scheduler": "constant"}
    plain, averaged = train(settings, "plain"), train({**settings, "training.ema": 0.3})
    before, now, average = (
        load_file(run.fold(0).epoch(n))["fc.weight"] for run, n in ((averaged, 7), (plain, 8), (averaged, 8))
    )
    assert torch.allclose(average, 0.3 * before + 0.7 * now, atol=1e-7)
    assert same_weights(averaged.fold(0).model, averaged.fold(0).epoch(8))


def test_only_a_strict_improvement_is_a_new_best():
    assert best_epoch([{"val_qwk": value} for value in (np.nan, 0.5, 0.5, 0.4)], "val_qwk") == 2
    assert best_epoch([{"loss": value} for value in (3, 1, 2)], "loss") == 2


def test_early_stopping_keeps_the_best_and_says_that_it_flatters(train, monkeypatch):
    """D13."""
    end_epoch, values = Trainer.end_epoch, iter([0.1, 0.6, 0.5, 0.6, 0.9])
    monkeypatch.setattr(Trainer, "end_epoch", lambda self: end_epoch(self) | {"val_qwk": next(values)})
    run = train({"training.epochs": 9, "training.early_stop": 1, "training.save_period": 5})
    assert [read_model(path)[0].epoch for path in (run.fold(0).model, run.fold(0).best, run.fold(0).last)] == [2, 2, 4]
    assert run.metrics["epoch_chosen_on_held_out"]
    assert any("epoch was chosen" in note for note in run.metrics["notes"])


def test_fitted_cut_points_reach_the_model_files(tmp_path, monkeypatch):
    data = make_dataset(tmp_path / "data", 120)
    finish = job.finish_run

    def with_compressed_scores(run, config, rows):
        for fold, part in rows.groupby("fold"):
            write_checked(run.fold(fold).scores, part[["id_code"]].assign(score=1 + part["diagnosis"] / 2, seen=False))
        finish(run, config, rows)

    monkeypatch.setattr(job, "finish_run", with_compressed_scores)
    run = aptos.train(tiny_config(data, {"training.epochs": 1}), "run", fold="all")
    cuts = run.metrics["cut_points"]
    assert (cuts["used"], run.metrics["qwk"]) == ("fitted", 1)
    assert list(aptos.load(run).cut_points) == list(aptos.load(run.fold(1).model).cut_points) == cuts["values"]


def test_tensorboard_has_the_curves(train):
    run = train({"training.tensorboard": True})
    events = EventAccumulator(str(run.fold(0).path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("valid/loss")] == pytest.approx(history(run)["val_loss"].tolist())
    assert events.Tags()["images"] == ["train/input"]


def test_a_finished_run_is_never_overwritten_unasked(cli, own_dataset):
    command = ("train", "-c", write_yaml(tiny_config(own_dataset)), "-o", "run")
    cli(*command)
    before = Run("run").fold(0).model.read_bytes()
    assert "--overwrite" in cli(*command, status=1).stderr
    cli(*command, "--overwrite", "--set", "arch.args.pretrained=absent.pth", status=1)
    assert Run("run").fold(0).model.read_bytes() == before
    cli(*command, "--overwrite", "--fold", "1")
    assert Run("run").finished_folds == json.loads(Path("run/metrics.json").read_text())["folds"] == [1]
    assert "is not a run" in cli(*command[:-1], own_dataset, "--overwrite", status=1).stderr
    assert "0 to 2" in cli(*command[:-1], "new", "--fold", "3", status=1).stderr


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(train, monkeypatch):
    forward, calls = Objective.forward, []

    def poisoned(self, images, targets):
        calls.extend([1] * self.network.training)
        return forward(self, images * (np.nan if len(calls) == 6 else 1), targets)

    monkeypatch.setattr(Objective, "forward", poisoned)
    with pytest.raises(AptosError, match=r"not finite.*last\.pt"):
        train({"training.save_minutes": 0})
    state = torch.load(Run("run").fold(0).last)
    assert state["step"] == 5
    assert all(tensor.isfinite().all() for tensor in state["network"].values())


def test_running_out_of_memory_says_what_to_lower(train, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Objective, "forward", full)
    with pytest.raises(AptosError, match=r"training\.batch_size.*data\.img_size"):
        train()


def test_overwriting_never_deletes_what_aptos_did_not_write(train):
    train()
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(AptosError, match=r"notes\.txt"):
        train(overwrite=True)
    with pytest.raises(AptosError, match="working folder"):
        train(out=".")
    assert Run("run").finished_folds == [0]


def test_a_run_that_appears_while_the_data_is_prepared_is_kept(train, trained_run, monkeypatch):
    prepare_rows = starting.prepare_rows
    monkeypatch.setattr(
        starting, "prepare_rows", lambda data: shutil.copytree(trained_run, "run") and prepare_rows(data)
    )
    with pytest.raises(AptosError, match="another process"):
        train()
    assert Run("run").finished_folds == [0, 1, 2]


def test_missing_weights_are_found_before_the_cache_is_filled(own_dataset):
    with pytest.raises(AptosError, match=r"absent\.pth"):
        aptos.train(tiny_config(own_dataset, {"arch.args.pretrained": "absent.pth"}))
    assert not (own_dataset / "cache").exists()


def test_the_logged_loss_is_per_photograph_whatever_the_reduction(train):
    logged = history(train({"loss": {"type": "mse", "args": {"reduction": "sum"}}}))
    assert logged["val_loss"].tolist() == pytest.approx(logged["val_mse"].tolist())
