"""A `Difference` as text, in about a screenful. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..coverage import other_packages
from ..errors import counted, listed

if TYPE_CHECKING:
    from .difference import Difference, Measurement, Timing

_PLACES, _LAYERS, _QUANTITIES, _NOTES = 6, 5, 3, 6
LATER_STEPS = "later steps"
THE_CALL = "the call"
"""In place of a quantity, where a side raises or returns another form."""
_UNSEEN = "What was not compared may differ. A trial covers a whole run, on every rank."
_ROUNDING = (
    "A trial is seldom worth it: a change in rounding moves the score as another seed would."
)
_ADVICE = {
    "identical": "No trial is needed: on this device both arms compute the same numbers.",
    "rounding": _ROUNDING,
    "edge": "Guard that case, or check that your inputs stay clear of it.",
    "different": "If that is a bug, fix it. If not, a trial over seeds can say what it costs.",
}


def advice(found: Difference, *, provisos: bool = True) -> str:
    kind, run = found.kind.value, found.whole_run
    harmless, parts = kind in ("identical", "rounding"), [_ADVICE[kind]]
    if found.next_step:
        return found.next_step
    if found.steps_compared is not None:
        return _advice_on_two_runs(found)
    if found.also_changes:
        others = f"The variant also changes {listed(found.also_changes, 5)}, which"
        parts = [*([] if harmless else parts), f"{others} only a trial can judge."]
    if kind == "edge" and run and run.reached_at is not None:
        parts[0] = "Training reaches that case. Guard it, or run a trial to see what it costs."
    elif kind == "edge" and run:
        parts[0] = (
            "This run stayed clear of that case at the steps compared, so a trial is unlikely to "
            "show it. Guard it if other data may get there."
        )
    elif kind == "edge" and found.trains:
        parts.append(
            "Before a trial, add --whole-run: one run says whether training ever gets there."
        )
    elif kind == "rounding" and found.trains and not (run or found.also_changes):
        parts.append("To check that it stays rounding as the model trains, add --whole-run.")
    if harmless and found.unseen and not found.also_changes:
        parts = [_UNSEEN]
    parts += found.provisos if harmless and provisos else ()
    if found.replacement:
        parts.append(f"The variant {found.replacement} is an exact replacement.")
    return " ".join(parts)


def _advice_on_two_runs(found: Difference) -> str:
    if found.differences:
        return _ADVICE["different"]
    if found.unseen:
        return _UNSEEN
    if LATER_STEPS in found.not_covered:
        return (
            "A fault may begin later, as in another epoch. To compare all steps, add --steps all."
        )
    if found.kind.value == "identical":
        return (
            "No trial is needed: on this device both arms' models compute the same numbers. If "
            "their scores differ, look at the code that computes those."
        )
    return _ROUNDING


def in_terms_of_arms(text: str) -> str:
    """For a diff of two arms, whose ops the comparison knows as the reference and the candidate."""
    text = re.sub(r"\b([Tt]he) reference\b", r"\1 baseline", text)
    return re.sub(r"\b([Tt]he) candidate\b", r"\1 variant", text)


def headline(found: Difference) -> str:
    """A harmless class is never given without how far the comparison went."""
    if not found.within("rounding"):
        return f"{found.kind}: {found.cause}"
    limit = ", as far as it could be compared" if found.unseen else ""
    parts = [f"{found.kind}{limit}: {found.cause}"]
    parts += [f"That is for {found.scope}."] if found.scope else []
    parts += [f"Not compared: {'; '.join(found.unseen)}."] if found.unseen else []
    return " ".join([*parts, *found.provisos])


def text(found: Difference) -> str:
    remarks = [*found.notes[:_NOTES], *(f"Hazard: {hazard}" for hazard in found.hazards[:_NOTES])]
    if (more := len(found.notes) + len(found.hazards) - len(remarks)) > 0:
        remarks.append(f"{more} more notes and hazards are in the JSON.")
    parts = [
        [headline(found)],
        list(_whole_run(found)),
        _further_differences(found),
        _trigger(found),
        _places(found),
        _errors(found) if found.steps_compared is None else _rounding_by_stage(found),
        _layers(found),
        [_time(timing) for timing in found.timings[:_PLACES]],
        [*remarks, *filter(None, [other_packages(found.packages)]), *_coverage(found)],
        [advice(found, provisos=False)],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _further_differences(found: Difference) -> list[str]:
    if not found.differences or found.next_step:
        return []
    lines = [f"  {one}" for one in found.differences[1:]]
    rest = (
        "After each difference the variant was given the baseline's values. In "
        f"{counted(found.steps_compared or 0, 'step')},"
    )
    if lines:
        return [f"{rest} they also differ in these:", *lines]
    return [f"{rest} no other kind of difference was found."] * bool(found.steps_compared)


def _rounding_by_stage(found: Difference) -> list[str]:
    rows = [
        (
            m.quantity,
            _figure(m.relative),
            _figure(found.floors[m.quantity]) if m.quantity in found.floors else "",
        )
        for m in found.measurements
        if m.relative and m.place is None
    ]
    heading = ("Stage", "largest relative error counted as rounding", "what rounding alone does")
    return _table([heading, *rows]) if rows and not found.next_step else []


def _whole_run(found: Difference) -> Iterator[str]:
    if run := found.whole_run:
        outcome = "They never differed by more than rounding."
        if run.reached_at is not None:
            outcome = f"They differed at {run.steps_apart} of them, first at step {run.reached_at}."
        yield (
            f"Whole run: {run.compared_steps} of its {run.steps} steps were compared, up to step "
            f"{run.last_compared_step}. {outcome}"
        )
        if run.score is not None:
            yield f"The baseline's {run.metric} in that run: {run.score!r}"


def _trigger(found: Difference) -> list[str]:
    if not (trigger := found.trigger):
        return []
    lines = list(trigger.inputs)
    if trigger.quantity != THE_CALL:
        sides = f"{trigger.reference} in the reference, {trigger.candidate} in the candidate"
        if trigger.quantity.startswith("gradient") and not found.whole_run:
            sides += " (for a random gradient of the output)"
        lines.append(f"{trigger.quantity}: {sides}")
    return ["For example:", *(f"  {line}" for line in lines)]


def _places(found: Difference) -> list[str]:
    """The worst, with at least one of each rewrite."""
    first = {place.rewrite: place for place in reversed(found.places)}.values()
    others = [place for place in found.places if place not in first]
    kept = [*first, *others[: max(_PLACES - len(first), 0)]]
    rows = [
        (p.name, p.shown_kind, _figure(p.relative), p.rewrite) for p in found.places if p in kept
    ]
    heading = ("Module", "class", "relative error", "rewrite")
    if found.next_step:
        heading, rows = ("Module", "", "own error", "node"), [(a, "", c, d) for a, _, c, d in rows]
    lines = _table([heading, *rows]) if rows else []
    more = len(found.places) - len(rows)
    return [*lines, *([f"and {more} more, none worse"] if more else [])]


def _errors(found: Difference) -> list[str]:
    """The worst of each quantity in each dtype, at the worst place."""
    place = found.places[0].name if found.places else None
    own = [m for m in found.measurements if m.place == place]
    worst: dict[tuple[str, str], Measurement] = {}
    for m in sorted(own, key=lambda m: m.relative if m.relative is not None else 1e300):
        worst[m.quantity, m.dtype] = m
    differing = {m.quantity for m in worst.values() if m.absolute != 0}
    order = sorted(dict.fromkeys(m.quantity for m in own), key=lambda name: name not in differing)
    rows = [
        (m.quantity, m.mode or "", m.dtype, *map(_figure, (m.absolute, m.relative, m.ulps)))
        for quantity in order[:_QUANTITIES]
        for (name, _), m in sorted(worst.items())
        if name == quantity
    ]
    if not rows or not differing or found.next_step:
        return []
    return _table([("Error in", "mode", "dtype", "absolute", "relative", "ULPs"), *rows])


def _layers(found: Difference) -> list[str]:
    if not (layers := found.layers) or (found.differences and not found.next_step):
        return []
    shown = dict.fromkeys((*layers[:: -(-len(layers) // (_LAYERS - 1))], layers[-1]))
    rows = [(layer.name, _figure(layer.relative)) for layer in shown]
    return _table([("Layer, from the first that differs", "relative error"), *rows])


def _time(timing: Timing) -> str:
    def both(name: str, seconds: tuple[float, float]) -> str:
        old, new = (f"{1000 * one:.3g}" if one < 0.999 else f"{1000 * one:.0f}" for one in seconds)
        return (
            f"{name} {seconds[1] / seconds[0]:.2f} times the reference's ({new} against {old} ms)"
        )

    passes = [both("forward", timing.forward)]
    passes += [both("backward", timing.backward)] if timing.backward else []
    place = f" in {timing.place}" if timing.place else ""
    return f"Time{place}, on {timing.device}: {', '.join(passes)}."


def _coverage(found: Difference) -> Iterator[str]:
    if (found.kind.rank < 2 or found.differences) and found.covered:
        yield f"Covered: {', '.join(found.covered)}."
    if found.not_covered:
        yield f"Not covered: {'; '.join(found.not_covered)}."


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
