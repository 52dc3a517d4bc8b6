"""Opening the MLflow store safely, or failing within seconds."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from runner.store.files import StorageError, storing
from runner.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

DEFAULT_URI = "sqlite:///mlflow.db"
_CAUSES = ("Connection refused", "Connection aborted", "timed out", "Name or service not known")
_SQLITE = "sqlite:///"
SECONDS_TO_CONNECT, SECONDS_A_REQUEST = 3, 20
_RETRIES = 3
"""After a 429, a 5xx or a timeout. The waits between them are 0, 2 and 4 s."""
_ANSWERS = "it answers"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI


def sqlite_file() -> Path | None:
    uri = tracking_uri()
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


@contextmanager
def short_timeouts(seconds: int = SECONDS_A_REQUEST, retries: int = _RETRIES) -> Iterator[None]:
    """MLflow would retry a dead server for minutes. The user's own settings win."""
    ours = {
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": str(retries),
        "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
        "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(seconds),
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }
    added = {name: value for name, value in ours.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def connect() -> "MlflowClient":
    """A client that has had an answer from the store, which is made if it is a new SQLite file."""
    turn_off_telemetry()
    import mlflow
    from mlflow.store.db import utils

    for name in ("mlflow", "alembic", "sqlalchemy"):  # we report what they raise
        logging.getLogger(name).setLevel(logging.CRITICAL)
    setattr(utils, "MAX_RETRY_COUNT", 1)  # noqa: B010 (a database that is down is retried for minutes)
    try:
        if path := sqlite_file():
            _create(path)
        client = mlflow.MlflowClient(tracking_uri())
        _ask_once(client)
    except StorageError:
        raise
    except Exception as error:
        advice = "Start it, or correct or unset MLFLOW_TRACKING_URI."
        if (why := brief(error)).startswith(_ANSWERS):
            advice = ""
        elif sqlite_file():
            advice = (
                f"If it is outdated, run: mlflow db upgrade {tracking_uri()}. Or name another "
                "with MLFLOW_TRACKING_URI, to which the result files are then logged."
            )
        raise StorageError(
            f"Cannot open the MLflow store {tracking_uri()}: {why} {advice}".rstrip()
        ) from None
    return client


def _ask_once(client: "MlflowClient") -> None:
    """A server that is busy or slow gets more time. One that is not there gets none."""
    try:
        with short_timeouts(SECONDS_TO_CONNECT, retries=0):
            client.search_experiments(max_results=1)
    except Exception as error:
        is_slow = "Read timed out" in str(error)
        if not _is_http() or (not is_slow and any(cause in str(error) for cause in _CAUSES)):
            raise
        with short_timeouts(retries=0 if is_slow else _RETRIES):
            client.search_experiments(max_results=1)


def _is_http() -> bool:
    return tracking_uri().startswith("http")


def _refusal(error: BaseException) -> HTTPStatus | None:
    """The status with which the server answers now. MLflow's errors often leave it out."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    if not _is_http() or any(cause in str(error) for cause in _CAUSES):
        return None
    with suppress(Exception):
        reply = http_request(
            get_default_host_creds(tracking_uri()), "/api/2.0/mlflow/experiments/search", "POST",
            max_retries=0, timeout=SECONDS_TO_CONNECT, raise_on_status=False,
            json={"max_results": 1},
        )  # fmt: skip
        return None if reply.ok else HTTPStatus(reply.status_code)
    return None


def search(
    client: "MlflowClient", experiment: str, query: str = "", *, deleted_too: bool = False
) -> Iterator["Run"]:
    """Every page of a search."""
    from mlflow.entities import ViewType

    view, token = ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY, None
    while True:
        page = client.search_runs([experiment], query, view, max_results=500, page_token=token)
        yield from page
        if not (token := page.token):
            return


def brief(error: BaseException) -> str:
    if status := _refusal(error):
        login = " Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and its PASSWORD."
        return f"{_ANSWERS} {status.value} ({status.phrase}).{login * (status in (401, 403))}"
    text = " ".join(str(error).split())
    for cause in _CAUSES:
        if cause in text:
            return f"{cause.lower()}."
    return f"{text[:300].rstrip('.')}."


def _create(path: Path) -> None:
    """Two commands making one store, or a kill while it is made, would ruin it for good."""
    import mlflow

    if path.exists() and path.stat().st_size:
        return
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists() and path.stat().st_size:
                return
            draft = path.with_name(f".{path.name}.new")
            leftovers = (f"{path}-{part}" for part in ("journal", "wal", "shm"))
            for name in (str(draft), f"{draft}-journal", *leftovers):
                Path(name).unlink(missing_ok=True)
            mlflow.MlflowClient(f"{_SQLITE}{draft}").search_experiments(max_results=1)
            os.replace(draft, path)
