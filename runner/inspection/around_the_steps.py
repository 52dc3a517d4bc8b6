"""What lies before and after two runs' steps: the seeds that they set, and the scores they print.

Both runs are seeded alike and only their models are compared, so either can make the scores differ
while every step agrees.
"""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError
from runner.analysis.logs.choosing import ReportedScore
from runner.analysis.logs.history import ScoreQuery
from runner.analysis.logs.reading import printed_score
from runner.analysis.numerics.difference import Difference, Kind
from runner.analysis.numerics.steps import Ledger, Stage, StepDifference
from runner.analysis.report.step_wording import against
from runner.store.files import end_of_text

_BYTES_READ, _FAR_APART = 1 << 20, 0.05


def with_the_seeds(found: Difference, ledger: Ledger) -> Difference:
    if not ledger.seeds or not ledger.steps:
        return found
    old, new = ledger.seeds
    if old is None and new is None:
        neither = (
            "Neither run calls torch.manual_seed, so seedtrial gave both the same seed. On their "
            "own they may differ on every run."
        )
        return replace(found, provisos=(*found.provisos, neither))
    if old is None or new is None:
        side = "baseline" if old is None else "variant"
        why = f"the {side}'s own random numbers: it never calls torch.manual_seed"
        advice = (
            f"Only the {side} sets no seed, so seedtrial gave it one. Seed it, and compare again."
        )
        found = replace(found, notes=(advice, *found.notes))
        return found if found.differences else found.covering(Coverage(unseen=(why,)))
    if old != new and found.differences:
        return replace(found, notes=(f"The seed is {against(new, old)}.", *found.notes))
    return found


def with_the_scores(found: Difference, ledger: Ledger, logs: Path, query: ScoreQuery) -> Difference:
    """The score is the one that `query` names, or else an accuracy."""
    named = [query] if query.metric or query.pattern else map(ScoreQuery, ("accuracy", "acc"))
    scores = next(filter(None, (_scores(logs, one) for one in named)), None)
    if not (scores and ledger.is_whole):
        return found
    found = replace(found, metric=scores[0].metric)
    old, new = (score.metrics[score.metric] for score in scores)
    rounding = max(score.precision for score in scores)
    low, high = sorted((old, new))
    is_in_percent = math.isclose(100 * low, high, rel_tol=0.01)
    if found.differences or is_in_percent or math.isclose(old, new, rel_tol=1e-5, abs_tol=rounding):
        return found
    printed = f"printed {found.metric} is {against(new, old)}"
    if found.meets(Kind.IDENTICAL) and not ledger.notes and not math.isnan(old):
        cause = f"The models agree bit for bit, but the {printed}. Look at the scoring code."
        one = StepDifference(ledger.steps, Stage.EVALUATION, None, None, cause)
        return replace(found, kind=Kind.DIFFERENT, cause=str(one), differences=(one,))
    if abs(new - old) > _FAR_APART * abs(old):
        proviso = f"But the {printed}, so look at the scoring code."
        return replace(found, provisos=(*found.provisos, proviso))
    return found


def _scores(logs: Path, query: ScoreQuery) -> list[ReportedScore]:
    """The baseline's and the variant's, or none."""
    with suppress(InputError, OSError):
        return [
            printed_score(end_of_text(logs / f"{side}.log", _BYTES_READ), query)
            for side in ("baseline", "variant")
        ]
    return []
