"""A verdict on scores, together with how the outputs behind them differ."""

from dataclasses import replace

from ..outputs import wording
from ..outputs.figures import OutputChanges
from .comparison import Comparison, Verdict


def with_outputs(c: Comparison, outputs: OutputChanges) -> Comparison:
    caveat = wording.not_the_same(outputs) if c.verdict is Verdict.EQUIVALENT else None
    warnings = []
    if outputs.unmatched:
        warnings.append(
            f"{outputs.unmatched} inputs were given to one arm only, so their outputs are not "
            "compared."
        )
    return replace(
        c,
        outputs=outputs,
        predictions_changed=outputs.share_changed,
        caveats=(*c.caveats, *filter(None, [caveat])),
        warnings=(*c.warnings, *warnings),
    )
