"""Scores from predicted and true classes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from runner.tasks.builtin.data.dataset import VOID

BOUNDARY_TOLERANCE_PIXELS = 2


def classification(batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    correct = torch.cat([predicted == true for predicted, true in batches])
    return {"accuracy": int(correct.sum()) / len(correct)}


def segmentation(batches: Iterable[tuple[Tensor, Tensor]], classes: int) -> dict[str, float]:
    """Scores over all pixels that are not void, from batches of (N, H, W) class maps.

    Mean IoU averages over the classes that the true masks contain. The boundary score is the F1
    of the pixels on a class boundary, where one within two pixels counts as found.
    """
    counts = sum(_counts(predicted, true, classes) for predicted, true in batches)
    assert isinstance(counts, Tensor)
    counts = counts.double().cpu()
    confusion = counts[:-4].view(classes, classes)
    hits, truths = confusion.diag(), confusion.sum(1)
    iou = hits / (truths + confusion.sum(0) - hits)
    right, drawn, found, wanted = counts[-4:].tolist()
    precision, recall = right / drawn if drawn else 1.0, found / wanted if wanted else 1.0
    return {
        "miou": float(iou[truths > 0].mean()),
        "pixel_accuracy": float(hits.sum() / truths.sum()),
        "boundary_f1": 2 * precision * recall / (precision + recall or 1),
    }


def _counts(predicted: Tensor, true: Tensor, classes: int) -> Tensor:
    """The flat confusion matrix, and then four counts of boundary pixels."""
    valid = true != VOID
    cells = torch.where(valid, true.long() * classes + predicted, classes**2)
    confusion = torch.bincount(cells.flatten(), minlength=classes**2 + 1)[:-1]
    drawn, wanted = _boundary(predicted, valid), _boundary(true, valid)
    # Void often lines an object's edge, where a predicted boundary is neither right nor wrong.
    judged = drawn & ~_widen(~valid)
    masks = judged & _widen(wanted), judged, wanted & _widen(drawn), wanted
    return torch.cat([confusion, torch.stack([mask.count_nonzero() for mask in masks])])


def _boundary(labels: Tensor, valid: Tensor) -> Tensor:
    edge = torch.zeros_like(valid)
    edge[:, :-1] |= (labels[:, :-1] != labels[:, 1:]) & valid[:, :-1] & valid[:, 1:]
    edge[..., :-1] |= (labels[..., :-1] != labels[..., 1:]) & valid[..., :-1] & valid[..., 1:]
    return edge


def _widen(mask: Tensor) -> Tensor:
    for _ in range(BOUNDARY_TOLERANCE_PIXELS):
        for axis in (1, 2):
            wider, length = mask.clone(), mask.shape[axis] - 1
            wider.narrow(axis, 0, length).logical_or_(mask.narrow(axis, 1, length))
            wider.narrow(axis, 1, length).logical_or_(mask.narrow(axis, 0, length))
            mask = wider
    return mask
