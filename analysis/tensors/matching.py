"""Which weight or buffer of one model is which of another's."""

from collections.abc import Mapping

from torch import Tensor

from .values import dense, same_values

Tensors = Mapping[str, Tensor]


def match_by_value(own: Tensors, others: Tensors) -> dict[str, str]:
    """Those with equal values: under one name if they can be, and else under any."""
    matches = {n: n for n in own if n in others and same_values(own[n], others[n])}
    for name in [name for name in own if name not in matches]:
        free = (other for other in others if other not in matches.values())
        alike = [other for other in free if same_values(own[name], others[other])]
        same_role = [other for other in alike if other.split(".")[-1] == name.split(".")[-1]]
        # Gains all start at one: several equal ones are matched only by their name and order.
        if same_role or (len(alike) == 1 and dense(own[name]).unique().numel() > 1):
            matches[name] = (same_role or alike)[0]
    return matches
