import pytest
import torch
from helpers import make_dataset, read_csv, tiny_config, tiny_model_file
from safetensors.torch import load_file

import aptos
from aptos import AptosError, main
from aptos.base.run import Run

STILL = {"optimizer.args.lr": 0, "training.epochs": 1}
STEM = "backbone.net.conv_stem.weight"


def weights(run, fold=0):
    return load_file(run.fold(fold).model)


def test_fold_k_starts_from_fold_k_with_a_fresh_optimiser(trained_run, dataset, caplog):
    """D5."""
    run = aptos.train(
        tiny_config(dataset, STILL | {"arch.args.pretrained": True}), "run", fold="all", start=trained_run
    )
    for fold in range(3):
        for key in (STEM, "fc.weight"):
            assert torch.equal(weights(run, fold)[key], weights(trained_run, fold)[key])
    assert torch.load(run.fold(0).last)["step"] == 4
    assert "flatter" not in caplog.text


def test_a_model_on_the_hub_is_fine_tuned(trained_run, dataset, monkeypatch):
    monkeypatch.setattr("aptos.inference.loading.hub_folder", lambda *_: trained_run.path)
    run = aptos.train(tiny_config(dataset, STILL), "run", fold=1, start="hf-hub:them/grader")
    assert torch.equal(weights(run, 1)[STEM], weights(trained_run, 1)[STEM])


def test_another_size_head_and_pooling_keep_the_backbone(trained_run, dataset):
    changes = {"data.img_size": 64, "arch.args.head": "ordinal", "arch.args.pooling": "gem"}
    run = aptos.train(tiny_config(dataset, STILL | changes), "run", start=trained_run.fold(0).model)
    assert torch.equal(weights(run)[STEM], weights(trained_run)[STEM])
    assert len(weights(run)["fc.weight"]) == 4


def test_a_transformer_can_change_its_size(dataset):
    start = tiny_model_file(backbone="test_vit", img_size=32)
    run = aptos.train(tiny_config(dataset, STILL | {"arch.type": "test_vit", "data.img_size": 64}), "run", start=start)
    key = "backbone.net.blocks.0.attn.qkv.weight"
    assert torch.equal(weights(run)[key], load_file(start)[key])


def test_weights_that_saw_the_held_out_photographs_are_warned_of(trained_run, dataset, caplog):
    run = aptos.train(tiny_config(dataset, STILL), "run", fold=1, start=trained_run.fold(0).model)
    assert "trained on 15 of the 15 photographs" in caplog.text
    assert any("starting weights" in note for note in run.metrics["notes"])


def test_the_warning_survives_a_run_in_between_and_new_names(trained_run, dataset, tmp_path, caplog):
    between = aptos.train(
        tiny_config(make_dataset(tmp_path / "other", 15, seed=3), STILL), "between", start=trained_run
    )
    assert "flatter" not in caplog.text
    aptos.train(tiny_config(dataset, STILL | {"data.train.0.prefix": "new-"}), "run", fold=1, start=between)
    assert "trained on 15 of the 15 photographs" in caplog.text


def test_r_alone_uses_the_runs_config(cli, trained_run, dataset):
    cli("train", "-r", trained_run.fold(0).model, "-o", "run", "--set", "training.epochs=1")
    assert Run("run").folds.equals(trained_run.folds)
    assert len(read_csv(Run("run").fold(0).history)) == 1
    assert "Name one with -c" in cli("train", "-r", tiny_model_file(), status=1).stderr


def test_a_start_that_cannot_work_is_refused(trained_run, dataset):
    with pytest.raises(AptosError, match=r"arch\.type is test_resnet"):
        aptos.train(tiny_config(dataset, {"arch.type": "test_resnet"}), "run", start=trained_run)
    with pytest.raises(AptosError, match="no finished fold 3"):
        aptos.train(tiny_config(dataset, {"data.folds": 5}), "run", fold="all", start=trained_run)
    with pytest.raises(AptosError, match="starts from"):
        aptos.train(tiny_config(dataset), trained_run, start=trained_run, overwrite=True)


def test_without_a_config_the_defaults_follow_the_keys_that_are_changed(trained_run):
    changes = {"optimizer.type": "sgd", "training.early_stop": 0, "arch.args.head": "ordinal"}
    config = main.load_config(main.train(out="tuned", start=trained_run, overrides=changes).config_file)
    assert (config.training.keep, config.loss.type) == ("best", "ordinal")
    assert (config.optimizer.args["lr"], config.optimizer.args["momentum"]) == (0.003, 0.9)


def test_a_backbone_that_never_trains_is_pointed_out(dataset, caplog):
    main.train(tiny_config(dataset, {"training.freeze_epochs": 1, "training.epochs": 1}), "run")
    assert "only the head is trained" in caplog.text
