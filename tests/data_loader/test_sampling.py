import numpy as np
import pytest
import torch
from helpers import tiny_config

from aptos import main
from aptos.data_loader.batches import CropDataset, TrainingBatches
from aptos.data_loader.mixup import Mixup, blend
from aptos.data_loader.sampler import BatchSampler, camera_weights, class_counts
from aptos.utils.distributed import ProcessGroup

COUNTS_2015, COUNTS_2019 = [65335, 6200, 13149, 2086, 1914], [1805, 370, 999, 193, 295]
GRADES = np.repeat(range(5), [50, 10, 25, 5, 10])


@pytest.mark.parametrize(
    ("totals", "alpha", "size", "expected"),
    [
        (COUNTS_2015, 0.5, 32, [14, 4, 6, 4, 4]),
        (COUNTS_2015, 0.8, 40, [11, 7, 8, 7, 7]),
        (COUNTS_2019, 0.7, 40, [11, 7, 9, 6, 7]),
        (COUNTS_2019, 1, 32, [8, 6, 6, 6, 6]),
        ([50, 10, 25, 5, 10], 0, 20, [10, 2, 5, 1, 2]),
        ([90, 0, 9, 0, 1], 1, 12, [4, 0, 4, 0, 4]),
    ],
)
def test_class_counts(totals, alpha, size, expected):
    assert class_counts(totals, alpha, size).tolist() == expected


def test_every_batch_has_the_same_counts_whatever_the_mix():
    """Also where a grade is absent (D10)."""
    rng = np.random.default_rng(0)
    for _ in range(200):
        grades = rng.choice(5, rng.integers(5, 80), p=rng.dirichlet(np.full(5, 0.4)))
        size, alpha = int(rng.integers(5, 40)), rng.random()
        batches = list(BatchSampler(grades, size, alpha, epoch_batches=3))
        assert np.shape(batches) == (3, size)
        assert len({tuple(np.bincount(grades[batch], minlength=5)) for batch in batches}) == 1


def test_rows_of_a_grade_are_drawn_equally_often():
    drawn = np.bincount(np.ravel(list(BatchSampler(GRADES, 10, alpha=1, epoch_batches="all"))))
    assert drawn.tolist() == np.repeat([1, 5, 2, 10, 5], [50, 10, 25, 5, 10]).tolist()


def test_without_alpha_an_epoch_is_a_new_shuffle_of_all_rows():
    """D9."""
    sampler = BatchSampler(GRADES, 10)
    first = list(sampler)
    assert sorted(np.ravel(first)) == list(range(100))
    assert first == list(sampler)
    sampler.set_epoch(1)
    assert first != list(sampler)


@pytest.mark.parametrize("alpha", [None, 0.0])
def test_camera_balance_gives_every_grade_the_same_mix_of_cameras(alpha):
    grades, cameras = np.repeat([0, 0, 2, 2], [80, 20, 20, 80]), np.repeat(["a", "b", "a", "b"], [80, 20, 20, 80])
    sampler, drawn = BatchSampler(grades, 10, alpha, weights=camera_weights(grades, cameras, 1)), []
    for epoch in range(30):
        sampler.set_epoch(epoch)
        drawn += np.ravel(list(sampler)).tolist()
    assert set(drawn) == set(range(200))
    assert np.mean(grades[drawn] == 0) == pytest.approx(0.5, abs=0.01)
    for grade in (0, 2):
        assert np.mean(cameras[drawn][grades[drawn] == grade] == "a") == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("counts", [(500, 1, 500), (100, 1, 2000)])
def test_camera_balance_does_not_repeat_a_lone_photograph_without_end(counts):
    grades, cameras = np.repeat([0, 0, 2], counts), np.repeat(["a", "b", "b"], counts)
    healthy = camera_weights(grades, cameras, 1)[grades == 0]
    assert (healthy[-1], healthy.mean()) == pytest.approx((8, 1))  # an even mix would take about 100 or more
    assert np.allclose(camera_weights(grades, np.arange(len(grades)), 1), 1)  # every photograph has its own size


def test_processes_share_out_the_batches_and_keep_the_counts(dataset):
    config = main.load_config(
        tiny_config(dataset, {"sampler": {"alpha": 1, "epoch_batches": 6}, "training.batch_size": 10})
    )
    rows = main.prepare(config)

    def epoch(process_group):
        batches = TrainingBatches(rows, config, 0, process_group)
        return [draw.rows for draw, _ in zip(batches.draws(0), range(batches.epoch_steps), strict=False)]

    alone, first, second = epoch(ProcessGroup()), epoch(ProcessGroup(0, 2)), epoch(ProcessGroup(1, 2))
    assert (first, second) == (alone[::2], alone[1::2])
    assert first != second
    assert {tuple(np.bincount(rows["diagnosis"][batch])) for batch in first + second} == {(2, 2, 2, 2, 2)}


@pytest.mark.parametrize(
    ("grade", "expected"),
    [(0, [0.8, 0.2, 0, 0, 0]), (1, [0.5, 0, 0.5, 0, 0]), (3, [0, 0, 0.5, 0, 0.5]), (4, [0, 0, 0, 0.5, 0.5])],
)
def test_mixup_partners_have_a_neighbouring_grade(grade, expected):
    partners, _ = Mixup(GRADES, 5, 0.4).draw([int(np.argmax(grade == GRADES))] * 2000, np.random.default_rng(0))
    assert np.bincount(GRADES[partners], minlength=5) / 2000 == pytest.approx(expected, abs=0.03)


def test_mixup_without_neighbours_stays_in_the_grade():
    assert Mixup(np.array([0, 2, 4]), 5, 0.4).draw([0, 1, 2], np.random.default_rng(0))[0] == [0, 1, 2]


def test_the_sampled_photograph_outweighs_its_partner():
    """D7."""
    _, weights = Mixup(GRADES, 5, 0.4).draw([0] * 500, np.random.default_rng(0))
    own_share = blend(torch.cat([torch.ones(500), torch.zeros(500)]), torch.tensor(weights).float())
    assert 0.5 <= own_share.min() < 0.55
    assert own_share.max() > 0.99


@pytest.mark.parametrize("size", range(5, 24))
def test_no_grade_is_starved_by_rounding(size):
    counts = class_counts([1434, 300, 808, 154, 234], 1, size)
    assert counts.sum() == size
    assert counts.min() >= max(1, size // 5 - (size >= 20))


@pytest.mark.parametrize(("loading", "warnings"), [(0.5, 0), (3, 1)])
def test_the_log_says_once_that_training_waits_for_the_loader(dataset, monkeypatch, caplog, loading, warnings):
    config = main.load_config(tiny_config(dataset, {"augmentation.degrade": 0.01}))
    seconds, load = [], CropDataset.load
    monkeypatch.setattr("aptos.data_loader.batches.monotonic", lambda: sum(seconds))
    monkeypatch.setattr("aptos.data_loader.batches.cpu_count", lambda: 4)
    monkeypatch.setattr(CropDataset, "load", lambda *args: seconds.append(loading) or load(*args))
    stream = TrainingBatches(main.prepare(config), config, 0, ProcessGroup()).stream(0, torch.device("cpu"))
    for _ in range(12):
        next(stream)
        seconds.append(7)
    assert caplog.text.count("waits for the loader") == warnings
    advice = "30% of the time. To help it, raise data.workers from 0 to 2, or lower augmentation.degrade, or put"
    assert caplog.text.count(advice) == warnings


def test_the_crops_grow_from_the_start_size(dataset):
    config = main.load_config(tiny_config(dataset, {"training.start_size": 32, "training.epochs": 3}))
    batches, cpu = TrainingBatches(main.prepare(config), config, 0, ProcessGroup()), torch.device("cpu")
    shapes = [next(batches.stream(step, cpu)).crops.shape for step in (0, 2 * batches.epoch_steps)]
    assert shapes == [(8, 32, 32, 3), (8, 48, 48, 3)]
