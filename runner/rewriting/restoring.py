"""Loading weights that were trained under other rewrites, which may rename or reshape them."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError, listed
from runner.analysis.numerics.state import copy_module
from runner.rewriting.resolved import swaps_a_module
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
    """`model`, which has no rewrite yet, with the `wanted` module swaps and the weights."""
    old, new = (list(filter(swaps_a_module, rewrites)) for rewrites in (trained_with, wanted))
    same = itertools.takewhile(lambda both: both[0] == both[1], zip(old, new, strict=False))
    shared = len(list(same))
    model = Swaps(old[:shared]).adopt(model)
    restored, unmatched = _undo(old[shared:], model, weights) if old[shared:] else (weights, [])
    load(model, restored)
    model = Swaps(new[shared:]).adopt(model)
    if unmatched:
        # Both arms' rewrites may keep such weights under names of their own. Then those decide.
        state, added = model.state_dict(), {n: weights[n] for n in unmatched if n in weights}
        alike = {n: t.shape for n, t in state.items()} == {n: t.shape for n, t in weights.items()}
        if not alike or added.keys() & restored.keys():
            raise InputError(
                f"The weights trained under {listed([str(r) for r in old[shared:]], 3)} cannot be "
                f"carried over to this variant ({listed(unmatched, 4)}): that rewrite does more "
                "than move the model's own weights. Begin the variant with the baseline's module "
                "rewrites, in their order, or use apply=training."
            )
        model.load_state_dict(added, strict=False)
    return model


def _undo(
    rewrites: Sequence[Rewrite], model: nn.Module, trained: Weights
) -> tuple[Weights, list[str]]:
    """Label each number of the model, see where the rewrites put it, and fetch it from there.

    Returns the model's weights, and the names on either side that have no counterpart.
    """
    trained = {name: tensor.cpu() for name, tensor in trained.items()}
    labelled = copy_module(model)
    own = {n: t for n, t in labelled.state_dict().items() if t.dtype == torch.float32}
    count = 0
    for tensor in own.values():
        labels = torch.arange(tensor.numel(), dtype=torch.int32) + (_FIRST_LABEL + count)
        tensor.copy_(labels.view(torch.float32).view(tensor.shape))
        count += tensor.numel()
    positions = {name: _positions(tensor) for name, tensor in own.items()}

    values, found = torch.zeros(count), torch.zeros(count, dtype=torch.bool)
    copied = set()
    for name, tensor in Swaps(rewrites).adopt(labelled).state_dict().items():
        if tensor.dtype == torch.float32 and name in trained:
            at = _positions(tensor)
            if at.shape == trained[name].shape and ((at >= 0) & (at < count)).all():
                values[at], found[at] = trained[name], True
                copied.add(name)
    restored = {n: t if n in own else trained.get(n, t) for n, t in model.state_dict().items()}
    restored |= {name: values[at] for name, at in positions.items() if found[at].all()}
    unmatched = [name for name, at in positions.items() if not found[at].all()]

    # The proof: the rewrites, made on the restored model, give the trained numbers back.
    again = copy_module(model)
    again.load_state_dict(restored)
    remade = Swaps(rewrites).adopt(again).state_dict()
    for name, tensor in trained.items():
        traced = name in copied or (name in restored and name in remade and name not in own)
        equal = traced and torch.allclose(remade[name], tensor, 0, 0, equal_nan=True)
        if not equal and tensor.is_floating_point():
            unmatched.append(name)
    return restored, unmatched


def _positions(labelled: Tensor) -> Tensor:
    return labelled.contiguous().view(torch.int32).long() - _FIRST_LABEL
