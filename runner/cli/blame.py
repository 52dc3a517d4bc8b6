"""Find which rewrite, layer or exported node moves a model's outputs most. It needs no labels."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.analysis.errors import InputError, percent
from runner.analysis.report.next_step import NextStep
from runner.cli.console import Exit, answer, next_steps_text, say
from runner.cli.inspection import answer_entries, fields_of, heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.config.command_line import CommandLine
from runner.config.plan import ArmPair, plan_for, with_all_threads
from runner.execution.inspecting import Inspect
from runner.inspection.questions import Blame, BlameQuestion, FloatStep, SiteEffect
from runner.instrument.model_calls import Wanted
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.variant_files import as_variant_file, refuse_to_replace
from runner.runtimes.onnx_contents import is_ours
from runner.secrets import redact
from runner.store.files import write_whole
from runner.store.trials import new_id
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs

_EXAMPLES = """\
seedtrial blame --swap torch.nn.LayerNorm=my_ops.Norm -- python eval.py
seedtrial blame variant=onnxruntime variant.file=model.onnx -- python eval.py
seedtrial blame variant=int8 max_changed=0.01 -- python eval.py"""
_SITES_SHOWN, _ITEMS, _MOST_ITEMS = 8, 32, 512


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("blame", __doc__, _EXAMPLES)
    parser.add_argument("settings", nargs="*", help="key=value, such as variant=NAME or out=DIR")
    parser.add_argument(
        "--items", type=int, help="about how many test items to use (32, or enough for max_changed)"
    )
    parser.add_argument(
        "--tolerance", type=float, help="the outputs' relative error that the repair aims for"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse_with_command(parser, arguments)
    if not all(0 < n < math.inf for n in (options.items, options.tolerance) if n is not None):
        raise InputError("--items and --tolerance each take a number above 0.")
    plan = plan_for([*with_all_threads(options.settings), *options.rest])
    folder, most_changed = (
        Path(plan.settings.out or f"outputs/{new_id()}-blame"),
        plan.settings.max_changed,
    )
    stems = {
        id(pair.variant): re.sub(r"\W+", "_", pair.variant.variant.name)
        + (f"_{number}" if plan.pairs[1:] else "")
        for number, pair in enumerate(plan.pairs, 1)
    }

    def requests(baseline: Arm, variant: Arm, seed: int) -> list[Inspect[Blame]]:
        question = BlameQuestion.of(baseline, variant, options.items or _ITEMS, options.tolerance)
        if question.runtime:
            path = folder / f"{stems[id(variant)]}_repaired.onnx"
            if path.exists() and not is_ours(path):
                raise InputError(
                    f"{path} would be replaced, and seedtrial did not write it. Choose another out."
                )
            enough = 3 / max(most_changed, 3 / _MOST_ITEMS) if most_changed is not None else 0
            items = options.items or max(_ITEMS, math.ceil(enough))
            question = replace(
                question, items=items, max_changed=most_changed, repaired_file=path.absolute()
            )
        wanted = Wanted(question.items, methods=not question.runtime)
        return [Inspect(variant, variant, seed, question, follow=True, wanted=wanted)]

    found, refused = inspect_pairs(plan, requests, say)
    entries, texts, line = [], [], CommandLine.parse("blame", [*options.settings, *options.rest])
    for pair, blame in found:
        stem = stems[id(pair.variant)]
        repaired, singles = _write_variants(folder, stem, pair, blame)
        entry = names(pair) | fields_of(blame) | {"repaired": repaired and str(repaired)}
        steps = list(_next_steps(line, blame, repaired, singles))
        entry |= {"each_alone": list(map(str, singles))}
        entries.append(entry | {"next_steps": [step.to_dict() for step in steps]})
        lines = [*_lines(pair, blame), *_files_written(blame, repaired)]
        texts.append("\n".join(lines) + next_steps_text(steps))
    if options.json:
        answer_entries(entries)
    else:
        answer(redact("\n\n\n".join(texts)))
    return Exit.BAD_INPUT if refused else Exit.DONE


def _write_variants(
    folder: Path, stem: str, pair: ArmPair, blame: Blame
) -> tuple[Path | None, list[Path]]:
    """The variant without the sites at fault, if that leaves any; and each rewrite alone."""
    name, shared = pair.variant.variant.name, pair.baseline.variant.rewrites

    def write(suffix: str, description: str, rewrites: Sequence[Rewrite], **more: object) -> Path:
        path = folder / "variant" / f"{stem}_{suffix}.yaml"
        refuse_to_replace(path)
        write_whole(path, as_variant_file(description, rewrites, **more))
        return path

    if pair.variant.variant.runtime:
        own_file, description = blame.repaired_runtime, f"{name} with some nodes in float."
        return write("repaired", description, blame.repaired, **own_file) if own_file else None, []
    repaired = None
    if blame.remove and len(blame.repaired) > len(shared):
        repaired = write("repaired", f"{name} without the sites at fault.", blame.repaired)
    own = [rewrite for rewrite in pair.variant.variant.rewrites if rewrite not in shared]
    singles = [
        write(f"only_{number}", f"Only {rewrite}, of {name}.", [*shared, rewrite])
        for number, rewrite in enumerate(own if len(own) > 1 else (), 1)
    ]
    return repaired, singles


def _lines(pair: ArmPair, blame: Blame) -> Iterator[str]:
    unseen = "; ".join(blame.coverage.unseen)
    yield from (
        heading(pair),
        f"  {blame.finding}" + (f" Not compared: {unseen}." if unseen else ""),
    )
    before, after = blame.before.predictions_changed, blame.after.predictions_changed
    if before:
        then = (
            f", and after the repair {percent(after)}" if blame.remove and after is not None else ""
        )
        yield f"  On {blame.items} items, {percent(before)} of the predictions changed{then}."
    shown = blame.sites[:_SITES_SHOWN]
    width = max(map(len, ["Module", *(site.place for site in shown)]))
    if shown:
        what = "Node" if shown[0].node else "Rewrite"
        yield from ("", f"{'Effect':>10}  {'Module':<{width}}  {what}")
    for s in shown:
        yield f"{_effect(s.effect)}  {s.place:<{width}}  {s.node or s.rewrite}{_among(s)}"
    if more := len(blame.sites) - len(shown):
        yield f"{'':10}  and {more} more, in --json"
    if len(blame.rewrites) > 1:
        yield from ("", f"{'Effect':>10}  Rewrite")
        yield from (f"{_effect(one.effect)}  {one.rewrite}" for one in blame.rewrites)
    if blame.steps:
        yield from ("", "In float     Error  Predictions changed  Nodes added")
    count = 0
    for step in (
        [FloatStep([], "", blame.before.error, before), *blame.steps] if blame.steps else ()
    ):
        count += len(step.nodes)
        changed = (
            ""
            if before is None or step.predictions_changed is None
            else percent(step.predictions_changed)
        )
        yield f"{count:8}{_effect(step.error)}  {changed:>19}  {', '.join(step.nodes)}".rstrip()
    if blame.keep_float:
        yield from ("", f"For your own quantizer: nodes_to_exclude={list(blame.keep_float)}")
    yield from ("", *blame.notes) if blame.notes else ()


def _files_written(blame: Blame, repaired: Path | None) -> Iterator[str]:
    if repaired:
        which = "those sites" if blame.remove[1:] else "that site"
        which = "with those in float" if blame.keep_float else f"without {which}"
        yield f"The variant {which}: {repaired}"
    elif blame.remove and not blame.remove[0].node:
        yield "Every site is at fault, so there is no repaired variant to write."


def _next_steps(
    line: CommandLine, blame: Blame, repaired: Path | None, singles: Sequence[Path]
) -> Iterator[NextStep]:
    scoring = replace(line.without("out="), name="" if blame.trains else "evaluate")

    def with_variants(files: Sequence[Path]) -> CommandLine:
        others = scoring.without("variant=", "variant.", "--swap", "--config-dir")
        names = ",".join(file.stem for file in files)
        return others.adding("--config-dir", str(files[0].parent.parent), f"variant={names}")

    if repaired:
        yield with_variants([repaired]).as_next_step("to score the repaired variant")
    if singles and (blame.trains or not repaired):
        yield with_variants(singles).as_next_step("to try each rewrite alone")
    elif not (repaired or blame.remove):
        purpose = "in training" if blame.trains else "on the whole test set"
        yield scoring.as_next_step(f"to see what it does to the score {purpose}")


def _effect(effect: float | None) -> str:
    if effect is None:
        return f"{'breaks it':>10}"
    return f"{percent(effect) if effect < 1 else format(effect, ',.0%'):>10}"


def _among(site: SiteEffect) -> str:
    return f" (with {site.group - 1} others)" if site.group > 1 else ""
