"""Loading weights that were trained under other rewrites, which may rename or reshape them."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError, listed
from runner.analysis.numerics.state import copy_module
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps

Weights = Mapping[str, Tensor]
_FIRST_LABEL = 1 << 28  # read as float32, labels from here on are ordinary numbers far below 1


def load_trained(
    model: nn.Module,
    weights: Weights,
    trained_with: Sequence[Rewrite],
    wanted: Sequence[Rewrite],
    load: Callable[[nn.Module, Weights], None],
) -> nn.Module:
    """`model`, which has no rewrite yet, with the weights and ready for the `wanted` rewrites.

    The module swaps that both lists begin with are made here. The others of
    `trained_with` are undone.
    """
    old, new = ([r for r in rewrites if r.module] for rewrites in (trained_with, wanted))
    same = itertools.takewhile(lambda both: both[0] == both[1], zip(old, new, strict=False))
    shared = len(list(same))
    model = Swaps(old[:shared]).adopt(model)
    if undone := old[shared:]:
        weights = _without(undone, model, weights, keep_all=any(r in new for r in undone))
    load(model, weights)
    return model


def _without(
    rewrites: Sequence[Rewrite], model: nn.Module, trained: Weights, *, keep_all: bool
) -> Weights:
    """Label each number of the model, see where the rewrites put it, and fetch it from there.

    Weights that the rewrites added are dropped, which `keep_all` forbids.
    """
    trained = {name: tensor.cpu() for name, tensor in trained.items()}
    labelled = copy_module(model)
    own = {n: t for n, t in labelled.state_dict().items() if t.dtype == torch.float32}
    count = 0
    for tensor in own.values():
        labels = torch.arange(tensor.numel(), dtype=torch.int32) + (_FIRST_LABEL + count)
        tensor.copy_(labels.view(torch.float32).view(tensor.shape))
        count += tensor.numel()
    positions = {name: _positions(tensor).clone() for name, tensor in own.items()}

    values, found = torch.zeros(count), torch.zeros(count, dtype=torch.bool)
    copied, added = [], []
    for name, tensor in Swaps(rewrites).adopt(labelled).state_dict().items():
        if tensor.dtype == torch.float32 and name in trained:
            at = _positions(tensor)
            if at.shape == trained[name].shape and ((at >= 0) & (at < count)).all():
                values[at], found[at] = trained[name], True
                copied.append(name)
            else:
                added.append(name)
    restored = {name: trained.get(name, tensor) for name, tensor in model.state_dict().items()}
    restored |= {name: values[at] for name, at in positions.items()}

    # The proof: the rewrites, made on the restored model, give the trained numbers back.
    again = copy_module(model)
    again.load_state_dict(restored)
    remade = Swaps(rewrites).adopt(again).state_dict()
    lost = [name for name, at in positions.items() if not found[at].all()]
    lost += [n for n in copied if not torch.allclose(remade[n], trained[n], 0, 0, equal_nan=True)]
    unlabelled = (n for n, t in restored.items() if t.is_floating_point() and n not in own)
    lost += [name for name in unlabelled if name not in trained]
    if lost := lost + (added if keep_all else []):
        raise InputError(
            f"The weights trained under {listed([str(r) for r in rewrites], 3)} cannot be carried "
            f"over to this variant ({listed(lost, 4)}): that rewrite does more than move the "
            "model's own weights. Begin the variant with the baseline's module rewrites, in their "
            "order, or use apply=training."
        )
    return restored


def _positions(labelled: Tensor) -> Tensor:
    return labelled.contiguous().view(torch.int32).long() - _FIRST_LABEL
