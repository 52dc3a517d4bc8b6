"""The functions by which one op reaches a `TorchFunctionMode`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Function = Callable[..., Any]

# `torch.nn.functional` shares these ops with `torch` under the same leading arguments. Others,
# such as batch_norm, share only the name.
_ALSO_FUNCTIONAL = (
    "relu", "relu_", "selu", "celu", "prelu", "hardshrink", "sigmoid", "tanh", "softmax",
    "log_softmax", "pixel_shuffle", "pixel_unshuffle", "cosine_similarity",
)  # fmt: skip
_SYNONYMS = (
    ("add", "__add__"),
    ("sub", "subtract", "__sub__"),
    ("mul", "multiply", "__mul__"),
    ("div", "divide", "true_divide", "__truediv__"),
    ("pow", "__pow__"),
    ("matmul", "__matmul__"),
    ("neg", "negative", "__neg__"),
    ("abs", "absolute", "__abs__"),
    ("clamp", "clip"),
    ("cat", "concat", "concatenate"),
    ("sigmoid", "expit"),
)
_METHOD_TAKES_OTHER_ARGUMENTS = ("where", "reshape", "permute", "flip", "tile", "split")

# Kernels that compute an op inside themselves, where no swap can reach it.
_FUSED = {
    "scaled_dot_product_attention": ("softmax", "matmul", "bmm", "dropout"),
    "lstm": ("linear", "sigmoid", "tanh"),
    "lstm_cell": ("linear", "sigmoid", "tanh"),
    "gru": ("linear", "sigmoid", "tanh"),
    "gru_cell": ("linear", "sigmoid", "tanh"),
    "rnn_tanh": ("linear", "tanh"),
    "rnn_relu": ("linear", "relu"),
}
# Functions that compute the same op from other arguments, so one replacement cannot serve both.
_RELATIVES = {"norm": (torch.norm, torch.Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm)}


def spellings(function: Function) -> set[Function]:
    """`function`, and the others that do the same with the same arguments: `x.norm`, `a / b`."""
    name = getattr(function, "__name__", "").removeprefix("special_")
    names = next((group for group in _SYNONYMS if name in group), (name,))
    spaces: list[Any] = [torch, torch.special]
    spaces += [] if name in _METHOD_TAKES_OTHER_ARGUMENTS else [torch.Tensor]
    spaces += [F] if names[0] in _ALSO_FUNCTIONAL else []
    family = {getattr(space, n) for space in spaces for n in names if hasattr(space, n)}
    return set(filter(callable, family)) if function in family else {function}


def in_place_spellings(function: Function) -> set[Function]:
    """Those that write the same result into their first argument: `x.relu_()`, `a += b`."""
    name = getattr(function, "__name__", "").removeprefix("special_")
    names = next((group for group in _SYNONYMS if name in group), (name,))
    writing = [f"__i{n[2:]}" if n.startswith("__") else f"{n}_" for n in names]
    writing += ["__idiv__"] if "div" in names else []
    spaces = [s for s in (torch, torch.Tensor, F) if getattr(s, name, None) in spellings(function)]
    return {getattr(space, n) for space in spaces for n in writing if hasattr(space, n)}


def out_of_reach(function: Function) -> set[Function]:
    """The functions that also compute this op, and that its swap leaves as they are."""
    name = getattr(function, "__name__", "")
    found = {
        getattr(F, kernel, None) or getattr(torch, kernel)
        for kernel, inside in _FUSED.items()
        if name in inside
    }
    found.update(*(group for group in _RELATIVES.values() if function in group))
    for space in (torch, torch.Tensor):
        if name in _METHOD_TAKES_OTHER_ARGUMENTS and hasattr(space, name):
            found.add(getattr(space, name))
    return found - spellings(function)
