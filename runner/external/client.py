"""Asking the server for one run of the user's code, and making an outcome of it."""

import functools
import json
import math
import os
import signal
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.analysis.errors import InputError, NotApplicableError
from runner.config.schema import ExternalArm, ScriptTask
from runner.external.messages import REPLY, Reply, Request
from runner.external.score import printed_score, returned_score
from runner.record.files import storing, write_whole
from runner.record.results import OUTPUT, Outcome, Results, Status, result_id
from runner.record.secrets import redact
from runner.worker.code import PACKAGE
from runner.worker.context import Context
from runner.worker.orders import KeyedArm

GRACE_SECONDS = 120
_TAIL_CHARACTERS = 4000
_START = "import sys; sys.path[0] = sys.argv[1]; from runner.external.server import serve; serve()"


@dataclass(frozen=True)
class Ended:
    reply: Reply
    output: str
    problem: str | None
    """How the process failed, if it did."""

    @functools.cached_property
    def redacted(self) -> str:
        return redact(self.output)

    @property
    def tail(self) -> str:
        return self.redacted[-_TAIL_CHARACTERS:].rstrip()


class Server:
    """A worker's handle on its server, which is started when first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._settings: dict[str, str] = {}

    def run(self, request: Request, device: torch.device) -> Ended:
        folder, printed = Path(request.folder), Path(request.output)
        with storing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            printed.touch(0o600)
        process = self._started(_environment(request.arm, device))
        assert process.stdin and process.stdout
        print(request.model_dump_json(by_alias=True), file=process.stdin, flush=True)
        status = json.loads(process.stdout.readline() or "-9")
        try:
            reply = Reply.model_validate_json((folder / REPLY).read_bytes())
            (folder / REPLY).unlink()
        except (OSError, ValueError):
            reply = None
        output = printed.read_bytes().decode(errors="replace")
        printed.unlink()
        problem = _problem(status, request.arm.timeout)
        if reply is None and problem is None:
            problem = "left through os._exit, before its rewrites could be counted"
        return Ended(reply or Reply(), output, problem)

    def _started(self, settings: dict[str, str]) -> subprocess.Popen[str]:
        if self._process and (self._process.poll() is not None or settings != self._settings):
            self._process.kill()
            self._process.wait()
            self._process = None
        if self._process is None:
            self._settings = settings
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(PACKAGE.parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                env={**os.environ, **settings},
            )
        return self._process


def run(
    keyed: KeyedArm, seed: int, server: Server, device: torch.device, context: Context
) -> Outcome:
    arm = keyed.arm
    assert isinstance(arm, ExternalArm)
    name = result_id(keyed.key, seed, context.trial, context.attempt)
    folder = Results(context.results).attachments(name)
    ended = server.run(request(arm, seed, folder, context.scratch, context), device)
    write_whole(folder / OUTPUT, ended.redacted.encode())
    reply, task = ended.reply, arm.task
    observed = reply.observed.model_copy(update={"output": ended.tail})
    crash = Outcome(status=Status.CRASHED, observed=observed)
    try:
        raise_if_failed(ended, arm)
        if isinstance(task, ScriptTask):
            try:
                score = printed_score(ended.output, task)
            except InputError as error:
                last = "\n".join(ended.tail.splitlines()[-5:]) or "(nothing)"
                raise InputError(f"{error}\nThe last that it printed:\n{last}") from None
        elif reply.returned is None:
            raise InputError(f"task.train={task.train} exited. It must return the score.")
        else:
            score = returned_score(reply.returned, task)
    except (InputError, ChildProcessError) as error:
        refused = isinstance(error, InputError)
        return crash.model_copy(update={"error": redact(str(error)), "refused": refused})
    value = score.metrics[score.metric]
    line, label = (text and redact(text)[-500:] for text in (score.line, score.label))
    return Outcome(
        status=Status.FINISHED if math.isfinite(value) else Status.DIVERGED,
        metric=score.metric,
        score=value if math.isfinite(value) else None,
        metrics={name: number for name, number in score.metrics.items() if math.isfinite(number)},
        fired=reply.fired,
        warnings=reply.warnings,
        initial_weights=reply.initial_weights,
        reads=reply.reads,
        observed=observed.model_copy(
            update={"line": line, "precision": score.precision, "label": label}
        ),
    )


def request(arm: ExternalArm, seed: int, folder: Path, scratch: Path, context: Context) -> Request:
    return Request(
        arm=arm,
        seed=seed,
        folder=str(folder),
        output=str(scratch / f"{uuid.uuid4().hex}.txt"),
        results=str(context.results),
        variables=context.variables,
    )


def raise_if_failed(ended: Ended, arm: ExternalArm) -> None:
    if ended.reply.refusal:
        error = NotApplicableError if ended.reply.not_applicable else InputError
        raise error(ended.reply.refusal)
    if ended.problem:
        if isinstance(arm.task, ScriptTask):
            name, advice = arm.task.path, " Check task.args, and that it runs by itself."
        else:
            name, advice = arm.task.train, ""
        raise ChildProcessError(f"{name} {ended.problem}.{advice}\n{ended.tail}".rstrip())


def _problem(status: int | None, timeout: float) -> str | None:
    if status is None:
        return f"was still running after timeout={timeout:g} seconds"
    if status < 0:
        return f"was killed by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None


def _environment(arm: ExternalArm, device: torch.device) -> dict[str, str]:
    """Scripts choose a device by what they can see, so they are shown only their own."""
    visible = ""
    if device.type == "cuda":
        named = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = named.split(",")[device.index] if named else str(device.index)
    return {
        "CUDA_VISIBLE_DEVICES": visible,
        "PYTHONHASHSEED": "0",  # or the order of a set would differ between the arms
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        **{f"{name}_NUM_THREADS": str(arm.threads) for name in ("OMP", "MKL", "OPENBLAS")},
    }
