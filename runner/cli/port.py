"""Rewrite a trained model for a target, export it, and evaluate that file against the original."""

import shlex
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from runner.analysis.errors import InputError
from runner.analysis.numerics.target import Target
from runner.analysis.numerics.target_files import read_target
from runner.analysis.outputs.changes import ROUNDING
from runner.analysis.report.next_step import NextStep
from runner.changes import RuntimeChange, Variant
from runner.cli import blame, trial
from runner.cli.console import Exit, answer, answer_next_steps, say
from runner.cli.inspection import parse_with_command
from runner.cli.parser import Parser
from runner.config.command_line import CommandLine
from runner.config.inline import Inline
from runner.config.plan import Plan, plan_for, refuse_what_needs_fixed_weights
from runner.execution.inspecting import Inspect
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.instrument.model_calls import Wanted
from runner.porting.question import OLDEST_OPSET, Ported, PortQuestion, as_json, as_lines
from runner.rewriting.variant_files import as_variant_file, refuse_to_replace
from runner.runtimes import onnx_contents
from runner.store import outputs
from runner.store.files import storing
from runner.store.trials import new_id
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs, weights_to_port

_VARIANT, _REPORT = "variant.yaml", "port.json"
_UNFINISHED, _LOCK = ".unfinished-", ".lock"
_WANTED = Wanted(items=32, batches=6)
_EXAMPLES = """\
seedtrial port --target npu.yaml margin=0.01 export=model.onnx -- python eval.py
seedtrial port variant=int8 export=int8.onnx -- python eval.py

A target file lists what the target lacks, as in: unsupported: [gelu, layer_norm]"""


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("port", __doc__, _EXAMPLES)
    parser.add_argument(
        "settings", nargs="*", help="export=FILE.onnx or FILE.pt2, and the settings of evaluate"
    )
    parser.add_argument(
        "--target", type=Path, help="a YAML file of the ops that the target lacks, or has"
    )
    parser.add_argument("--fixed-shapes", action="store_true", help="fix the shapes of the inputs")
    parser.add_argument("--batch-size", type=int, metavar="N", help="fix all shapes, with N items")
    parser.add_argument("--opset", type=int, metavar="N", help="the ONNX file's opset")
    options = parse_with_command(parser, arguments)
    if any(n is not None and n < 1 for n in (options.batch_size, options.opset)):
        raise InputError("--batch-size and --opset each take a number above 0.")
    target = read_target(options.target) if options.target else Target()
    settings, is_fixed = list(options.settings), options.fixed_shapes or bool(options.batch_size)
    given = dict(text.partition("=")[::2] for text in settings)
    settings = [text for text in settings if not text.startswith("export=")]
    settings += [] if "out" in given else [f"out=outputs/{new_id()}"]
    settings += weights_to_port([*settings, *options.rest], say)
    plan = _plan([*settings, *options.rest], arguments)
    line = CommandLine.parse("port", [*settings, *options.rest])
    out = Path(plan.settings.out or "")
    export = Path(given.get("export", out / "model.onnx"))
    int8 = plan.pairs[0].variant.variant.runtime
    if export.suffix == ".pt2" and (options.opset or int8):
        raise InputError("--opset and int8 are for an ONNX file. Give export=NAME.onnx.")
    if (int8 or target.whole) and (options.opset or OLDEST_OPSET) < OLDEST_OPSET:
        raise InputError(
            f"int8, or a module that stays whole, needs --opset {OLDEST_OPSET} or later."
        )
    earlier = _set_aside(out, export)

    with _staging(export) as staged:

        def requests(_: Arm, variant: Arm, seed: int) -> list[Inspect[Ported]]:
            question = PortQuestion(
                target,
                variant.variant.rewrites,
                staged,
                is_fixed,
                options.batch_size,
                options.opset,
                runtime=int8.spec() if int8 else None,
            )
            return [Inspect(variant, variant, seed, question, follow=True, wanted=_WANTED)]

        [(_, ported)], _ = inspect_pairs(plan, requests, say)
        answer("\n".join(as_lines(ported)))
        if ported.left:
            say(
                "No file is written. Add a replacement of your own with --swap OLD=NEW. Or, if the "
                "target runs that module as one op, list its class under whole: in the target file."
            )
            return Exit.NOT_MET
        purpose = f"For the target {options.target.name}." if options.target else "For no target."
        files = {
            _VARIANT: as_variant_file(purpose, ported.rewrites),
            _REPORT: as_json(ported),
        }
        findings, status = trial.run(_evaluating(plan, staged, files))
        if status not in (Exit.DONE, Exit.NOT_MET):
            say(f"{export} is not written, since its evaluation did not finish.")
            return status
        with storing(export):
            for file in staged.parent.iterdir():
                shutil.move(file, export.with_name(file.name))
            for file in earlier:
                file.unlink()
    answer(f"\nThe model: {export}\nIts rewrites: {out / _VARIANT}")
    steps = list(findings.next_steps)
    if findings.comparisons[0].verdict == "worse" and int8:
        steps.append(line.for_command("blame").as_next_step("to find the nodes to keep in float"))
    elif findings.comparisons[0].verdict == "worse" and ported.rewrites:
        steps += _after_a_loss(ported, line, out)
    answer_next_steps(steps)
    return status


def _plan(settings: Sequence[str], arguments: Sequence[str]) -> Plan:
    plan = plan_for(settings, baseline_alone=True, evaluates=True)
    if len(plan.pairs) > 1:
        raise InputError(
            "port writes one model, so it takes one variant, and one value for each key."
        )
    refuse_what_needs_fixed_weights(plan)
    [pair] = plan.pairs
    runtime = pair.variant.variant.runtime
    for other in DiffQuestion.of(pair.baseline, pair.variant, DiffOptions()).also_changes:
        if not (other == "variant.runtime" and runtime and runtime.is_int8 and not runtime.file):
            raise InputError(
                "port takes rewrites of your own, and int8 with no file, but this variant changes "
                f"{other}."
            )
    command = shlex.join(["python", "-m", "runner", "port", *arguments])
    return replace(plan, command=command, line=CommandLine.parse("port", arguments))


def _evaluating(plan: Plan, file: Path, files: dict[str, bytes]) -> Plan:
    """The file against the baseline, with nothing fused but the quantizers of an int8 file."""
    [pair] = plan.pairs
    runtime = RuntimeChange(runtime="exported", file=str(file))
    if file.suffix == ".onnx":
        runtime = RuntimeChange(
            runtime="onnxruntime", file=str(file), optimize=bool(pair.variant.variant.runtime)
        )
    ported = replace(pair.baseline, variant=Variant("ported", (runtime,)))
    return replace(plan, pairs=(replace(pair, variant=ported),), inline=Inline(), files=files)


def _set_aside(out: Path, export: Path) -> list[Path]:
    """An earlier port's files must not be taken for this one's, should this one fail."""
    if export.suffix not in (".onnx", ".pt2") or export.is_dir():
        raise InputError(f"export={export} will not work: name a file that ends in .onnx or .pt2.")
    outputs.check(out)
    refuse_to_replace(out / _VARIANT)
    ours = [out / _VARIANT, out / _REPORT] if (out / _VARIANT).exists() else []
    ours += [export, export.with_name(f"{export.name}.data")] if _is_ours(export) else []
    outputs.clear(out)
    with storing(out):
        kept = [path.replace(f"{path}.previous") for path in ours if path.exists()]
    if export.with_name(f"{export.name}.previous") in kept:
        say(f"The earlier export is now {export}.previous. It stays there if this port fails.")
    return kept


def _is_ours(export: Path) -> bool:
    if not (zipfile.is_zipfile(export) and export.suffix == ".pt2"):
        return onnx_contents.is_ours(export)
    with zipfile.ZipFile(export) as archive:
        return any(name.endswith("/seedtrial.json") for name in archive.namelist())


@contextmanager
def _staging(export: Path) -> Iterator[Path]:
    """The file gets its place only once it has been checked and evaluated."""
    with storing(export):
        export.parent.mkdir(parents=True, exist_ok=True)
        for left in export.parent.glob(f"{_UNFINISHED}*{_LOCK}"):  # by a port that was killed
            with suppress(Timeout), FileLock(left, timeout=0):
                shutil.rmtree(left.with_suffix(""), ignore_errors=True)
                left.unlink(missing_ok=True)
        folder = (export.parent / f"{_UNFINISHED}{new_id()}").absolute()
        lock = FileLock(f"{folder}{_LOCK}")
        lock.acquire()
        folder.mkdir()
    try:
        yield folder / export.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _after_a_loss(ported: Ported, line: CommandLine, out: Path) -> Iterator[NextStep]:
    """Runs blame, and offers a trial where training might make up for the loss."""
    line = line.for_command("").without("--swap").adding(f"variant={out / _VARIANT}")
    answer("")
    try:
        blame.main(line.adding(f"out={out}").arguments)
    except InputError as error:
        say(f"blame could not run: {error}")
    if any(not one.exact and (one.error or 0) > ROUNDING for one in ported.replaced):
        trains = ("YOUR_TRAINING_COMMAND",) if line.users_command else ()
        yield replace(line.without("weights="), users_command=trains).as_next_step(
            "since no exact replacement fits, to see whether training makes up for the loss"
        )
