"""Answering an inquiry about models that are at hand."""

import json
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from runner.inspection.inquiry import Inquiry
from runner.inspection.rewritten import Batch
from runner.inspection.variant_diff import variant_diff
from runner.inspection.variant_ops import variant_ops


def inspect_models(
    inquiry: Inquiry, models: tuple[nn.Module, nn.Module], batch: Batch
) -> dict[str, Any]:
    """The answer, as plain JSON values."""
    batch = tree_map_only(Tensor, Tensor.detach, batch)
    if inquiry.kind == "diff":
        found = variant_diff(inquiry, models, batch).to_dict()
    else:
        found = variant_ops(inquiry, models, batch)
    answer: dict[str, Any] = json.loads(json.dumps(found))
    return answer
