"""Generated data for both tasks. It never depends on a run's seed."""

import numpy as np
from numpy.typing import NDArray

from runner.tasks.builtin.data.dataset import FRAMES, Dataset, Split

SHAPES = ("background", "disc", "square", "bar")
MOTIONS = ("left", "right", "up", "down")


def shapes(train_items: int, test_items: int, side: int) -> Dataset:
    """Overlapping shapes in noise. Colour hints at a shape's class, but does not settle it."""
    return Dataset(
        _shape_images(train_items, side, np.random.default_rng(1)),
        _shape_images(test_items, side, np.random.default_rng(2)),
        SHAPES,
        "generated",
    )


def motions(train_items: int, test_items: int, side: int) -> Dataset:
    """A blob that drifts one way, through noise and past a blob that only jitters."""
    return Dataset(
        _motion_videos(train_items, side, np.random.default_rng(3)),
        _motion_videos(test_items, side, np.random.default_rng(4)),
        MOTIONS,
        "generated",
    )


def _to_bytes(values: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.asarray(np.clip(128 + 32 * values, 0, 255), np.uint8)


def _shape_images(items: int, side: int, rng: np.random.Generator) -> Split:
    y, x = (np.mgrid[:side, :side] + 0.5) / side
    images = np.empty((items, 3, side, side), np.uint8)
    masks = np.zeros((items, side, side), np.uint8)
    for item, mask in enumerate(masks):
        image = np.tile(rng.normal(0, 0.2, (3, 1, 1)), (1, side, side))
        for kind in rng.integers(1, len(SHAPES), 4):
            row, column = rng.uniform(0.1, 0.9, 2)
            radius, angle = rng.uniform(0.1, 0.22), rng.uniform(0, np.pi)
            along = np.abs((x - column) * np.cos(angle) + (y - row) * np.sin(angle)) / radius
            across = np.abs((y - row) * np.cos(angle) - (x - column) * np.sin(angle)) / radius
            inside = (
                np.hypot(along, across),
                np.maximum(along, across) / 0.9,
                np.maximum(along / 1.7, across / 0.45),
            )[kind - 1] < 1
            image[:, inside] = (np.eye(3)[kind - 1] + rng.normal(0, 0.3, 3))[:, None]
            mask[inside] = kind
        images[item] = _to_bytes(image + rng.normal(0, 0.7, image.shape))
    return Split.whole(images, masks)


def _motion_videos(items: int, side: int, rng: np.random.Generator) -> Split:
    grid = (np.arange(side) + 0.5) / side

    def blob(path: NDArray[np.float64]) -> NDArray[np.float64]:
        offset = (grid - path[:, :, None] + 0.5) % 1 - 0.5  # the picture wraps around
        profile = np.exp(-0.5 * (offset / 0.09) ** 2)
        return profile[:, 0, :, None] * profile[:, 1, None, :]

    labels = np.arange(items) % len(MOTIONS)
    videos = np.empty((items, 1, FRAMES, side, side), np.uint8)
    for item, label in enumerate(labels):
        angle = np.pi * (1, 0, -0.5, 0.5)[label] + rng.normal(0, 0.4)
        velocity = rng.uniform(0.025, 0.06) * np.array([np.sin(angle), np.cos(angle)])
        drifting = rng.uniform(0, 1, 2) + np.arange(FRAMES)[:, None] * velocity
        jittering = rng.uniform(0, 1, 2) + rng.normal(0, 0.02, (FRAMES, 2)).cumsum(0)
        noise = rng.normal(0, 0.4, (FRAMES, side, side))
        videos[item, 0] = _to_bytes(2 * (blob(drifting) + blob(jittering)) + noise)
    return Split.whole(videos, labels)
