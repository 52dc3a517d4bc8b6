"""Faults that one call on the initial weights hides: stale caches, fast paths and the like."""

from dataclasses import replace
from typing import Any

import torch

from . import causes, probes
from .call import Call
from .difference import Difference, Kind, after_comma
from .observe import BUFFER, GRADIENT
from .pair import Case, Pair


def with_trained_weights(pair: Pair, call: Call) -> Difference | None:
    """A weight that starts at zero, as LoRA's does, hides all that it multiplies."""
    if call.gradients == "none" or not _have_the_same_weights(pair):
        return None
    if not (case := _apart(pair, call, scenario="trained")):
        return None
    cause = f"Once weights that start at zero have moved, {after_comma(causes.explain(case))}"
    return Difference(Kind.DIFFERENT, cause)


def without_gradients(pair: Pair, call: Call) -> Difference | None:
    """A side may take a faster path when it is only evaluated."""
    if call.gradients == "none" or not (case := _apart(pair, call, gradients="none")):
        return None
    cause = f"Without gradients (as under no_grad) only, {after_comma(causes.explain(case))}"
    return Difference(Kind.DIFFERENT, cause)


def after_an_update(pair: Pair, call: Call) -> Difference | None:
    """What a side has worked out from its weights, and kept, goes stale when they are trained."""
    has_weights = any(pair.state) or not all(call.data)
    if not (has_weights and _have_the_same_weights(pair)):
        return None
    if not (case := _apart(pair, call, scenario="updated", gradients="none")):
        return None
    return Difference(
        Kind.DIFFERENT,
        "They agree until the weights are updated, but a side keeps something made from the old "
        f"ones. In the next call, {after_comma(causes.describe(case))}",
    )


def among_other_calls(pair: Pair, call: Call) -> Difference | None:
    if not (case := _apart(pair, call, scenario="repeated")):
        return None
    cause = after_comma(causes.explain(case))
    if all(name.startswith(BUFFER) for name in case.apart):
        return Difference(Kind.DIFFERENT, f"After several calls, {cause}")
    return Difference(
        Kind.EDGE,
        "They agree on one call, but a side keeps something from call to call: with other calls "
        f"before it and before its backward pass, {cause}",
    )


def second_derivative(pair: Pair, call: Call) -> str | None:
    """Completes "... , but", if the two differ."""
    if call.gradients == "none" or not (case := _apart(pair, call, scenario="twice")):
        return None
    return (
        f"the second derivative (create_graph=True) differs, in the {case.apart[0]}. A backward "
        "pass may use a value that was saved without its graph."
    )


def _have_the_same_weights(pair: Pair) -> bool:
    old, new = ({GRADIENT + name for name in weights} for weights in pair.weights)
    return old == new and all(pair.matching_names.get(name) == name for name in old)


def _apart(pair: Pair, call: Call, **changes: Any) -> Case | None:
    """The call with these changes, if they make the sides differ."""
    noisy = probes.generic(call)
    case = Case(pair, replace(noisy, **changes))
    both = case.native
    if not both.ran or both.mismatch or both.equal or any(side.random for side in both.sides):
        return None
    if not all(torch.isfinite(old).all() for old, _ in both.values.values()):
        return None
    # Noise on the inputs may itself have found an edge, which the probes explain better.
    return case if case.apart and not Case(pair, noisy).apart else None
