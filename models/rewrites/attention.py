"""Fused attention as two matrix products and a softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor


def by_matmul(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gives zeros, as it does in the fused op."""
    if enable_gqa:
        key, value = (_repeated(x, query.shape[-3]) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    lowest, visible = torch.finfo(scores.dtype).min, attn_mask
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        scores, visible = scores + attn_mask.to(scores.dtype), attn_mask > -torch.inf
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        earlier = columns <= rows[:, None]
        visible = earlier if visible is None else visible & earlier
    if visible is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.where(visible, scores, lowest).softmax(-1)
        weights = weights if attn_mask is None else torch.where(visible, weights, 0)
    return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value


def _repeated(x: Tensor, heads: int) -> Tensor:
    """Each shared head in turn, as `repeat_interleave` does."""
    *batch, shared, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, shared, heads // shared, length, width).flatten(-4, -3)
