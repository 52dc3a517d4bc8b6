"""Faults that one call on the first weights hides: in later calls, or in a second derivative."""

from dataclasses import replace

import torch

from . import causes, probes
from .call import Call
from .difference import Difference, Kind, after_comma
from .observe import BUFFER, GRADIENT
from .pair import Case, Pair


def with_trained_weights(pair: Pair, call: Call) -> Difference | None:
    """A weight that starts at zero, as LoRA's does, hides all that it multiplies."""
    old, new = ({n for n in state if n.startswith(GRADIENT)} for state in pair.state)
    same_weights = old == new and all(pair.matching_names.get(name) == name for name in old)
    if call.gradients == "none" or not same_weights:
        return None
    if not (case := _apart(pair, replace(call, situation="trained"))):
        return None
    cause = f"Once weights that start at zero have moved, {after_comma(causes.explain(case))}"
    return Difference(Kind.DIFFERENT, cause)


def among_other_calls(pair: Pair, call: Call) -> Difference | None:
    if not (case := _apart(pair, replace(call, situation="repeated"))):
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
    if call.gradients == "none" or not (case := _apart(pair, replace(call, situation="twice"))):
        return None
    return (
        f"the second derivative (create_graph=True) differs, in the {case.apart[0]}. A backward "
        "pass may use a value that was saved without its graph."
    )


def _apart(pair: Pair, call: Call) -> Case | None:
    case = Case(pair, probes.generic(call))
    both = case.native
    if not both.ran or both.mismatch or both.equal or any(side.random for side in both.sides):
        return None
    if not all(torch.isfinite(old).all() for old, _ in both.values.values()):
        return None
    # Noise on the inputs may itself have found an edge, which the probes explain better.
    return case if case.apart and not Case(pair, replace(case.call, situation=None)).apart else None
