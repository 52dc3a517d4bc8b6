"""List the core ATen ops that each arm lowers to, and those that a target cannot run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from runner.analysis.errors import listed
from runner.analysis.numerics.target_files import read_target
from runner.cli.console import Exit, answer, answer_next_steps, say
from runner.cli.inspection import answer_entries, fields_of, heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.config.plan import ArmPair, plan_for
from runner.config.sweep import BUILT_IN
from runner.execution.inspecting import Inspect
from runner.inspection.questions import OpsQuestion, OpsReport
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.rewrite_settings import parse_rewrite
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs

_KNOWN_BUGS = ("batchnorm_invstd_as_var", "clip_misordered")
_MODULES_SHOWN = 4
_EXAMPLES = """\
seedtrial ops variant=l2norm_fused
seedtrial ops --target npu.yaml -- python eval.py"""


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("ops", __doc__, _EXAMPLES)
    parser.add_argument("settings", nargs="*", help="key=value, such as variant=NAME")
    parser.add_argument("--target", type=Path, help="a YAML list of supported or unsupported ops")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse_with_command(parser, arguments)
    plan = plan_for([*options.settings, *options.rest], baseline_alone=True)
    target = read_target(options.target) if options.target else None

    def requests(baseline: Arm, variant: Arm, seed: int) -> list[Inspect[OpsReport]]:
        rewrites = baseline.variant.rewrites, variant.variant.rewrites
        question = OpsQuestion(*rewrites, target, dict(_remedies()))
        return [Inspect(baseline, variant, seed, question, echo=True, follow=True)]

    found, refused = inspect_pairs(plan, requests, say)
    if options.json:
        answer_entries([names(pair) | fields_of(report) for pair, report in found])
    else:
        answer("\n\n\n".join("\n".join(_lines(pair, report)) for pair, report in found))
        if len(found) == 1 and found[0][1].unsupported:
            port = plan.line.for_command("port").adding(f"--target={options.target}")
            answer_next_steps([port.as_next_step("to have them replaced in the trained model")])
    if refused:
        return Exit.BAD_INPUT
    unmet = (r.unsupported or (target and r.coverage.unseen) for _, r in found)
    return Exit.NOT_MET if any(unmet) else Exit.DONE


def _remedies() -> Iterator[tuple[str, tuple[Rewrite, ...]]]:
    for path in sorted(BUILT_IN.glob("variant/*.yaml")):
        rewrites = yaml.safe_load(path.read_text()).get("rewrites", [])
        if len(rewrites) == 1 and path.stem not in _KNOWN_BUGS:
            yield path.stem, (parse_rewrite(rewrites[0]),)


def _lines(pair: ArmPair, report: OpsReport) -> Iterator[str]:
    old, new = report.ops["baseline"], report.ops["variant"]
    width = max(map(len, old | new), default=0)
    unseen = "; ".join(report.coverage.unseen)
    yield heading(pair) + (f". Not seen: {unseen}." if unseen else "")
    yield from _against_the_target(report)
    yield from ("", f"{'Core ATen op':<{width}}  baseline  variant  from")
    for op in sorted(old | new):
        counts = [sum(arm.get(op, {}).values()) for arm in (old, new)]
        yield f"{op:<{width}}  {counts[0]:>8}  {counts[1]:>7}  {_modules(new.get(op) or old[op])}"
    if pair.baseline.variant.name != pair.variant.variant.name:
        yield ""
        for title, ops in (("Added:", report.added), ("Removed:", report.removed)):
            yield title if ops else f"{title} nothing"
            yield from (f"  {op} in {_modules(places)}" for op, places in ops.items())


def _against_the_target(report: OpsReport) -> Iterator[str]:
    if report.unsupported is not None:
        every = (
            "every op that was seen, but some were not" if report.coverage.unseen else "every op"
        )
        yield "The target cannot run:" if report.unsupported else f"The target can run {every}."
        for offender in report.unsupported:
            remedy = "no built-in variant removes it"
            if variants := offender.removed_by or offender.reduced_by:
                verb = "removed" if offender.removed_by else "partly removed"
                remedy = f"{verb} by {' or '.join(variants)}"
            for name, brought in offender.at_the_price_of.items():
                remedy += f" (but {name} brings {', '.join(brought)})"
            yield f"  {offender.op} in {_modules(offender.modules)}: {remedy}"


def _modules(places: Mapping[str, int]) -> str:
    return listed(list(places), _MODULES_SHOWN)
