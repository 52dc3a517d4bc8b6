"""Sums of products, as matrix products or as two-dimensional convolutions."""

import functools
import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = int | Sequence[int]


def einsum(equation: Any, *operands: Any) -> Any:
    """Pair by pair, from the left. An operand that repeats an index is left alone."""
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    if not isinstance(equation, str):
        return NotImplemented
    terms, wanted = _indices(equation.replace(" ", ""), tensors)
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    x, own = tensors[0], terms[0]
    for number in range(1, len(terms)):
        x, own = _contracted(
            x, own, tensors[number], terms[number], wanted + "".join(terms[number + 1 :])
        )
    x, own = _summed(x, own, wanted)
    return x.permute([own.index(index) for index in wanted])


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Its cost grows as the square of the length."""
    x = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    if not x.ndim:
        return x
    places = torch.arange(x.shape[dim], device=x.device)
    x, earlier = x.movedim(dim, -1), (places[:, None] <= places).to(x.dtype)
    sums = x @ earlier if x.is_floating_point() else (x[..., None] * earlier).sum(-2, dtype=x.dtype)
    return sums.movedim(-1, dim)


def linear_as_conv2d(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    pixels = F.conv2d(input.reshape(-1, weight.shape[1], 1, 1), weight[:, :, None, None], bias)
    return pixels.reshape(*input.shape[:-1], weight.shape[0])


def conv1d_as_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    pads = padding if isinstance(padding, str) else (0, *_each(padding, 1))
    steps, gaps = (1, *_each(stride, 1)), (1, *_each(dilation, 1))
    return F.conv2d(
        input.unsqueeze(-2), weight.unsqueeze(-2), bias, steps, pads, gaps, groups
    ).squeeze(-2)


def conv3d_as_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """One convolution for each depth of the kernel, with the frames in the batch."""
    if input.ndim != 5:
        return NotImplemented
    (step, *steps), (gap, *gaps) = _each(stride, 3), _each(dilation, 3)
    span, pads = gap * (weight.shape[2] - 1), padding
    before = after = 0
    if padding == "same":
        before, after = span // 2, span - span // 2
    elif not isinstance(padding, str):
        before, *pads = _each(padding, 3)
        after = before
    frames = (F.pad(input, (0, 0, 0, 0, before, after)) if after else input).transpose(1, 2)
    reach, parts = frames.shape[1] - span, []
    for depth in range(weight.shape[2]):
        taken = frames[:, depth * gap : depth * gap + reach : step].flatten(0, 1)
        parts.append(
            F.conv2d(taken, weight[:, :, depth], None if depth else bias, steps, pads, gaps, groups)
        )
    return functools.reduce(torch.add, parts).unflatten(0, (input.shape[0], -1)).transpose(1, 2)


def _each(value: Sizes, axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (axes // len(values))


def _indices(equation: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """Each operand's and the result's, with letters in place of any ellipsis."""
    left, arrow, wanted = equation.partition("->")
    terms = left.split(",")
    counts = [x.ndim - len(term.replace("...", "")) for x, term in zip(tensors, terms, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[
        : max(counts)
    ]
    if not arrow:
        once = (
            letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha()
        )
        wanted = "..." + "".join(sorted(once))
    named = [
        term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, counts, strict=True)
    ]
    return named, wanted.replace("...", spare)


def _summed(x: Tensor, own: str, kept: str) -> tuple[Tensor, str]:
    axes = [axis for axis, index in enumerate(own) if index not in kept]
    return x.sum(axes) if axes else x, "".join(index for index in own if index in kept)


def _contracted(a: Tensor, left: str, b: Tensor, right: str, kept: str) -> tuple[Tensor, str]:
    (a, left), (b, right) = _summed(a, left, right + kept), _summed(b, right, left + kept)
    batch, inner = ([i for i in left if i in right and (i in kept) == k] for k in (True, False))
    rows, columns = [i for i in left if i not in right], [i for i in right if i not in left]
    sizes = dict(zip(left, a.shape, strict=True))
    sizes |= {i: n for i, n in zip(right, b.shape, strict=True) if sizes.get(i, 1) == 1}

    def matrices(x: Tensor, own: str, *groups: list[str]) -> Tensor:
        order = [index for group in groups for index in group]
        x = x.permute([own.index(index) for index in order]).expand([sizes[i] for i in order])
        return x.reshape([math.prod(sizes[index] for index in group) for group in groups])

    product = matrices(a, left, batch, rows, inner) @ matrices(b, right, batch, inner, columns)
    result = "".join(batch + rows + columns)
    return product.reshape([sizes[index] for index in result]), result
