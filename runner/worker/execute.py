"""Carrying out one order, whatever goes wrong in it."""

from runner.worker import code  # noqa: F401, I001 (fingerprints our code before any is loaded)

import faulthandler
import importlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from runner.analysis.errors import listed
from runner.config.schema import ExternalArm, LoopArm
from runner.external import client
from runner.record.results import Outcome, Result, Status
from runner.worker import check, runs
from runner.worker.warm import WarmWorker
from runner.worker.failures import as_failure
from runner.worker.context import Context
from runner.worker.orders import Answer, Check, Inspection, Order, KeyedArm, Training

_workers: dict[str, WarmWorker] = {}


def execute(order: Order, context: Context, dump: TextIO) -> Iterator[Answer]:
    """`dump` receives the traceback if the order outlasts its time limit, which ends the worker."""
    if context.attempt not in _workers:
        _workers.clear()
        _workers[context.attempt] = WarmWorker(context)
    worker = _workers[context.attempt]
    worker.context = context
    if isinstance(order, Training):
        yield from _results(order, worker, dump)
        return
    try:
        yield (
            _check(order, worker, dump)
            if isinstance(order, Check)
            else _inspect(order, worker, dump)
        )
    except (Exception, SystemExit) as error:
        yield as_failure(error)


def _check(order: Check, worker: WarmWorker, dump: TextIO) -> Answer:
    arm, checked = order.arm, check.check_arm(order.arm, worker)
    if not order.probe or not isinstance(arm, LoopArm):
        return checked
    batches = worker.batches(arm)
    with _time_limit(arm.timeout, worker, dump):
        return worker.call(arm, lambda: check.probe(arm, batches, checked))[0]


def _inspect(order: Inspection, worker: WarmWorker, dump: TextIO) -> Answer:
    from runner.inspection.arms import inspect_arms

    with _time_limit(order.variant.timeout + client.GRACE_SECONDS, worker, dump):
        return inspect_arms(order, worker)


def _results(order: Training, worker: WarmWorker, dump: TextIO) -> Iterator[Result]:
    context, waiting = worker.context, {(s.key, seed): s for s, seed in order.runs}
    started = time.time()

    def result(keyed: KeyedArm, seed: int, outcome: Outcome) -> Result:
        del waiting[keyed.key, seed]
        return Result(
            **dict(outcome),
            identity=keyed.identity,
            seed=seed,
            stack=list(order.stack),
            trial=context.trial,
            attempt=context.attempt,
            started=started,
            wall_seconds=time.time() - started,
        )

    try:
        crash = _outdated(order.keyed, worker)
        if not crash:
            for keyed, seed, outcome in _outcomes(order, worker, dump):
                if crash := _outdated(keyed, worker):
                    break
                yield result(keyed, seed, outcome)
    except (Exception, SystemExit) as error:
        crash = runs.crashed(as_failure(error))
    for (_, seed), keyed in list(waiting.items()):
        assert crash is not None
        yield result(keyed, seed, crash)


def _outcomes(
    order: Training, worker: WarmWorker, dump: TextIO
) -> Iterator[tuple[KeyedArm, int, Outcome]]:
    arm, [seed, *_] = order.keyed.arm, order.seeds
    if isinstance(arm, ExternalArm):
        outcome = client.run(order.keyed, seed, worker.server, worker.device(arm), worker.context)
        yield order.keyed, seed, outcome
        return
    worker.batches(arm)
    importlib.import_module("torch._dynamo")  # the first optimizer would, on the run's time
    with _time_limit(arm.timeout * (len(order.stack) or 1), worker, dump):
        yield from runs.outcomes(order, worker)


def _outdated(keyed: KeyedArm, worker: WarmWorker) -> Outcome | None:
    """A result must never be stored under a key that no longer describes it."""
    changes = worker.identify(keyed.arm).changes_since(keyed.identity.without_source())
    if not changes:
        return None
    error = f"Changed since the trial began: {listed(changes, 6)}."
    return Outcome(status=Status.CRASHED, error=error, outdated=True)


@contextmanager
def _time_limit(seconds: float, worker: WarmWorker, dump: TextIO) -> Iterator[None]:
    if os.getpid() != worker.context.driver:  # the basic launcher has no worker to sacrifice
        faulthandler.dump_traceback_later(seconds, exit=True, file=dump)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
