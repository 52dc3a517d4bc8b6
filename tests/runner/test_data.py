from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import images, videos
from runner.tasks.builtin.data.dataset import VOID
from runner.tasks.builtin.settings import FolderData

CLASSES = np.arange(12 * 20).reshape(12, 20) // 7 % 3
GREY = (np.arange(12 * 20).reshape(12, 20)).astype(np.uint8)
COLOURS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)


def settings(root, **changes):
    usual = {"images": None, "masks": None, "ignore_index": None, "max_side": 512, "side": 16}
    return FolderData(name="folder", root=str(root), test_fraction=0.2, **usual | changes)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def fill(root, image="images/{}.png", mask="masks/{}.png", pixels=GREY, labels=None, count=5):
    for number in range(count):
        save(root / image.format(number), pixels)
        save(root / mask.format(number), CLASSES.astype(np.uint8) if labels is None else labels)


def palette_mask(indices):
    mask = Image.fromarray(indices.astype(np.uint8)).convert("P")
    mask.putpalette(
        [(index * 97 + channel * 31) % 256 for index in range(256) for channel in range(3)]
    )
    return mask


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("JPEGImages/{}.JPG", "SegmentationClass/{}.png"),
        ("imgs/{}.tif", "masks/{}_mask.gif"),
        ("{}.png", "{}_mask.png"),
        ("image/image_{}.png", "label/label_{}.png"),
    ],
)
def test_usual_layouts(tmp_path, image, mask):
    fill(tmp_path, image, mask)
    for stray in ("notes.txt", ".DS_Store", "._0.png"):
        (tmp_path / Path(image).parent / stray).write_text("stray")
    found = images.load(settings(tmp_path), 8)
    assert (len(found.train.inputs), len(found.test.inputs)) == (4, 1)
    assert np.array_equal(found.train.targets[0, :12, :20], CLASSES)
    assert (found.train.targets[0, 12:] == VOID).all()


@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}", "{split}_{role}"])
def test_existing_splits(tmp_path, layout):
    for split, count in (("train", 3), ("val", 2)):
        folders = [
            layout.format(split=split, role=role) + "/{}.png" for role in ("images", "masks")
        ]
        fill(tmp_path, *folders, count=count)
    assert (
        "3 to train on and 2 held out (the train and val folders)"
        in images.load(settings(tmp_path), 8).describe()
    )


@pytest.mark.parametrize(
    ("labels", "void", "expected"),
    [
        ((CLASSES > 0).astype(np.uint8) * 255, None, CLASSES > 0),
        (CLASSES > 0, None, CLASSES > 0),
        ((CLASSES * 300).astype(np.uint16), None, CLASSES),
        (COLOURS[CLASSES], None, CLASSES),
        (COLOURS[CLASSES], (128, 0, 0), np.where(CLASSES == 2, VOID, CLASSES)),
        (palette_mask(np.array([0, 15, 255])[CLASSES]), 255, np.where(CLASSES == 2, VOID, CLASSES)),
    ],
)
def test_kinds_of_mask(tmp_path, labels, void, expected):
    fill(tmp_path, labels=labels)
    found = images.load(settings(tmp_path, ignore_index=void), 8)
    assert np.array_equal(found.test.targets[0, :12, :20], expected)


def test_depths_colours_and_sizes_may_be_mixed(tmp_path):
    fill(tmp_path, "a/{}.png", "b/{}.png", GREY.astype(np.uint16) * 257)
    save(tmp_path / "a/10.png", np.zeros((40, 24, 3), np.uint8))
    save(tmp_path / "b/10.png", np.ones((40, 24), np.uint8))
    found = images.load(settings(tmp_path, images="a", masks="b"), 8)
    np.testing.assert_allclose(found.train.inputs[0, :, :12, :20], [GREY] * 3)
    assert found.test.extents.tolist() == [[40, 24]]  # 10 comes after 4


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda root: (root / "masks/3.png").unlink(), r"No mask was found for .*3\.png"),
        (lambda root: (root / "images/2.png").write_text("no"), r"Cannot read the image .*2\.png"),
        (lambda root: save(root / "masks/1.png", GREY.T.copy()), "same area"),
        (
            lambda root: Image.new("1", (13000, 13000)).save(root / "images/1.png"),
            "too many pixels",
        ),
    ],
)
def test_faults_name_their_file(tmp_path, spoil, words):
    fill(tmp_path)
    spoil(tmp_path)
    with pytest.raises(InputError, match=words):
        images.load(settings(tmp_path), 8)


def film(path, frames, side):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=side, height=32, pix_fmt="yuv420p")
        for value in np.linspace(0, 250, frames):
            frame = av.VideoFrame.from_ndarray(np.full((32, side, 3), value, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_videos_of_any_length_and_size(tmp_path):
    for name, frames, side in (
        ("a/1.mp4", 7, 32),
        ("a/2.avi", 90, 48),
        ("b/1.mp4", 40, 64),
        ("b/2.mp4", 50, 32),
    ):
        film(tmp_path / name, frames, side)
    (tmp_path / "a/notes.txt").write_text("stray")
    found = videos.load(settings(tmp_path), 8)
    assert (found.classes, found.test.targets.tolist()) == (["a", "b"], [0, 1])
    for video in (*found.train.inputs, *found.test.inputs):
        assert video.shape == (3, 40, 16, 16)
        np.testing.assert_allclose(video.mean((0, 2, 3)), np.linspace(0, 250, 40), atol=40)
    (tmp_path / "b/2.mp4").write_text("no")
    with pytest.raises(InputError, match=r"b/2\.mp4"):
        videos.load(settings(tmp_path), 8)


def test_published_palette_masks(shared):
    found = images.load(settings(shared / "voc_palette3", ignore_index=255), 64)
    labels = set()
    for path in (shared / "voc_palette3/SegmentationClass").glob("*.png"):
        labels |= set(np.unique(Image.open(path)).tolist())
    assert found.classes == [str(label) for label in sorted(labels - {255})]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant", "least"),
    [("isbi2012", "chained_interp", 0.65), ("weizmann4", "clip_batched", 0.55)],
)
def test_published_data_is_learnt_with_no_other_setting(project, shared, name, variant, least):
    project.spawn(
        "data=folder",
        f"data.root={shared / name}",
        f"variant={variant}",
        "seed=range(3)",
        "out=out",
    )
    assert project.comparison()["baseline_scores"]["mean"] >= least
