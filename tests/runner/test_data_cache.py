"""The decoded copy of a folder says what decoding the folder again would say."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.tasks.builtin.data import cache, images
from runner.tasks.builtin.data.dataset import Dataset, Split
from runner.tasks.builtin.training.batches import Batches
from tests.runner.test_data import CLASSES, fill, film, save, settings


def prepare(tmp_path, *, segments=True, **changes):
    data = settings(tmp_path / "data", **changes)
    task = SimpleNamespace(segments=segments, data=data, train=SimpleNamespace(crop=8))
    return cache.prepare(task, cache.data_fingerprint(task), tmp_path / "cache")


def test_a_hit_repeats_the_notes_and_sees_new_stray_files(tmp_path, monkeypatch):
    fill(tmp_path / "data")
    save(tmp_path / "data/masks/4.png", (CLASSES + 1).astype(np.uint8))
    first = prepare(tmp_path).describe()
    assert "only in the held-out masks: 3." in first
    monkeypatch.setattr(images, "load", None)  # decoding again would fail
    assert prepare(tmp_path).describe() == first
    (tmp_path / "data/images/5.heic").touch()
    assert "images/5.heic" in prepare(tmp_path).describe()


def test_another_mask_or_setting_is_decoded_again(tmp_path):
    fill(tmp_path / "data")
    assert prepare(tmp_path).classes == ["0", "1", "2"]
    assert prepare(tmp_path, ignore_index=2).classes == ["0", "1"]
    save(tmp_path / "data/masks/0.png", (CLASSES + 1).astype(np.uint8))
    assert prepare(tmp_path).classes == ["0", "1", "2", "3"]


def test_a_renamed_class_is_decoded_again(tmp_path):
    for name in ("a/1.mp4", "a/2.mp4", "b/1.mp4", "b/2.mp4"):
        film(tmp_path / "data" / name, 3, 32)
    assert prepare(tmp_path, segments=False).classes == ["a", "b"]
    (tmp_path / "data/b").rename(tmp_path / "data/c")
    assert prepare(tmp_path, segments=False).classes == ["a", "c"]


def test_a_damaged_copy_is_decoded_again(tmp_path):
    fill(tmp_path / "data")
    targets = np.array(prepare(tmp_path).test.targets)
    [path] = tmp_path.glob("cache/*/test.targets.npy")
    np.save(path, np.zeros_like(targets))
    assert np.array_equal(prepare(tmp_path).test.targets, targets)


@pytest.mark.parametrize(("classes", "sizes"), [(2, [5]), (254, [4, 1])])
def test_scoring_batches_shrink_with_the_number_of_classes(classes, sizes):
    split = Split.whole(np.zeros((5, 1, 256, 256), np.uint8), np.zeros((5, 256, 256), np.uint8))
    batches = Batches(Dataset(split, split, ["class"] * classes, ""), torch.device("cpu"))
    assert [len(inputs) for inputs, _ in batches.held_out(None, torch.contiguous_format)] == sizes
