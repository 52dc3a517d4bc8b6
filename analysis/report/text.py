"""Findings for a terminal, and for a pull request."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..numerics import wording as diff_wording
from ..numerics.difference import Difference
from ..statistics import wording
from ..statistics.comparison import Comparison, Requirement
from .findings import Findings
from .next_step import NextStep

COLOURS = {
    "worse": "#b3261e",
    "better": "#1b6e3c",
    "equivalent": "#1f5fa8",
    "inconclusive": "#6b6b6b",
}
_MEANINGS = {
    "worse": "scores worse than {baseline}, by more than chance explains",
    "better": "scores better than {baseline}, by more than chance explains",
    "equivalent": "scores as well as {baseline}, to within {margin}",
    "inconclusive": "cannot yet be called worse than, better than or the same as {baseline}",
}
_ON_ONE_SET = {
    "worse": "scores worse than {baseline} on this test set",
    "better": "scores better than {baseline} on this test set",
    "equivalent": "scores as well as {baseline} on this test set, to within {margin}",
}


def headline(findings: Findings) -> str:
    """The answer in one sentence with no statistics in it."""
    refused = f" There is no verdict on {', '.join(findings.refused)}." if findings.refused else ""
    return _on_the_comparisons(findings) + refused


def _on_the_comparisons(findings: Findings) -> str:
    partial = "Partial result: " if findings.partial else ""
    if len(findings.comparisons) > 1:
        counts = Counter(comparison.verdict.value for comparison in findings.comparisons)
        parts = [
            f"{n} {'is' if n == 1 else 'are'} {counts_of}" for counts_of, n in counts.most_common()
        ]
        return (
            f"{partial}{'of' if partial else 'Of'} {counts.total()} comparisons, "
            f"{', '.join(parts)}."
        )
    [c] = findings.comparisons
    margin = "the usual spread between seeds" if c.margin_is_default else f"{c.margin:g}"
    meanings = _MEANINGS | _ON_ONE_SET if c.is_of_one_set else _MEANINGS
    meaning = meanings[c.verdict].format(baseline=c.labels.baseline, margin=margin)
    side = "lower" if c.lower_is_better else "higher"
    guess = f", if {side} is better" if c.guessed_direction else ""
    return f"{partial}{c.labels.variant} {meaning}{guess}."


def as_text(
    findings: Findings, requirement: Requirement | None, max_changed: float | None = None
) -> str:
    lines, shared = [], shared_notes(findings)
    for c, diff in ((found.comparison, found.diff) for found in findings.evidence):
        lines += [
            "",
            f"{label(c)}: {c.verdict}{' (partial)' if c.missing_runs else ''}",
            f"  {c}",
        ]
        lines += [f"  Warning: {warning}" for warning in c.warnings]
        lines += [f"  {line}" for line in _what_changed(diff)]
        left_out = {*shared, *wording.fine_print(c)}
        lines += [f"  {note}" for note in c.notes if note not in left_out]
    for name, why in findings.refused.items():
        lines += ["", f"{name}: no verdict", f"  {why}"]
    if len(findings.comparisons) > 1:
        lines += ["", headline(findings), *shared]
    if requirement:
        unmet = [label(c) for c in findings.comparisons if not c.meets(requirement)]
        unmet += findings.refused
        outcome = f"not met by {'; '.join(unmet)}" if unmet else "met"
        guesses = {wording.guess(c): None for c in findings.comparisons if c.guessed_direction}
        lines += ["", f"require={requirement} is {', '.join([outcome, *guesses])}."]
        if any(c.is_of_one_set for c in findings.comparisons):
            lines[-1] += " That is for this test set alone, with no interval: task.items gives one."
    if max_changed is not None:
        unmet = [_changed(c) for c in findings.comparisons if not c.changes_at_most(max_changed)]
        unmet += findings.refused
        outcome = f"not met by {'; '.join(unmet)}" if unmet else "met"
        lines += [*([] if requirement else [""]), f"max_changed={max_changed:g} is {outcome}."]
    return "\n".join(lines[1:])


def _what_changed(diff: Difference | None) -> list[str]:
    """What a reader of the verdict must know of the diff."""
    if not diff:
        return []
    if diff.steps_compared is not None and diff.differences:
        return [f"First difference: {diff.differences[0]}"]
    if diff.steps_compared is not None:
        return [f"Compared step by step on one seed: {diff_wording.headline(diff)}"]
    lines = [f"Hazard: {hazard}" for hazard in diff.hazards[:1]]
    if not diff.within("rounding"):
        some = " on some inputs" if diff.kind == "edge" else ""
        lines.insert(0, f"The variant computes another function{some}. {diff.cause}")
    return list(map(diff_wording.in_terms_of_arms, lines))


def _changed(c: Comparison) -> str:
    if c.outputs and c.outputs.broken:
        return f"{label(c)}, whose outputs are not finite or have another shape"
    if not c.changes_at_most(1):
        return f"{label(c)}, where the share of changed predictions is not known"
    if c.outputs and c.outputs.may_have_changed:
        return f"{label(c)} (up to {c.outputs.share_at_most:.3g}; task.class_axis settles it)"
    return f"{label(c)} ({c.predictions_changed:.3g})"


def shared_notes(findings: Findings) -> list[str]:
    """What several comparisons would each say, to be said once."""
    first, *others = findings.comparisons
    notes = [note for note in first.notes if note not in wording.fine_print(first)]
    return [note for note in notes if others and all(note in c.notes for c in others)]


def as_markdown(findings: Findings) -> str:
    lines = [f"**{_plain(headline(findings))}**", ""]
    if len(findings.comparisons) == 1:
        [c] = findings.comparisons
        lines += [f"Verdict: **{c.verdict}**. {_plain(str(c))}", ""]
        remarks = (*c.warnings, *_what_changed(findings.evidence[0].diff), *c.notes)
        lines += [f"- {_plain(text)}" for text in remarks]
    else:
        level = f"{100 * findings.comparisons[0].confidence_level:.4g}%"
        units = units_heading(findings)
        lines += [
            f"| Comparison | Verdict | Gap | {level} interval | Margin | {units} |",
            "| --- " * 6 + "|",
        ]
        lines += [f"| {' | '.join(map(_plain, cells(c)))} |" for c in findings.comparisons]
        lines += [""] + [
            f"- {_plain(label(c))}: {_plain(warning)}"
            for c, diff in ((found.comparison, found.diff) for found in findings.evidence)
            for warning in (*reservations(c), *c.warnings, *_what_changed(diff))
        ]
        lines += [
            f"- {_plain(label(c))}: {_plain(why)}"
            for c in findings.comparisons
            if (why := wording.why_the_pvalue_misleads(c))
        ]
    return "\n".join([*lines, *_commands(findings.command, findings.next_steps), ""])


def diff_as_markdown(found: Difference, command: str, next_steps: Sequence[NextStep]) -> str:
    headline, _, rest = diff_wording.in_terms_of_arms(str(found)).partition("\n\n")
    lines = [f"**{_plain(headline)}**", "", *_verbatim(rest), *_commands(command, next_steps)]
    return "\n".join(lines)


def _commands(command: str, next_steps: Sequence[NextStep]) -> Iterator[str]:
    yield from ("", "The command:", "", *_verbatim(command))
    for step in next_steps:
        yield from ("", f"Next, {step.purpose}:", "", *_verbatim(step.command))


def _verbatim(text: str) -> tuple[str, str, str]:
    fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", text)))
    return fence, text, fence


def units_heading(findings: Findings) -> str:
    first = findings.comparisons[0]
    return "Items" if first.items else "Test sets" if first.is_of_one_set else "Seeds"


def reservations(c: Comparison) -> list[str]:
    """What a table's row leaves out of the verdict's sentence."""
    return [*([f"This rests {wording.guess(c)}."] if c.guessed_direction else []), *c.caveats]


def label(c: Comparison) -> str:
    """A title that tells this comparison from the trial's others."""
    swept = ", ".join(f"{key}={c.labels.settings[key]}" for key in c.labels.swept)
    return wording.title(c) + (f" ({swept})" if swept else "")


def cells(c: Comparison) -> list[str]:
    """A comparison as a row: its label, verdict, gap, interval, margin and seeds."""
    width = c.interval[1] - c.interval[0] if c.interval else None
    gap = "none" if c.gap is None else wording.number(c.gap, signed=True, beside=width)
    return [
        label(c),
        c.verdict.value,
        f"{gap} {wording.metric_name(c.labels.metric)}",
        wording.span(c.interval) if c.interval else "none",
        "none" if c.margin is None else wording.number(c.margin),
        str(c.seeds),
    ]


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|~$@]|(?<!\w)_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
