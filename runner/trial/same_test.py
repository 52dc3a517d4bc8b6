"""Checking that arms with other code or other arguments were scored on the same items."""

from collections.abc import Sequence
from dataclasses import replace
from zipfile import BadZipFile

from runner.analysis.coverage import Coverage
from runner.analysis.outputs.scored_items import ItemGroup, read_groups
from runner.analysis.statistics.comparison import Comparison
from runner.analysis.statistics.same_items import ItemMatch, Sameness, match_items
from runner.store.results import SCORED_ITEMS, Result, Results, Status
from runner.tasks.interface import PairedRuns


def item_match(runs: PairedRuns, repeats: Sequence[Result], stored: Results) -> ItemMatch | None:
    """On the first seed that both arms finished. `repeats` are the baseline's on other seeds."""

    def groups(result: Result) -> list[ItemGroup]:
        try:
            return read_groups([stored.attachments(result.id) / SCORED_ITEMS])
        except (OSError, BadZipFile):  # it evaluated nothing that could be seen
            return []

    seeds = zip(runs.baseline, runs.variant, strict=True)
    finished = [seed for seed in seeds if all(r.status is Status.FINISHED for r in seed)]
    if not finished:
        return None
    (old, new), others = finished[0], [*(old for old, _ in finished[1:]), *repeats]
    again, same_code = groups(others[0]) if others else (), not runs.arms[0].needs.source
    found = match_items(groups(old), groups(new), again, same_code=same_code)
    deployed = new.outputs and new.outputs.deployed  # its whole inputs were compared
    if deployed and deployed.same_items and found.kind is Sameness.UNKNOWN and not found.pooled:
        return replace(found, kind=Sameness.PREPARED_OTHERWISE, in_order=True)
    return found


def with_item_match(c: Comparison, found: ItemMatch, *, required: bool) -> Comparison:
    old, new = found.counts
    counts = f"{old:,} and {new:,}, of which {found.shared or 'none'} are the same"
    if found.kind is Sameness.SAME:
        return c.covering(Coverage((f"the same {old:,} inputs in both arms' evaluations",)))
    if found.kind is Sameness.PREPARED_OTHERWISE:
        return c.covering(Coverage(("the same test items in both arms, preprocessed differently",)))
    if found.kind is Sameness.UNKNOWN:
        why = (
            f"their inputs differ ({counts}), as they would with a sampled validation, a new "
            "tokenizer, or another test set"
            if old
            else "no evaluation of a torch module was seen in one of them"
        )
        if found.pooled:
            why = "one evaluates a further set, or the same sets in another order"
        doubt = f"It cannot be told whether the arms were scored on the same items: {why}."
        return c.warned(doubt) if required else c
    others = f"The arms were scored on different items ({counts})"
    if not required:
        return replace(c, caveats=(*c.caveats, f"{others}, as task.same_items=false allows."))
    c = replace(c, coverage=c.coverage + Coverage(unseen=("the baseline's items, in the variant",)))
    return c.withheld(
        f"{others}, so the gap may come from the items alone. If that is meant, set "
        "task.same_items=false."
    )
