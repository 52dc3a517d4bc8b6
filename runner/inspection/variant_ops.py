"""`ops` for a variant: what each arm lowers to, and what a target cannot run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics.ops import Lowering, changes, lower
from runner.analysis.numerics.state import copy_module
from runner.analysis.numerics.target import Target
from runner.config.schema import Rewrite
from runner.inspection.inquiry import Inquiry
from runner.inspection.rewritten import Batch, Rewritten
from runner.swapping.firing import never_fired


def variant_ops(
    inquiry: Inquiry, models: tuple[nn.Module, nn.Module], batch: Batch
) -> dict[str, Any]:
    old = _lowered(models[0], inquiry.baseline, batch)
    unchanged = models[0] is models[1] and inquiry.baseline == inquiry.variant
    new = old if unchanged else _lowered(models[1], inquiry.variant, batch)
    return {
        "ops": {"baseline": old.core, "variant": new.core},
        **changes(old.core, new.core),
        "unsupported": _offenders(inquiry.target, new, inquiry, models[1], batch)
        if inquiry.target
        else None,
    }


def _lowered(model: nn.Module, rewrites: Sequence[Rewrite], batch: Batch) -> Lowering:
    rewritten = Rewritten(model, rewrites).eval()
    args, kwargs = copy_module(batch)
    with torch.no_grad():
        rewritten(*args, **kwargs)
    if reason := never_fired(rewritten.swaps.fired, rewritten.swaps.missed):
        raise NotApplicableError(reason)
    return lower(rewritten, *batch, prefix="model")


def _offenders(
    target: Target, lowering: Lowering, inquiry: Inquiry, model: nn.Module, batch: Batch
) -> list[dict[str, Any]]:
    """Each with the variants that, used with this one, remove it, and the offenders they bring."""
    offenders, left = target.offenders(lowering), {}
    for name, rewrites in inquiry.remedies.items() if offenders else ():
        others = [r for r in inquiry.variant if r.target not in {new.target for new in rewrites}]
        try:
            left[name] = target.offenders(_lowered(model, (*rewrites, *others), batch))
        except InputError:
            continue  # it does not apply to this model
    return [
        {
            "op": op,
            "modules": places,
            "at_the_price_of": {
                name: sorted(ops.keys() - offenders.keys())
                for name, ops in left.items()
                if op not in ops and ops.keys() - offenders.keys()
            },
            "removed_by": [name for name, ops in left.items() if op not in ops],
            "reduced_by": [
                n for n, ops in left.items() if 0 < ops.get(op, Counter()).total() < places.total()
            ],
        }
        for op, places in offenders.items()
    ]
