"""Rank a variant's rewrites and call sites by their effect on the model's outputs."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.outputs.wording import percent
from runner.cli.console import Exit, answer, say
from runner.cli.inspection import answer_entries, fields_of, heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.config.inline import split_command
from runner.config.plan import ArmPair, plan_for, with_all_threads
from runner.execution.inspecting import Inspect
from runner.inspection.questions import Blame, BlameQuestion, SiteEffect
from runner.instrument.model_calls import Wanted
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.variant_files import as_variant_file, refuse_to_replace
from runner.secrets import redact
from runner.store.files import write_whole
from runner.store.trials import new_id
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs

_SITES_SHOWN = 8


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("blame", __doc__)
    parser.add_argument("settings", nargs="*", help="a trial's settings: variant=NAME out=DIR ...")
    parser.add_argument("--items", type=int, default=32, help="about how many to capture (32)")
    parser.add_argument(
        "--tolerance", type=float, help="the relative error of outputs that count as restored"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse_with_command(parser, arguments)
    if options.items < 1 or not (options.tolerance is None or 0 < options.tolerance < math.inf):
        raise InputError("--items and --tolerance each take a number above 0.")
    plan = plan_for([*with_all_threads(options.settings), *options.rest])

    def requests(baseline: Arm, variant: Arm, seed: int) -> list[Inspect[Blame]]:
        question = BlameQuestion.of(baseline, variant, options.items, options.tolerance)
        return [
            Inspect(variant, variant, seed, question, follow=True, wanted=Wanted(options.items))
        ]

    found, refused = inspect_pairs(plan, requests, say)
    folder = Path(plan.settings.out or f"outputs/{new_id()}-blame")
    entries, texts = [], []
    for number, (pair, blame) in enumerate(found, 1):
        stem = re.sub(r"\W+", "_", pair.variant.variant.name) + (f"_{number}" if found[1:] else "")
        repaired, singles = _write_variants(folder, stem, pair, blame)
        entry = names(pair) | fields_of(blame) | {"repaired": repaired and str(repaired)}
        entries.append(entry | {"each_alone": list(map(str, singles))})
        advice = _advice(arguments, options.settings, blame, repaired, singles)
        texts.append("\n".join([*_lines(pair, blame), *advice]))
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

    def write(suffix: str, description: str, rewrites: Sequence[Rewrite]) -> Path:
        path = folder / "variant" / f"{stem}_{suffix}.yaml"
        refuse_to_replace(path)
        write_whole(path, as_variant_file(description, rewrites))
        return path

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
    if before and after is not None:
        then = f", and then {percent(after)}" if blame.remove else ""
        yield f"  On {blame.items} items, {percent(before)} of the predictions changed{then}."
    shown = blame.sites[:_SITES_SHOWN]
    width = max(len("Site"), *(len(site.place) for site in shown))
    yield from ("", f"{'Effect':>10}  {'Site':<{width}}  Rewrite")
    yield from (f"{_effect(s.effect)}  {s.place:<{width}}  {s.rewrite}{_among(s)}" for s in shown)
    if more := len(blame.sites) - len(shown):
        yield f"{'':10}  and {more} more, in --json"
    if len(blame.rewrites) > 1:
        yield from ("", f"{'Effect':>10}  Rewrite")
        yield from (f"{_effect(one.effect)}  {one.rewrite}" for one in blame.rewrites)
    yield from ("", *blame.notes)


def _advice(
    arguments: Sequence[str],
    settings: Sequence[str],
    blame: Blame,
    repaired: Path | None,
    singles: Sequence[Path],
) -> Iterator[str]:
    def command(words: list[str], files: Sequence[Path]) -> str:
        own = split_command(arguments)[1]
        kept = [word for word in settings if not word.startswith(("variant=", "out="))]
        chosen = f"variant={','.join(file.stem for file in files)}"
        words = ["seedtrial", *words, "--config-dir", str(files[0].parent.parent), chosen, *kept]
        return shlex.join([*words, *(["--", *own] if own else [])])

    words = [] if blame.trains else ["evaluate"]
    if repaired:
        which = "those sites" if blame.remove[1:] else "that site"
        yield f"The variant without {which}: {repaired}"
        yield f"  {command(words, [repaired])}"
    elif blame.remove:
        yield "No site is left once those are removed, so there is no variant to write."
    if singles and (blame.trains or not repaired):
        yield from ("To try each rewrite alone:", f"  {command(words, singles)}")


def _effect(effect: float | None) -> str:
    return f"{'breaks it' if effect is None else format(effect, '.2g'):>10}"


def _among(site: SiteEffect) -> str:
    return f" (with {site.group - 1} others)" if site.group > 1 else ""
