"""Run folders that are damaged, mixed up, moved, diverged or replaced."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import make_dataset, tiny_config, write_yaml

import aptos
from aptos import AptosError, main
from aptos.base.run import Run
from aptos.trainer import job
from aptos.trainer.trainer import Trainer

QUICK = {"training.epochs": 1, "training.tta": "none", "sampler.epoch_batches": 2}


@pytest.fixture
def copy(trained_run):
    return Run(shutil.copytree(trained_run, "copy"))


@pytest.fixture(scope="module")
def other_seed(dataset, tmp_path_factory):
    """Fold 1 of a run that differs from `trained_run` in nothing that a model's description holds."""
    return aptos.train(tiny_config(dataset, {"seed": 2}), tmp_path_factory.mktemp("other") / "run", fold=1)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def lines(number):
    return lambda data: b"".join(data.splitlines(keepends=True)[:number])


DAMAGE = {
    "cut in a row": lambda data: data[: len(data) // 2].rstrip(),
    "only a header": lines(1),
    "cut between rows": lines(4),
    "empty": lambda data: b"",
    "semicolons": lambda data: data.replace(b",", b";"),
    "ends in zeros": lambda data: data[:-40] + bytes(40),
    "a row twice": lambda data: data + data.splitlines(keepends=True)[1],
}
READERS = {
    "oof.csv": lambda run, good: main.ensemble_from_runs([run, good], "out"),
    "folds.csv": lambda run, good: main.continue_run(run),
    "photographs.csv": lambda run, good: main.report(run),
    "fold-1/scores.csv": lambda run, good: main.continue_run(run),
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_table_is_named(copy, trained_run, name):
    sound = (copy.path / name).read_bytes()
    for damage in DAMAGE.values():
        (copy.path / name).write_bytes(damage(sound))
        with pytest.raises(AptosError, match=rf"copy/{name}: missing, damaged or edited. Restore it"):
            READERS[name](copy, trained_run)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("oof.csv", DAMAGE["cut in a row"]),
        ("fold-0/history.csv", lambda data: data[:20]),
        ("metrics.json", lambda data: b'{"format_version": 1}'),
        ("metrics.json", lambda data: data.replace(b'"accuracy": ', b'"accuracy": "high", "was": ')),
        ("run.json", lambda data: b"[" * 100_000),
        ("run.json", lambda data: data.replace(b'"arch"', b'"arc"')),
    ],
)
def test_a_damaged_run_is_not_reported_and_does_not_hide_the_others(cli, copy, trained_run, name, damage):
    shutil.copytree(trained_run, "sound")
    (copy.path / name).write_bytes(damage((copy.path / name).read_bytes()))
    with pytest.raises(AptosError, match=rf"{name}.*damaged"):
        main.report(copy)
    listed = cli("runs", ".", "--against", "sound")
    assert "sound" in listed.stdout and "copy" not in listed.stdout and name in listed.stderr


def test_continuing_writes_damaged_results_again(copy, trained_run):
    (copy.path / "oof.csv").write_text("id_code\n")
    copy.fold(1).scores.write_text("id_code\n")
    copy.fold(1).model.unlink()
    assert main.continue_run(copy).oof.equals(trained_run.oof)


@pytest.mark.parametrize("stranger", ["another fold", "a fold too many", "another run", "its model", "its checkpoint"])
def test_a_fold_from_elsewhere_is_named(copy, other_seed, stranger):
    place = copy.fold(7 if stranger == "a fold too many" else 1)
    if stranger == "its model":
        shutil.copy(other_seed.fold(1).model, place.model)
    elif stranger == "its checkpoint":
        place.model.unlink()
        shutil.copy(other_seed.fold(1).last, place.last)
    else:
        shutil.rmtree(place.path, ignore_errors=True)
        shutil.copytree((other_seed.fold(1) if stranger == "another run" else copy.fold(0)).path, place.path)
    for command in (
        [main.continue_run] if stranger == "its checkpoint" else [main.continue_run, main.report, aptos.load]
    ):
        with pytest.raises(AptosError, match=rf"copy/{place.path.name}.*does not belong"):
            command(copy)


def test_folds_of_one_config_can_be_gathered_from_several_machines(copy, dataset, trained_run):
    elsewhere = Path(shutil.copytree(dataset, "elsewhere"))
    part = aptos.train(tiny_config(elsewhere, {"name": "part"}), "part", fold=1)
    shutil.rmtree(copy.fold(1).path)
    shutil.copytree(part.fold(1).path, copy.fold(1).path)
    assert main.continue_run(copy).oof.equals(trained_run.oof)


@pytest.mark.parametrize(("rate", "holdout"), [(1e30, None), (0.5, None), (0.5, 0)])
def test_a_diverged_run_says_so_from_then_on(dataset, rate, holdout):
    """With the lower rate the weights explode, and stay finite."""
    settings = {
        "optimizer": {"type": "sgd", "args": {"lr": rate}},
        "arch.type": "test_convnext",
        "data.holdout": holdout,
    }
    with pytest.raises(AptosError, match="diverged") as first:
        aptos.train(tiny_config(dataset, QUICK | settings | {"lr_scheduler": "constant"}), "run")
    assert ("are finite" in str(first.value)) == (rate < 1)
    for command in (aptos.load, main.continue_run, main.report):
        with pytest.raises(AptosError, match=r"fold 0 .* diverged.*lower learning rate") as error:
            command("run")
        assert "--continue" not in str(error.value)


@pytest.mark.parametrize("mine", ["fold-0/notes.txt", "fold-0/img/a.png", "fold-0-backup/model.safetensors"])
def test_overwriting_keeps_the_users_files_at_any_depth(copy, dataset, mine):
    (copy.path / mine).parent.mkdir(exist_ok=True)
    (copy.path / mine).write_text("mine")
    with pytest.raises(AptosError, match=rf"also holds {mine[:10]}"):
        aptos.train(tiny_config(dataset), copy, overwrite=True)


def test_the_cache_and_the_data_cannot_lie_in_the_run_folder(copy, dataset):
    for out, key in (("new", "data.cache_dir"), ("copy", "data.train.0.images"), ("copy", "data.train.0.labels")):
        with pytest.raises(AptosError, match=rf"holds {key}"):
            aptos.train(tiny_config(dataset, {key: f"{out}/fold-0/mine"}), out, overwrite=True)
    with pytest.raises(AptosError, match="belongs to a run"):
        aptos.train(tiny_config(dataset), "copy/fold-5")


def test_an_earlier_run_is_replaced_only_by_one_that_has_finished(copy, dataset, monkeypatch):
    before = contents(copy.path)
    with pytest.raises(AptosError, match="diverged"):
        aptos.train(tiny_config(dataset, QUICK | {"optimizer.args.lr": 1e30}), copy, overwrite=True)
    assert contents(copy.path) == before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=r"--continue copy\.new"):
        step = Trainer.train_step
        patch.setattr(Trainer, "train_step", lambda self: (step(self), signal.raise_signal(signal.SIGINT)))
        aptos.train(tiny_config(dataset, QUICK), copy, overwrite=True)
    assert contents(copy.path) == before
    assert main.continue_run("copy.new").path == copy.path
    assert copy.finished_folds == [0] and [path.name for path in Path().iterdir()] == ["copy"]


def test_a_moved_project_is_told_what_to_set_and_stays_mended(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(make_dataset(tmp_path / "old", 24, seed=5))
    aptos.train(write_yaml(tiny_config(Path(), QUICK)), "run")
    monkeypatch.chdir(tmp_path)
    Path("old").rename("new")
    advice = cli("train", "--continue", "new/run", "--fold", "1", status=1).stderr.splitlines()[-1]
    assert "--set data.train.0.images=" in advice
    cli(*shlex.split(advice)[1:])
    assert main.continue_run("new/run").finished_folds == [0, 1] and not Path("old").exists()
    assert "cannot be shown" not in main.report("new/run", mistakes=1).read_text()


def test_a_fold_that_is_too_large_for_the_card_is_not_just_told_to_run_alone(copy, monkeypatch):
    def full(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "fit", full)
    monkeypatch.setattr(job, "run_in_processes", lambda calls, *_, **__: [call("cpu") for call in calls.values()])
    for fold in (2, 1):
        copy.fold(fold).model.unlink()
        with pytest.raises(AptosError, match=r"training\.batch_size") as error:
            main.continue_run(copy, jobs=2)
        assert ("fewer --jobs" in str(error.value)) == (fold == 1)


def test_doubtful_settings_are_pointed_out_and_identical_files_are_not_blamed_on_starting_weights(own_dataset, caplog):
    first, *others = sorted((own_dataset / "train_images").iterdir())
    for path in others[:8]:
        shutil.copy(first, path)
    settings = {"data.group_duplicates": False, "training.batch_size": 20, "training.freeze_epochs": 99}
    run = aptos.train(tiny_config(own_dataset, QUICK | settings), "run")
    assert "batch_size is 20" in caplog.text and "freeze_epochs is 99" in caplog.text
    assert "starting weights" not in caplog.text + str(run.metrics["notes"])


@pytest.mark.parametrize(
    "setting",
    [
        "training.batch_size=1000000000",
        "training.accumulate=100000",
        "training.epochs=1000000000000",
        "training.mixup=1e308",
        "sampler.epoch_batches=1000000",
        "optimizer.args.lr=1e300",
        "optimizer.args.weight_decay=1e300",
        "data.workers=100000",
        'data.cache_dir="a\\0b"',
        "data.cache_dir=" + "a" * 300,
        "augmentation.erase_area=[5, 50]",
        "augmentation.zoom=[1e-300, 1]",
        "augmentation.zoom=" + "[" * 5000,
    ],
    ids=lambda setting: setting[:40],
)
def test_an_absurd_value_is_refused_by_its_key(setting):
    with pytest.raises(AptosError, match=setting.partition("=")[0]):
        main.load_config({"data": {"train": {"labels": "a", "images": "b"}}}, [setting])
