"""Masks that were compressed, smoothed or saved oddly, against the classes drawn into them."""

import io
import unicodedata

import numpy as np
import pytest
from PIL import Image

from runner.analysis.errors import InputError
from runner.tasks.builtin.data import images
from tests.runner.test_data import palette_mask, save, settings

ROWS, COLUMNS = np.mgrid[:64, :96]
DISC = (ROWS - 30) ** 2 + (COLUMNS - 27) ** 2 < 18**2
BOX = (abs(ROWS - 33) < 17) & (abs(COLUMNS - 70) < 14)
TWO, THREE = DISC.astype(np.uint8), (DISC + 2 * BOX).astype(np.uint8)
CLEAR, BLACK, RED = (0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 255)


def painted(truth, *values):
    return np.array(values, np.uint8)[truth]


def once_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return np.array(Image.open(file))


def smoothed(pixels):
    large = Image.fromarray(pixels).resize((144, 96), Image.Resampling.BILINEAR)
    return np.array(large.resize((96, 64), Image.Resampling.BILINEAR))


def load(root, masks, suffix=".png", **changes):
    """The last mask is the held-out one."""
    (root / "masks").mkdir(exist_ok=True)
    for number, mask in enumerate(masks):
        save(root / f"images/{number}.png", np.zeros(np.shape(mask)[:2], np.uint8))
        (np.save if suffix == ".npy" else save)(root / f"masks/{number}{suffix}", mask)
    return images.load(settings(root, **changes), 8)


@pytest.mark.parametrize(
    ("mask", "suffix", "truth", "classes"),
    [
        (painted(THREE, 0, 128, 255), ".jpg", THREE, "0 128 255"),
        (painted(THREE, (0, 0, 0), (0, 0, 255), (255,) * 3), ".jpg", THREE, "0 #0000ff 255"),
        (TWO * 255, ".webp", TWO, "0 255"),
        (once_jpeg(TWO * 255), ".png", TWO, "0 255"),
        (smoothed(TWO * 255), ".png", TWO, "0 255"),
        (smoothed(painted(THREE, 0, 128, 255)), ".png", THREE, "0 128 255"),
    ],
)
def test_smeared_masks_are_repaired_with_a_note(tmp_path, mask, suffix, truth, classes):
    found = load(tmp_path, [mask] * 3, suffix)
    assert found.classes == classes.split()
    assert np.mean(found.test.targets[0] != truth) < 0.005
    assert "3 masks were smoothed or compressed" in found.describe()


@pytest.mark.parametrize(
    ("mask", "suffix", "classes"),
    [
        (painted(THREE, CLEAR, BLACK, RED), ".png", "transparent 0 #ff0000"),
        (painted(THREE, (0, 0, 0, 0), (0, 9, 0, 0), (9, 0, 0, 0)), ".png", "0 #000900 #090000"),
        (painted(THREE, 0, 250, 255), ".png", "0 250 255"),
        (THREE.astype(np.int64) - 1, ".npy", "-1 0 1"),
        (THREE.astype(np.float32), ".npy", "0 1 2"),
        (np.eye(3, dtype=bool)[THREE], ".npy", "1 2 3"),
    ],
)
def test_exact_masks_keep_every_pixel(tmp_path, mask, suffix, classes):
    found = load(tmp_path, [mask] * 2, suffix)
    assert found.classes == classes.split()
    assert np.array_equal(found.test.targets[0], THREE)


BAND = ((ROWS - 30) ** 2 + (COLUMNS - 27) ** 2 < 20**2).astype(np.uint8) + DISC


def test_one_smeared_mask_is_named_and_leaves_the_others_alone(tmp_path):
    exact = painted(BAND, 0, 128, 255)
    found = load(tmp_path, [exact, once_jpeg(exact), exact, exact])
    assert np.array_equal(found.test.targets[0], BAND)
    assert "1 masks were smoothed or compressed (1.png)" in found.describe()


def test_a_thin_band_between_two_classes_survives_jpeg(tmp_path):
    found = load(tmp_path, [painted(BAND + BOX, 0, 128, 255)] * 3, ".jpg")
    assert np.mean(found.test.targets[0][BAND == 1] == 1) > 0.9


def test_cityscapes_names_match(tmp_path):
    for split in ("train", "val"):
        save(tmp_path / f"leftImg8bit/{split}/ulm/ulm_0_leftImg8bit.png", TWO)
        save(tmp_path / f"gtFine/{split}/ulm/ulm_0_gtFine_labelIds.png", THREE)
        save(tmp_path / f"gtFine/{split}/ulm/ulm_0_gtFine_color.png", TWO)
    assert images.load(settings(tmp_path), 8).classes == ["0", "1", "2"]


def test_small_objects_numbered_near_their_background_are_not_ringing(tmp_path):
    mask = np.where(COLUMNS < 48, 0, 100).astype(np.uint8)
    for place, number in enumerate((3, 7, 12, 104, 109, 115)):
        mask[10:13, 16 * place + 4 : 16 * place + 7] = number
    found = load(tmp_path, [mask] * 2)
    assert found.classes == [str(number) for number in np.unique(mask)]


def test_every_value_of_an_array_is_a_class(tmp_path):
    mask = smoothed(TWO * 255)
    assert len(load(tmp_path, [mask] * 2, ".npy").classes) == len(np.unique(mask))


def test_254_classes_are_the_limit(tmp_path):
    blocks = (ROWS // 4 * 24 + COLUMNS // 4).clip(0, 254).astype(np.uint8)
    assert len(load(tmp_path, [blocks] * 2, ignore_index=254).classes) == 254
    with pytest.raises(InputError, match=r"255 values .* the limit is 254"):
        load(tmp_path, [blocks] * 2)


SPECK = np.where((ROWS == 0) & (COLUMNS == 0), 2, TWO).astype(np.uint8)
STRIPES = (COLUMNS // 6).astype(np.uint8)


@pytest.mark.parametrize(
    ("masks", "changes", "note"),
    [
        ([TWO, THREE], {}, "only in the held-out masks: 2."),
        ([TWO, STRIPES], {}, f"held-out masks: {', '.join(map(str, range(2, 16)))}."),
        ([THREE, TWO], {}, "Not scored, being in no held-out mask: 2."),
        ([SPECK] * 2, {}, "values 2 form only thin lines or specks"),
        ([SPECK] * 2, {"max_side": 24}, "no pixel of the mask values 2;"),
        ([TWO, TWO * 255], {}, "Some masks hold 0 and 1, and others 0 and 255"),
        ([TWO] * 2, {"ignore_index": 9}, "No pixel has data.ignore_index=9"),
        ([painted(TWO, CLEAR, RED), painted(TWO, BLACK, RED)], {}, "transparent pixels count as 0"),
        ([palette_mask(TWO), Image.fromarray(TWO * 255).quantize(2)], {}, "share no one palette"),
    ],
)
def test_doubtful_values_are_named(tmp_path, masks, changes, note):
    assert note in load(tmp_path, masks, **changes).describe()


@pytest.mark.parametrize(
    ("mask", "suffix", "words"),
    [
        (THREE, ".jpg", r"0\.jpg is a lossy JPEG.*too close"),
        (THREE / 2, ".npy", r"0\.npy holds fractions"),
        (np.where(BOX, -3.4e38, TWO).astype(np.float32), ".tif", r"0\.tif holds -3\.4e\+38"),
        (np.stack([THREE, TWO], -1), ".npy", r"0\.npy is an array .* \(64, 96, 2\)"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, mask, suffix, words):
    with pytest.raises(InputError, match=words):
        load(tmp_path, [mask] * 2, suffix)


def test_accents_match_however_they_are_encoded(tmp_path):
    for name in ("größe1.png", "größe2.png"):
        save(tmp_path / "images" / unicodedata.normalize("NFD", name), TWO)
        save(tmp_path / "masks" / unicodedata.normalize("NFC", name), TWO)
    assert images.load(settings(tmp_path), 8).describe().startswith("2 images, 2 classes")


def test_unused_files_are_named(tmp_path):
    for name in ("masks/7.png", "labels/0.png"):
        save(tmp_path / name, TWO)
    for name in ("masks/9.nii", "README.md"):
        (tmp_path / name).write_text("stray")
    assert load(tmp_path, [TWO] * 2).folder_notes == [
        "1 masks have no image, and are not used: 7.png.",
        "Not read as images or masks: labels/0.png, masks/9.nii.",
    ]
