"""The request that runs two arms side by side, and sees both of them to their ends."""

import pickle
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runner.analysis.errors import InputError, counted
from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.steps import Ledger, Stage, merged
from runner.analysis.report.run_notes import word
from runner.cache.run_folder import local_scratch
from runner.execution.deployed import compare_scripts
from runner.execution.messages import Reply
from runner.execution.requests import Request, in_folder, scratch_run
from runner.execution.worker import FailedError, Worker
from runner.inspection.around_the_steps import with_the_scores, with_the_seeds
from runner.inspection.step_answer import answer_from
from runner.instrument.lockstep.settings import LEDGER, ONLY_EVALUATES, USES_A_RUNTIME, Lockstep
from runner.instrument.run_failures import Cause, Failure
from runner.rewriting.rewrite import never_fired
from runner.tasks.interface import Arm, Run

DEFAULT_STEPS = 200
IDLE_SECONDS = 120.0
"""An arm hangs if neither has used the processor for so long."""
_SECONDS_A_LINE, _POLL_SECONDS, _IDLE_SHARE = 10.0, 0.05, 0.02
_MAY_BE_NOISE = 1e-3
_STARTING_AGAIN = {
    "dropout_off": (
        "The arms batch their items differently, so dropout's masks would differ. Starting again "
        "with it off."
    ),
    "compiles": "The arms differ in their calls of torch.compile. Starting again with it on.",
    "takes_turns": "The GPU ran out of memory. Starting again, with the arms taking turns on it.",
}


@dataclass(frozen=True)
class Compared:
    difference: Difference
    ledger: Ledger
    failure: str | None = None
    """How an arm ended before the comparison did."""


@dataclass(frozen=True)
class InLockstep(Request[Compared]):
    baseline: Arm
    variant: Arm
    seed: int
    steps: int | None = DEFAULT_STEPS
    modes: tuple[str, ...] | None = None
    logs: Path | None = None
    """For what the arms print. Without it, this is for a trial: it ends at the first difference."""

    def answers(self, worker: Worker) -> Iterator[Compared]:
        settings = Lockstep(Path(), self.steps, stops_at_a_difference=self.logs is None)
        settings = replace(
            settings, compiles=any(a.needs.compiles for a in (self.baseline, self.variant))
        )
        try:
            ledger, failure, settings = self._compare(worker, self.variant, settings, self.logs)
        except _DeployedError:
            if not self.logs:
                raise InputError("A script calls another runtime, and trains nothing.") from None
            yield Compared(
                *compare_scripts(self.baseline, self.variant, self.seed, worker, self.logs)
            )
            return
        if self.logs and not failure:
            ledger, failure = self._allowing_for_noise(worker, ledger, settings)
        if failure and not (self.logs and (ledger.steps or ledger.found)):
            raise FailedError(failure)
        if not (ledger.compared or ledger.found or ledger.skipped or ledger.unseen or ledger.notes):
            raise InputError("The variant never called a torch module with parameters.")
        fired = {r.label: ledger.fired.get(r.label, {}) for r in self.variant.variant.rewrites}
        if not failure and (idle := never_fired(fired, list(map(word, ledger.run_notes)))):
            raise InputError(idle)
        difference = answer_from(ledger, dropout_off=settings.dropout_off, modes=self.modes)
        if self.logs and not failure:
            difference = with_the_scores(
                difference, ledger, self.logs, self.variant.task.score_query
            )
            if not self.variant.task.shares_a_process_with(self.baseline.task):
                difference = with_the_seeds(difference, ledger)
        yield Compared(difference, ledger, failure.message if failure else None)

    def _compare(
        self, worker: Worker, variant: Arm, settings: Lockstep, logs: Path | None
    ) -> tuple[Ledger, Failure | None, Lockstep]:
        while True:
            ledger, failure = _SideBySide(worker, settings).run(
                self.baseline, variant, self.seed, logs
            )
            is_full = failure and "CUDA out of memory" in failure.message
            again = "takes_turns" if is_full else ledger.start_again_with
            if not again or getattr(settings, again):
                return ledger, failure, settings
            worker.say(_STARTING_AGAIN[again])
            settings = replace(settings, **{again: True})  # type: ignore[arg-type]

    def _allowing_for_noise(
        self, worker: Worker, ledger: Ledger, settings: Lockstep
    ) -> tuple[Ledger, Failure | None]:
        """A small difference may be the kernels' own, and other items or weights may be chance."""
        chance = {(Stage.WEIGHTS, "values"), (Stage.BATCH, "items"), (Stage.EVALUATION, "items")}
        chance |= {(Stage.BATCH, "prepared")}
        chance &= ledger.found.keys()
        small = {
            key: one.size
            for key, one in ledger.found.items()
            if key[1] in ("", "outputs", "buffers") and one.size and one.size < _MAY_BE_NOISE
        }
        if not (chance or small):
            return ledger, None
        worker.say("Running the baseline against itself, to see whether it repeats.")
        steps = max(*(ledger.found[key].step for key in (*chance, *small)), 3)
        own, _, _ = self._compare(worker, self.baseline, replace(settings, steps=steps), None)
        noise = own.rounding | {
            k[0]: d.size for k, d in own.found.items() if d.size and d.size < _MAY_BE_NOISE
        }
        failure = None
        if any(size <= 4 * noise.get(stage, 0) for (stage, _), size in small.items()):
            worker.say("It does not repeat bit for bit. Starting again, allowing for that.")
            ledger, failure, _ = self._compare(
                worker, self.variant, replace(settings, noise=noise), self.logs
            )
            ledger.notes["noise"] = (
                f"The baseline differs from itself by up to {max(noise.values()):.1g}, which "
                "counts as rounding."
            )
        for key in chance & own.found.keys() & ledger.found.keys():
            also = " Two runs of the baseline differ there too, so seed it, and compare again."
            ledger.found[key] = replace(ledger.found[key], cause=ledger.found[key].cause + also)
        return ledger, failure


class _DeployedError(Exception):
    """An arm evaluates a model in another runtime, so there are no steps to compare."""


class _RunningArm(threading.Thread):
    def __init__(self, worker: Worker, run: Run, seconds: float, log: Path | None) -> None:
        super().__init__(daemon=True)
        assert run.lockstep
        self.worker, self._run, self._seconds, self._log = worker, run, seconds, log
        self.is_baseline = run.lockstep.is_baseline
        self.side = "baseline" if self.is_baseline else "variant"
        self._placement = worker.place(run.arm)
        self.reply: Reply[object] | None = None
        self.error: Exception | None = None

    def run(self) -> None:
        run = self._run
        assert run.lockstep
        try:
            start = partial(run.arm.task.run, run)
            self.reply = self.worker.call(start, run, self._placement, self._seconds, log=self._log)
        except Exception as error:
            self.error = error
        with suppress(OSError):
            run.lockstep.ended(baseline=self.is_baseline).touch()

    def stop(self) -> None:
        assert self._run.shared
        with suppress(OSError):
            (draft := self._run.shared.new_file(".answer")).write_bytes(pickle.dumps(()))
            self._run.shared.answer.hardlink_to(draft)
        self.join()

    @property
    def failure(self) -> Failure | None:
        value = self.reply and self.reply.value
        return value if isinstance(value, Failure) else None


class _SideBySide:
    def __init__(self, worker: Worker, settings: Lockstep) -> None:
        folder = local_scratch(worker.context.attempt) / f"lockstep-{uuid.uuid4().hex[:16]}"
        self._worker, self._settings = worker, replace(settings, folder=folder)

    def run(
        self, baseline: Arm, variant: Arm, seed: int, logs: Path | None
    ) -> tuple[Ledger, Failure | None]:
        folder, arms = self._settings.folder, []
        self._worker.close()  # it may hold a GPU
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            for arm, side in ((baseline, "baseline"), (variant, "variant")):
                worker = stack.enter_context(closing(self._worker.twin()))
                run = scratch_run(arm, seed, worker.place(arm), {}, worker)
                run = replace(run, lockstep=replace(self._settings, is_baseline=side == "baseline"))
                run = stack.enter_context(in_folder(run, worker, own_process=True))
                arms.append(
                    _RunningArm(
                        worker, run, 2 * arm.resources.timeout + 60, logs and logs / f"{side}.log"
                    )
                )
            folder.mkdir()
            for one in arms:
                one.start()
                stack.callback(one.stop)
            hanging = self._follow(arms[0], arms[1], variant.resources.timeout)
            for one in reversed(arms):
                one.stop()
                if one.error:
                    raise one.error
            if (folder / ONLY_EVALUATES).exists():
                raise _DeployedError
            return self._conclusion(arms, hanging)

    def _ledger(self) -> Ledger:
        files = sorted(self._settings.folder.glob(f"*{LEDGER}"))
        return merged([pickle.loads(path.read_bytes()) for path in files]) if files else Ledger()

    def _follow(
        self, baseline: _RunningArm, variant: _RunningArm, seconds: float
    ) -> tuple[_RunningArm, str] | None:
        """Until the comparison is over. Gives an arm that hangs, and the sign of that."""
        began = said = busy_at = time.monotonic()
        used = 0.0
        while variant.is_alive() or (
            baseline.is_alive() and not variant.failure and self._ledger().baseline_ended
        ):
            (variant if variant.is_alive() else baseline).join(_POLL_SECONDS)
            if (self._settings.folder / ONLY_EVALUATES).exists():
                return None
            if baseline.failure and (
                baseline.failure.refused or not any(self._settings.folder.glob("*-passes-*"))
            ):
                return None
            now = time.monotonic()
            if now - said < min(_SECONDS_A_LINE, seconds / 4, IDLE_SECONDS / 4):
                continue
            processor = baseline.worker.processor_seconds() + variant.worker.processor_seconds()
            if abs(processor - used) > _IDLE_SHARE * (now - said):
                busy_at = now
            said, used, steps = now, processor, self._settings.steps
            self._worker.say(
                f"Compared {self._ledger().steps}{f' of up to {steps}' if steps else ''} steps in "
                f"{now - began:.0f} s."
            )
            if now - began > seconds or now - busy_at > IDLE_SECONDS:
                slow = baseline if self._is_waiting(variant) or not variant.is_alive() else variant
                slow.worker.print_its_stack()
                if now - began > seconds:
                    return slow, f"was still running after timeout={seconds:g} seconds"
                return slow, f"hangs: it has done nothing for {IDLE_SECONDS:g} seconds"
        return None

    def _is_waiting(self, arm: _RunningArm) -> bool:
        sign = self._settings.waiting(baseline=arm.is_baseline)
        return sign.exists() and time.time() - sign.stat().st_mtime < 2

    def _conclusion(
        self, arms: list[_RunningArm], hanging: tuple[_RunningArm, str] | None
    ) -> tuple[Ledger, Failure | None]:
        ledger, folder = self._ledger(), self._settings.folder
        for arm in arms:
            for path, _ in (
                arm.reply.reads.from_other_runs.items() if arm.reply and arm.reply.reads else ()
            ):
                ledger.unseen[
                    f"what follows from {Path(path).name}, which the {arm.side} read after the "
                    f"other arm wrote it (give each a folder with {{run_dir}})"
                ] = None
        if (folder / USES_A_RUNTIME).exists():
            ledger.left_out["the model that the code runs in another runtime"] = None
        programs = [len(list(folder.glob(f"*-claim-{side}-0"))) for side in (1, 0)]
        if ledger.is_whole and programs[0] > programs[1]:
            ledger.unseen["a further program of the baseline's that calls a model"] = None
        failed = next((arm for arm in arms if arm.failure), None)
        if failed and failed.failure and failed.failure.refused:
            raise FailedError(
                replace(failed.failure, message=f"In the {failed.side}: {failed.failure.message}")
            )
        if failed and failed.is_baseline and ledger.is_finished and not ledger.baseline_ended:
            failed = None  # after the steps that were asked for
        if hanging:
            arm, how, details = *hanging, ""
        elif failed and failed.failure:
            how = "was killed" if failed.failure.from_outside else "crashed"
            arm, details = failed, f"\n{failed.failure.message}"
        else:
            if not programs[0]:
                raise InputError("The baseline never called a torch module with parameters.")
            if (
                not (ledger.is_finished or ledger.unseen or ledger.found or ledger.start_again_with)
                and programs[1]
            ):
                ledger.unseen["the rest of the variant's run, which ended without a report"] = None
            return ledger, None
        ledger.is_whole = False
        ledger.found = {
            key: one for key, one in ledger.found.items() if key not in ledger.at_the_end
        }
        ledger.unseen = {f"the rest of the run, since the {arm.side} {how}": None}
        after = f"After {counted(ledger.steps, 'step')}, the" if ledger.steps else "The"
        return ledger, Failure(Cause.CRASH, f"{after} {arm.side} {how}.{details}")
