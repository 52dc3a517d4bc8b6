"""One run of the user's script or function, in a process of its own."""

import faulthandler
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics.state import seed_everything
from runner.config.schema import ScriptTask
from runner.external.hooks import Hooks
from runner.external.inputs import input_files
from runner.external.messages import REPLY, RUN_DIR, Reply, Request
from runner.swapping.names import resolve
from runner.training.device import configure
from runner.worker.code import PACKAGE
from runner.worker.watch import Watch

SHOW_TRACEBACK = signal.SIGUSR2


def main(request: Request) -> int:
    """Returns the process's exit status."""
    folder, task = Path(request.folder), request.arm.task
    _detach(Path(request.output))
    configure(threads=request.arm.threads)
    script = task.path if isinstance(task, ScriptTask) else None

    reply, hooks, pid, status = Reply(), None, os.getpid(), 0
    watch = Watch(
        [Path(request.results)], set(input_files(task.inputs or (), Path(request.results)))
    )
    try:
        with watch.watching():
            home = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
            sys.path[:1] = dict.fromkeys([home, os.getcwd()])
            hooks = (
                _Inspector(request, script)
                if request.inquiry
                else Hooks(request.arm.variant.rewrites, script)
            )
            hooks.install()
            _release_our_name()
            reply.returned = _run(request, folder / RUN_DIR)
    except SystemExit as end:
        if end.code is not None and not isinstance(end.code, int):
            print(end.code, file=sys.stderr)
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException as error:
        reply.refusal = str(error) if isinstance(error, InputError) else None
        traceback.print_exception(type(error), error, _users_part(error))
        status = 1
    if os.getpid() == pid:  # and not a fork of the script's own
        reply.reads = watch.reads(request.variables)
        if hooks:
            hooks.report(reply)
        (folder / REPLY).write_text(reply.model_dump_json())
    return status


def _run(request: Request, run_dir: Path) -> dict[str, float] | float | None:
    task = request.arm.task
    if isinstance(task, ScriptTask):
        if any("{run_dir}" in argument for argument in request.arm.arguments):
            run_dir.mkdir(exist_ok=True)
        arguments = (a.replace("{seed}", str(request.seed)) for a in request.arm.arguments)
        sys.argv = [task.path, *(a.replace("{run_dir}", str(run_dir)) for a in arguments)]
        seed_everything(request.seed)
        runpy.run_path(os.path.abspath(task.path), run_name="__main__")
        return None
    sys.argv = [task.train]
    seed_everything(request.seed)  # importing it may draw random numbers too
    train = resolve(task.train, "task.train")
    seed_everything(request.seed)
    try:
        returned = train(request.seed)
    except TypeError as error:
        if error.__traceback__ and not error.__traceback__.tb_next:
            raise InputError(f"task.train={task.train} must take the seed alone: {error}") from None
        raise
    if isinstance(returned, Mapping):
        numbers = {str(name): _number(value) for name, value in returned.items()}
        return {name: value for name, value in numbers.items() if value is not None}
    if (number := _number(returned)) is None:
        raise InputError(
            f"task.train={task.train} returned {type(returned).__name__}. Return the score as a "
            "number, or a dict of numbers."
        )
    return number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


class _Inspector(Hooks):
    """Ends the process at the first forward pass, with a comparison made there."""

    def __init__(self, request: Request, script: str | None) -> None:
        from runner.inspection.models import inspect_models

        super().__init__((), script)
        self._request, self._inspect = request, inspect_models

    def first_call(self, model: nn.Module, args: Any, kwargs: Any) -> NoReturn:
        request, reply = self._request, Reply()
        assert request.inquiry
        self.uninstall()
        try:
            reply.inspection = self._inspect(request.inquiry, (model, model), (args, kwargs))
        except InputError as error:
            reply.refusal, reply.not_applicable = str(error), isinstance(error, NotApplicableError)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        Path(request.folder, REPLY).write_text(reply.model_dump_json())
        os._exit(0)  # no handler of the script's may go on to train or save


def _detach(output: Path) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, stream)
    faulthandler.enable()
    faulthandler.register(SHOW_TRACEBACK)


def _release_our_name() -> None:
    """Let a script import a module of its own that is also called runner."""
    own = [Path(sys.path[0], name) for name in ("runner.py", "runner/__init__.py")]
    if any(path.exists() and path.resolve().parent != PACKAGE.resolve() for path in own):
        for name in [name for name in sys.modules if name.partition(".")[0] == "runner"]:
            del sys.modules[name]


def _users_part(error: BaseException) -> Any:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace
