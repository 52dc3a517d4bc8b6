"""Which videos and classes a folder gives, and what is said of the rest."""

from fractions import Fraction

import av
import numpy as np
import pytest

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import videos
from tests.runner.test_data import film, save, settings

USUAL = "a/1.mp4 a/2.mp4 b/1.mp4 b/2.mp4"


def find(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return videos.find(settings(root))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("bus/1.mp4 bus/2.mp4 train/1.MTS train/2.MTS", "bus train"),
        ("train/bus/1.mp4 train/train/1.mp4 test/bus/1.mp4 test/train/1.mp4", "bus train"),
        ("a/train/1.mp4 a/val/1.mp4 b/train/1.mp4 b/val/1.mp4", "a b"),
        ("train/a/1.mp4 train/b/1.mp4 test/A/1.mp4 test/B/1.mp4", "a b"),
        ("Training_set/a/1.mp4 Training_set/b/1.mp4 testset/a/1.mp4 testset/b/1.mp4", "a b"),
        ("test_tube/1.mp4 test_tube/2.mp4 toy_train/1.mp4 toy_train/2.mp4", "test_tube toy_train"),
        ("all/a/1.mp4 all/a/2.mp4 all/b/1.gif all/b/2.gif", "a b"),
        ("a/x/1.jpg a/x/2.jpg a/y/1.jpg b/x/1.jpg b/y/1.jpg", "a b"),
    ],
)
def test_layouts(tmp_path, names, classes):
    found = find(tmp_path, names)
    for part in (found.train, found.test):
        assert [video.label for video in part] == classes.split()
    assert not found.notes


@pytest.mark.parametrize(
    ("extra", "note"),
    [
        ("a/3.xyz", "Not read as videos: a/3.xyz."),
        ("c/notes.txt", "These folders have no videos, and are not classes: c."),
        ("1.mp4", "Not used, being in no class's folder: 1.mp4."),
        ("c/1.mp4", "Not scored, having no held-out video: c."),
        ("a/fast/1.mp4", "Folders within a class count as that class: a/fast."),
    ],
)
def test_what_is_left_out_or_merged_is_named(tmp_path, extra, note):
    assert find(tmp_path, f"{USUAL} {extra}").notes == [note]


def test_a_class_that_is_only_held_out_is_refused(tmp_path):
    with pytest.raises(InputError, match="held-out classes c have no training videos"):
        find(tmp_path, "train/a/1.mp4 train/b/1.mp4 test/a/1.mp4 test/c/1.mp4")


def test_a_class_outside_the_splits_is_named(tmp_path):
    found = find(tmp_path, "a/train/1.mp4 a/test/1.mp4 b/train/1.mp4 b/test/1.mp4 run/1.mp4")
    assert found.notes == ["Not used, being in neither the training nor the scored split: run."]


def test_a_cut_file_is_named(tmp_path):
    for name in ("a/1.mkv", "a/2.avi", "b/1.mp4", "b/2.mp4"):
        film(tmp_path / name, 200, 32)
    assert not videos.load(settings(tmp_path), 8).notes
    whole = (tmp_path / "a/1.mkv").read_bytes()
    (tmp_path / "a/1.mkv").write_bytes(whole[: len(whole) // 2])
    [note] = videos.load(settings(tmp_path), 8).notes
    assert "a/1.mkv (cut short" in note


def test_a_folder_of_frames_is_in_natural_order(tmp_path):
    for clip in ("a/1", "a/2", "b/1", "b/2"):
        for number in (8, 9, 10, 11):
            save(tmp_path / clip / f"{number}.png", np.full((8, 8), number, np.uint8))
    clip = videos.load(settings(tmp_path), 8).test.inputs[0]
    assert np.array_equal(clip[0, :, 0, 0], np.repeat([8, 9, 10, 11], 10))


def test_a_variable_frame_rate_is_sampled_by_time(tmp_path):
    for name in ("a/2.mp4", "b/1.mp4", "b/2.mp4"):
        film(tmp_path / name, 3, 32)
    with av.open(str(tmp_path / "a/1.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=32, height=32, pix_fmt="yuv420p")
        for tick in (*range(50), *range(50, 101, 10)):  # brightness is twice the time
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 2 * tick, np.uint8), "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    clip = videos.load(settings(tmp_path), 8).train.inputs[0]
    np.testing.assert_allclose(clip.mean((0, 2, 3)), np.linspace(0, 200, 40), atol=22)
