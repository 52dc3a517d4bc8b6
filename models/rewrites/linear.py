"""A linear layer without a matrix product."""

from torch import Tensor


def by_hand(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` as a broadcast multiply and a sum."""
    output = (input.unsqueeze(-2) * weight).sum(-1)
    return output if bias is None else output + bias
