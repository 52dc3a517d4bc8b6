"""The commands to run after a verdict or a diff that leaves a question open."""

from collections.abc import Iterator
from dataclasses import replace

from runner.analysis.numerics.difference import Difference, Kind
from runner.analysis.numerics.wording import LATER_STEPS
from runner.analysis.report.findings import Evidence, Findings
from runner.analysis.report.next_step import NextStep, example_margin
from runner.analysis.statistics.comparison import Comparison
from runner.analysis.statistics.direction import is_accuracy
from runner.config.command_line import CommandLine
from runner.config.plan import ArmPair, Plan
from runner.config.settings import MAX_SEEDS

_FAR_FROM_ROUNDING = 0.01


def after_a_verdict(plan: Plan, findings: Findings) -> list[NextStep]:
    """Each kind of step once, for the first comparison that calls for it."""
    if findings.partial or findings.troubled:
        return []  # the same command resumes it
    pairs = {(pair.variant.task.name, pair.variant.variant.name): pair for pair in plan.pairs}
    steps = list(_more_seeds(plan, findings))
    for found in findings.evidence:
        c = found.comparison
        own = list(_a_fuller_verdict(plan.line, found))
        is_stuck = c.verdict == "inconclusive" and not (own or steps)
        if plan.line.name != "port":  # it looks for the cause by itself
            own += _the_cause(plan, pairs[str(c.labels.task), c.labels.variant], c, is_stuck)
        steps += [step for step in own if step.purpose not in {one.purpose for one in steps}]
    return steps


def _more_seeds(plan: Plan, findings: Findings) -> Iterator[NextStep]:
    over_seeds = [c for c in findings.comparisons if c.labels.unit == "seed"]
    line = plan.line.without("budget=", "fresh=", "stop=")
    if 0 < (needed := max((c.seeds_needed or 0 for c in over_seeds), default=0)) <= MAX_SEEDS:
        first = min(plan.seeds[0], 2**32 - needed)
        seeds = f"seed=range({first},{first + needed})" if first else f"seed=range({needed})"
        yield line.adding(seeds).as_next_step(f"to decide it with {needed} seeds")
    elif any(
        c.stopped_early and c.verdict == "equivalent" and not c.beyond_noise for c in over_seeds
    ):
        yield plan.line.without("fresh=", "stop=").as_next_step(
            "if you need to know whether there is any gap at all"
        )


def _a_fuller_verdict(line: CommandLine, found: Evidence) -> Iterator[NextStep]:
    """The same command, with the margin or the interval that it lacked."""
    c, outputs = found.comparison, found.comparison.outputs
    if c.gap is None or c.baseline_scores.mean is None or "withheld" in c.guards:
        return
    added, purpose = [], "for a confidence interval"
    if outputs and c.is_of_one_set and is_accuracy(c.labels.metric) and not line.has("task.items="):
        one_item = (100 if c.baseline_scores.mean > 1 else 1) / max(outputs.items, 1)
        can_be_counted = found.design.precision <= one_item
        if outputs.is_one_class and outputs.share_changed is not None and can_be_counted:
            added.append("task.items=top1")
    if c.margin is None and c.verdict == "inconclusive":
        margin, purpose = example_margin(c.baseline_scores.mean)
        added.append(f"margin={margin}")
    if added:
        yield line.adding(*added).as_next_step(purpose)


def _the_cause(plan: Plan, pair: ArmPair, c: Comparison, is_stuck: bool) -> Iterator[NextStep]:
    line, outputs, mode = _for_one_variant(plan, pair), c.outputs, pair.mode
    error, inside = outputs and outputs.error, outputs.inside if outputs else None
    at_fault = c.verdict == "worse" or (error and error.relative > _FAR_FROM_ROUNDING)
    rewrites = len(pair.variant.variant.rewrites)
    if outputs and outputs.deployed:
        if outputs.deployed.is_in_the_file:
            yield from _blame_a_file(plan, str(outputs.deployed.file))
    elif at_fault and outputs and inside and mode.is_evaluation:
        line, moved = line.for_command("blame"), [one.item for one in outputs.worst]
        if not inside.is_beyond_rounding and (numbers := list(filter(str.isdecimal, moved))):
            line = line.adding(f"--items={min(map(int, numbers)) + 1}")  # past the first batch
        yield line.as_next_step("to find the nodes at fault")
    elif at_fault and rewrites and not mode.trains_variant:
        yield line.for_command("blame").as_next_step("to find the rewrite and the layer at fault")
    elif at_fault and rewrites > 1:
        yield line.for_command("blame").as_next_step(
            "to rank its rewrites, and get each alone as a variant for a trial"
        )
    elif (at_fault or is_stuck) and not (
        pair.variant.variant.runtime or pair.variant.needs.stack > 1
    ):
        yield line.for_command("diff").as_next_step("to see exactly what the change does")


def after_a_diff(plan: Plan, pair: ArmPair, found: Difference) -> list[NextStep]:
    line, runtime = _for_one_variant(plan, pair), pair.variant.variant.runtime
    trains = found.trains or bool(found.steps_compared)
    if found.model_file:
        return list(_blame_a_file(plan, found.model_file))
    evaluate = replace(line, name="evaluate").without("out=", "seed=")
    if found.next_step:  # in another runtime
        steps = [evaluate.as_next_step("to score it on the whole test set")]
        if runtime and not found.within(Kind.ROUNDING):
            steps.append(line.for_command("blame").as_next_step("to rank the nodes at fault"))
        return steps
    if found.meets(Kind.ROUNDING) and not found.also_changes:
        every_step = replace(line, name="diff").adding("--steps=all")
        is_cut_short = LATER_STEPS in found.not_covered
        return [every_step.as_next_step("to compare every step")] if is_cut_short else []
    if found.kind is Kind.EDGE and found.whole_run and found.whole_run.reached_at is None:
        return []
    if (
        found.kind is Kind.EDGE
        and trains
        and not (found.whole_run or pair.baseline.variant.rewrites)
    ):
        whole_run = replace(line, name="diff").adding("--whole-run")
        return [whole_run.as_next_step("to see whether training ever meets that case")]
    if pair.mode.weights or not (trains or pair.variant.task.can_evaluate):
        return [evaluate.as_next_step("to see what it does to the score")]
    trial = line.for_command("").adding("stop=early")
    words = " ".join(line.users_command)
    if words and "{seed}" not in words and not line.has("task.override_seed="):
        trial = trial.adding("task.override_seed=true")  # or a seed in the code would hold
    purpose = "to learn whether it changes the score by more than seed noise"
    if words and not line.has("task.metric=", "task.pattern="):
        if found.metric:
            trial = trial.adding(f"task.metric={found.metric}")
        else:
            purpose += " (add task.metric=NAME if the code prints several numbers)"
    return [trial.as_next_step(purpose)]


def _for_one_variant(plan: Plan, pair: ArmPair) -> CommandLine:
    if pair.variant.variant.name in plan.inline.variants:
        return plan.line
    return plan.line.adding(f"variant={pair.variant.variant.name}")


def _blame_a_file(plan: Plan, file: str) -> Iterator[NextStep]:
    """The file that a deployed script runs, against the baseline's PyTorch model."""
    if plan.inline.command:
        line = CommandLine("blame", users_command=plan.inline.command)
        yield line.adding("variant=onnxruntime", f"variant.file={file}").as_next_step(
            "to find the node at fault"
        )
