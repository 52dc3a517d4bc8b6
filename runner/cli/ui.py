"""Start the MLflow dashboard on loopback, and print the link to the latest answer."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from runner.analysis.errors import InputError
from runner.cli.console import Exit, answer, deferred_interrupts, say
from runner.cli.parser import Parser
from runner.execution.cleanup import cleaned_up
from runner.secrets import redact
from runner.store.results import Results
from runner.store.tracking import client as store
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import Trials

_HOST, _USUAL_PORT = "127.0.0.1", 5000


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("ui", __doc__)
    parser.add_argument("--port", type=int, help=f"{_USUAL_PORT} if it is free, else any")
    parser.add_argument("--results", type=Path, default=".seedtrial", help="the results folder")
    parser.add_argument("--experiment", help="by default, that of the latest trial")
    options = parser.parse_args(arguments)
    trials, path = Trials(options.results), store.sqlite_file()
    latest = trials.all()[-1:]
    if not latest and path and not path.exists():
        raise InputError("There are no trials in this folder. Run one, or go to its folder.")
    usual = latest[0].settings["experiment"] if latest else os.environ.get("MLFLOW_EXPERIMENT_NAME")
    name = options.experiment or usual or "seedtrial"
    logger = MlflowLogger(name, trials, Results(options.results, on_damage=say), say)
    with store.short_timeouts():
        logger.catch_up([record.id for record in latest if name == usual and record.verdict])
    if store.tracking_uri().startswith(("http://", "https://")):
        scheme, _, rest = store.tracking_uri().partition("://")
        _show(*logger.links(f"{scheme}://{rest.rpartition('@')[2]}"))
        return Exit.DONE
    port = _free_port(options.port)
    return _serve(port, logger.links(f"http://{_HOST}:{port}"))


def _show(latest: str, table: str) -> None:
    answer(latest)
    say("That is the latest answer. Click Show more for its plots, or Artifacts for the report.")
    say(f"All answers in one table: {table}")


def _free_port(wanted: int | None) -> int:
    for port in [_USUAL_PORT, 0] if wanted is None else [wanted]:
        try:
            with socket.create_server((_HOST, port)) as probe:
                return int(probe.getsockname()[1])
        except (OSError, OverflowError) as error:
            problem = error
    raise InputError(f"--port {wanted} cannot be used ({problem}). Choose another.")


def _serve(port: int, links: tuple[str, str]) -> Exit:
    # The store's URI may hold a password, which a command line would show to every user.
    environment = {"MLFLOW_BACKEND_STORE_URI": store.tracking_uri()}
    environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    with (
        deferred_interrupts() as interrupted,
        cleaned_up(secrets.token_hex(4)),
        tempfile.TemporaryFile() as log,
    ):
        server = subprocess.Popen(
            [*command, "--workers", "1"],
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        shown = False
        while server.poll() is None and not interrupted():
            if not shown and (shown := _answers(port)):
                _show(*links)
                say("Press Ctrl-C to stop the dashboard.")
            time.sleep(0.2)
        if interrupted():
            return Exit.INTERRUPTED
        log.seek(0)
        last = redact(log.read()[-2000:].decode(errors="replace"))
        raise ChildProcessError(f"MLflow's server ended with status {server.returncode}.\n{last}")


def _answers(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
