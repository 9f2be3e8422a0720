"""How the kernel keeps to its time and outlives faults. The clock is made up: only a network's work moves it."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import read_csv
from kaggle_mounts import APTOS, assert_same, discolour, ensemble, make_test_set  # noqa: F401

import aptos
from aptos.images import photographs
from aptos.inference.adaptation.member import AdaptedMember, MemberAdapter
from aptos.inference.torch_member import TorchMember
from aptos.kaggle.folder import Contents
from aptos.kaggle.kernel import run
from aptos.kaggle.kernel.adapting_run import AdaptingRun
from aptos.kaggle.kernel.budget import Budget
from aptos.kaggle.kernel.settings import KernelSettings
from aptos.kaggle.output_check import grade_problems, output_problems
from aptos.utils.devices import DeviceConfig

CONTENTS = Contents(summary="", header=("id_code", "diagnosis"), hours=8, hashes={})

IMAGES = Path("input", APTOS, "test_images")
BN = {"method": "bn", "bn": "batch", "batch_size": 2}
ALL = ["adaptation", "views (4 to 2)", "views (2 to 1)", "member 2", "member 0"]


@pytest.fixture
def kernel(ensemble, monkeypatch):  # noqa: F811
    """24 photographs in batches of two. A member's view of one takes 100 s, and its adaptation 800 s."""
    state = SimpleNamespace(now=0, ids=make_test_set(IMAGES.parent, 24), model=aptos.load(ensemble))
    Path("input/weights").symlink_to(ensemble)
    plain, adapted = TorchMember.outputs, AdaptedMember.outputs

    def spend(scores, seconds):
        state.now += seconds * len(scores)
        return scores

    def grade(seconds=1e9, devices=("cpu",), **settings):
        state.budget = Budget(seconds, lambda: state.now)
        run.grade_competition(
            KernelSettings(dataset="weights", **settings), Path("input"), devices, state.budget, AdaptingRun
        )
        state.report = json.loads(Path("report.json").read_text())
        assert read_csv("submission.csv")["id_code"].tolist() == state.ids
        return read_csv("scores.csv")

    monkeypatch.setattr(DeviceConfig, "pass_size", lambda self, size: 2)
    monkeypatch.setattr(TorchMember, "outputs", lambda *arguments: spend(plain(*arguments), 100))
    monkeypatch.setattr(AdaptedMember, "outputs", lambda *arguments: spend(adapted(*arguments), 800))
    state.grade = grade
    return state


@pytest.mark.parametrize(("seconds", "steps"), [(58_000, 0), (40_000, 1), (25_000, 2), (16_000, 5)])
def test_it_gives_up_no_more_than_the_budget_demands(kernel, caplog, seconds, steps):
    found = kernel.grade(seconds, adapt=BN)
    assert kernel.report["dropped"] == ALL[:steps]
    assert [message.split(":")[0] for message in caplog.messages if "Dropping" in message] == [
        f"Dropping {step}" for step in ALL[:steps]
    ]
    assert kernel.budget.spent <= seconds
    assert set(found["status"]) == {"ok"}


def test_the_correction_of_auto_costs_nothing_and_is_kept(kernel):
    ids = kernel.ids = make_test_set(IMAGES.parent, 32, seed=1)
    discolour(IMAGES / f"{name}.png" for name in ids)
    found = kernel.grade(14_000, adapt={"method": "auto"})
    assert kernel.report["dropped"] == ALL[1:3]
    assert "Corrected" in kernel.report["notes"][1]
    expected = kernel.model.predict(IMAGES, ids=ids, tta="none", adapt="auto")
    assert expected.attrs["adaptation"]["mean_change"] > 1e-3
    assert_same(found[-8:], expected[-8:])


def test_what_adaptation_did_is_reported_and_a_collapse_is_not_submitted(kernel, monkeypatch):
    kernel.grade(adapt=BN)
    expected = kernel.model.predict(IMAGES, adapt=BN).attrs["adaptation"]
    for key in ("grades_before", "grades_after", "mean_change", "steps"):
        assert kernel.report["adaptation"][key] == pytest.approx(expected[key], abs=1e-4)
    monkeypatch.setattr(AdaptedMember, "outputs", lambda self, crops, ids: np.zeros((len(ids), 1)))
    kernel.grade(adapt=BN)
    assert "collapsed the grades towards 0" in grade_problems(Path())[0]


def test_when_the_time_is_up_the_rest_get_the_fallback_grade(kernel, ensemble):  # noqa: F811
    found = kernel.grade(4700, fallback_grade=2)
    assert kernel.report["dropped"] == ALL[1:]
    assert found["status"].tolist() == ["ok"] * 6 + ["out_of_time"] * 18
    assert set(found["diagnosis"][6:]) == {2}
    heaviest = aptos.load(ensemble / "member-1.safetensors").predict(IMAGES, ids=kernel.ids[4:6], tta="none")
    assert found["score"][4:6].tolist() == pytest.approx(heaviest["score"].tolist(), abs=1e-4)
    assert "18 of 24 photographs got the fallback grade" in output_problems(Path(), CONTENTS)[0]


def test_adaptation_that_takes_too_long_to_prepare_is_dropped(kernel, monkeypatch):
    adapt = MemberAdapter.adapt

    def slowly(*arguments):
        kernel.now += 20_000
        return adapt(*arguments)

    monkeypatch.setattr(MemberAdapter, "adapt", slowly)
    kernel.grade(100_000, adapt=BN, tta="none")
    assert (kernel.report["dropped"], kernel.now) == (["adaptation"], 20_000 + 24 * 300)


@pytest.mark.parametrize("place", [(MemberAdapter, "adapt"), (AdaptedMember, "outputs")], ids=lambda place: place[1])
def test_an_error_in_adaptation_leaves_the_plain_grades(kernel, monkeypatch, place):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    expected = kernel.model.predict(IMAGES, ids=kernel.ids, tta="none")
    monkeypatch.setattr(*place, fail)
    assert_same(kernel.grade(adapt=BN, tta="none"), expected)
    assert kernel.report["errors"] == ["OutOfMemoryError: CUDA out of memory"]


def test_a_fault_in_one_photograph_or_batch_spares_the_others(kernel, monkeypatch):
    read, plain = photographs.Photograph, TorchMember.outputs
    faults = iter([True])
    monkeypatch.setattr(photographs, "Photograph", lambda path: 1 / 0 if path.stem == kernel.ids[5] else read(path))
    monkeypatch.setattr(TorchMember, "outputs", lambda *arguments: 1 / 0 if next(faults, False) else plain(*arguments))
    found = kernel.grade(tta="none")
    assert found["status"].tolist() == ["error"] * 2 + ["ok"] * 3 + ["unreadable"] + ["ok"] * 18


def test_a_run_that_is_killed_has_left_a_valid_submission(kernel, monkeypatch):
    def kill(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(TorchMember, "outputs", kill)
    with pytest.raises(KeyboardInterrupt):
        kernel.grade(fallback_grade=3)
    assert read_csv("submission.csv").to_numpy().tolist() == [[name, 3] for name in kernel.ids]
    assert "(unfinished: 24)" in output_problems(Path(), CONTENTS)[0]


@pytest.mark.parametrize("adapt", [None, BN], ids=["by photographs", "by members"])
def test_two_devices_work_at_once(kernel, monkeypatch, adapt):
    """Each waits for the other at its first batch, which one device after the other would never get past."""
    both, seen = threading.Barrier(2, timeout=60), set()
    kind = AdaptedMember if adapt else TorchMember
    outputs = kind.outputs

    def meet(*arguments):
        if len(seen) < 2 and threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            both.wait()
        return outputs(*arguments)

    monkeypatch.setattr(kind, "outputs", meet)
    kernel.grade(devices=("cpu", "cpu"), adapt=adapt, tta="none")
    assert (len(seen), kernel.report["errors"]) == (2, [])


def test_every_gpu_that_works_is_used(monkeypatch, caplog):
    def ones(size, device):
        if device in broken:
            raise RuntimeError("CUDA error: no kernel image is available")
        return torch.zeros(size)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)
    broken = []
    assert run._devices() == ["cuda:0", "cuda:1"]
    broken = ["cuda:0", "cuda:1"]
    assert run._devices() == ["cpu"]
    assert "without cuda:1 (CUDA error" in caplog.text
