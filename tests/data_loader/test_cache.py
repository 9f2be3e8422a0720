import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import eye, read_csv, save_image, source, spoil, tiny_config, write_yaml

from aptos import AptosError, main
from aptos.base.preprocessing import CropSpec
from aptos.data_loader.cache import Cache
from aptos.images.crops import crop_photograph
from aptos.images.photographs import Photograph

FRAMING = CropSpec(img_size=48)


def cached(path, crop_spec=FRAMING):
    cache = Cache(Path("cache"), crop_spec)
    return cache.crop(path, False, cache.prepare(path, False).digest)


def test_the_first_run_decodes_each_photograph_once_and_the_second_none(own_dataset, monkeypatch):
    decode, calls = cv2.imdecode, []
    monkeypatch.setattr(cv2, "imdecode", lambda *args: calls.append(1) or decode(*args))
    first = main.prepare(tiny_config(own_dataset))
    assert len(calls) == len(first) == 24
    assert main.prepare(tiny_config(own_dataset)).equals(first)
    assert len(calls) == 24


@pytest.mark.parametrize("change", [{"crop": "ben"}, {"img_size": 64}, {"fit": "stretch"}])
def test_other_settings_give_other_crops(change):
    path, crop_spec = save_image("a.png", eye()[10:-10]), FRAMING.model_copy(update=change)
    before, after = cached(path), cached(path, crop_spec)
    assert not np.array_equal(before, after)
    assert np.array_equal(after, crop_photograph(Photograph(path), crop_spec))


def test_a_replacement_of_the_same_size_and_date_is_noticed():
    path = save_image("a.bmp", eye())
    before, stat = cached(path), path.stat()
    save_image(path, eye()[::-1])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert not np.array_equal(cached(path), before)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:300], lambda data: data[:900] + b"??" + data[902:]]
)
def test_a_damaged_entry_is_made_again(damage):
    path = save_image("a.png", eye())
    before = cached(path)
    for entry in Path("cache").rglob("*.entry"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert np.array_equal(cached(path), before)


def test_no_wrong_bit_in_an_entrys_headers_changes_the_crop():
    path, cache = save_image("a.png", eye()), Cache(Path("cache"), FRAMING)
    digest = cache.prepare(path, False).digest
    before, entry = cache.crop(path, False, digest), next(Path("cache").rglob(f"{digest}.entry"))
    data = entry.read_bytes()
    for place in [*range(130), *range(len(data) - 80, len(data))]:
        entry.write_bytes(data[:place] + bytes([data[place] ^ (8 if place % 2 else 1)]) + data[place + 1 :])
        assert np.array_equal(cache.crop(path, False, digest), before), place


def test_an_interrupted_write_leaves_nothing(monkeypatch):
    def interrupted(partial, target):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cached(save_image("a.png", eye()))
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []


def test_every_kind_of_bad_input_is_listed_in_one_pass_before_training(own_dataset):
    bad, ids = spoil(own_dataset), read_csv(own_dataset / "train.csv")["id_code"]
    with (own_dataset / "train.csv").open("a") as file:
        file.write(f"{ids[10]},1\nextra,7\n")
    with pytest.raises(AptosError) as error:
        main.train(tiny_config(own_dataset), "run")
    assert len(error.value.problems) == 6
    for name in [*bad.values(), ids[10], "extra"]:
        assert name in str(error.value)
    assert not Path("run").exists()


def test_two_sources_with_the_same_ids_need_a_prefix(dataset):
    with pytest.raises(AptosError, match="prefix"):
        main.prepare(tiny_config(dataset, {"data.train": [source(dataset), source(dataset)]}))
    rows = main.prepare(tiny_config(dataset, {"data.train": [source(dataset), source(dataset, prefix="b-")]}))
    assert (len(rows), rows["group"].nunique()) == (90, 45)


def test_two_spellings_of_an_id_cannot_give_one_photograph_two_grades(own_dataset):
    name = read_csv(own_dataset / "train.csv")["id_code"][0]
    with (own_dataset / "train.csv").open("a") as file:
        file.write(f"{name.upper()},3\ntrain_images/{name},4\n")
    with pytest.raises(AptosError, match=f"'{name.upper()}' and 'train_images/{name}' are one photograph"):
        main.prepare(tiny_config(own_dataset))


def test_skipping_unusable_photographs_is_asked_for_and_reported(own_dataset, caplog):
    bad = spoil(own_dataset)
    rows = main.prepare(tiny_config(own_dataset, {"data.train.0.skip_unusable": True}))
    assert len(rows) == 20
    assert not rows["id_code"].isin(bad.values()).any()
    assert [name for name in bad.values() if name not in caplog.text] == []


def test_preparing_one_config_leaves_the_crops_of_an_unplugged_disk_alone(own_dataset, dataset):
    def prepare(folder):
        main.prepare(tiny_config(folder, {"data.cache_dir": "cache"}))
        return set(Path("cache").rglob("*.entry"))

    first = prepare(own_dataset)
    own_dataset.rename("unplugged")
    assert first < prepare(dataset)


def test_prepare_needs_no_torch(dataset):
    code = "import sys, aptos.main; aptos.main.prepare(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_yaml(tiny_config(dataset))], check=True)
