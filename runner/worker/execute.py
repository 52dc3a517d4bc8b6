"""Carrying out one order, whatever goes wrong in it."""

from runner.worker import code  # noqa: F401, I001 (fingerprints our code before any is loaded)

import faulthandler
import importlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from runner.config.schema import ExternalArm, LoopArm
from runner.external import client
from runner.record.results import Outcome, Result, Status
from runner.worker import check, runs
from runner.worker.bench import Bench
from runner.worker.failures import describe
from runner.worker.job import Context
from runner.worker.orders import Answer, Check, Inspection, Order, Subject, Training

_benches: dict[str, Bench] = {}


def execute(order: Order, context: Context, dump: TextIO) -> Iterator[Answer]:
    """`dump` receives the traceback if the order outlasts its time limit, which ends the worker."""
    if context.attempt not in _benches:
        _benches.clear()
        _benches[context.attempt] = Bench(context)
    bench = _benches[context.attempt]
    bench.context = context
    if isinstance(order, Training):
        yield from _results(order, bench, dump)
        return
    try:
        yield (
            _check(order, bench, dump) if isinstance(order, Check) else _inspect(order, bench, dump)
        )
    except (Exception, SystemExit) as error:
        yield describe(error)


def _check(order: Check, bench: Bench, dump: TextIO) -> Answer:
    arm, checked = order.arm, check.identify(order.arm, bench)
    if not order.probe or not isinstance(arm, LoopArm):
        return checked
    batches = bench.batches(arm)
    with _time_limit(arm.timeout, bench, dump):
        return bench.call(arm, lambda: check.probe(arm, batches, checked))[0]


def _inspect(order: Inspection, bench: Bench, dump: TextIO) -> Answer:
    from runner.inspection.arms import inspect_arms

    with _time_limit(order.variant.timeout + client.GRACE_SECONDS, bench, dump):
        return inspect_arms(order, bench)


def _results(order: Training, bench: Bench, dump: TextIO) -> Iterator[Result]:
    context, waiting = bench.context, {(s.key, seed): s for s, seed in order.runs}
    started = time.time()

    def result(subject: Subject, seed: int, outcome: Outcome) -> Result:
        del waiting[subject.key, seed]
        return Result(
            **dict(outcome),
            identity=subject.identity,
            seed=seed,
            stack=list(order.stack),
            trial=context.trial,
            attempt=context.attempt,
            started=started,
            wall_seconds=time.time() - started,
        )

    try:
        crash = _outdated(order.subject, bench)
        if not crash:
            for subject, seed, outcome in _outcomes(order, bench, dump):
                if crash := _outdated(subject, bench):
                    break
                yield result(subject, seed, outcome)
    except (Exception, SystemExit) as error:
        crash = runs.crashed(describe(error))
    for (_, seed), subject in list(waiting.items()):
        assert crash is not None
        yield result(subject, seed, crash)


def _outcomes(
    order: Training, bench: Bench, dump: TextIO
) -> Iterator[tuple[Subject, int, Outcome]]:
    arm, [seed, *_] = order.subject.arm, order.seeds
    if isinstance(arm, ExternalArm):
        outcome = client.run(order.subject, seed, bench.server, bench.device(arm), bench.context)
        yield order.subject, seed, outcome
        return
    bench.batches(arm)
    importlib.import_module("torch._dynamo")  # the first optimizer would, on the run's time
    with _time_limit(arm.timeout * (len(order.stack) or 1), bench, dump):
        yield from runs.outcomes(order, bench)


def _outdated(subject: Subject, bench: Bench) -> Outcome | None:
    """A result must never be stored under a key that no longer describes it."""
    changes = bench.identify(subject.arm).changes_since(subject.identity.without_source())
    if not changes:
        return None
    error = f"Changed since the trial began: {', '.join(changes[:5])}."
    return Outcome(status=Status.CRASHED, error=error, outdated=True)


@contextmanager
def _time_limit(seconds: float, bench: Bench, dump: TextIO) -> Iterator[None]:
    if os.getpid() != bench.context.driver:  # the basic launcher has no worker to sacrifice
        faulthandler.dump_traceback_later(seconds, exit=True, file=dump)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
