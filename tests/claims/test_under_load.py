"""A tracking server that is busy, and a variant that is refused among others."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runner.store.files import StorageError
from runner.store.tracking import client
from tests.project import QUICK
from tests.runner.evaluations import F, evaluate, set_up


@contextmanager
def server(monkeypatch, replies):
    """It gives these statuses in turn, and then empty lists. None is a reply that comes late."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = replies.pop(0) if replies else 200
            time.sleep(0 if status else 1.5)
            self.send_response(status or 200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(json.dumps({}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.daemon_threads = False  # or a late reply's error is printed during another test
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setattr(client, "SECONDS_TO_CONNECT", 1)
        yield
        running.shutdown()


@pytest.mark.parametrize("fault", [429, 503, None])
def test_a_passing_fault_is_retried(monkeypatch, fault):
    with server(monkeypatch, replies := [fault]):
        store = client.connect()
        replies.append(fault)
        with client.short_timeouts(1):
            assert store.search_experiments() == [] == replies


def test_a_401_is_called_what_it_is(monkeypatch):
    with (
        server(monkeypatch, [401] * 9),
        pytest.raises(StorageError, match=r"401 \(Unauthorized.*TOKEN"),
    ):
        client.connect()


@pytest.mark.slow
def test_a_refused_variant_does_not_end_the_others(project):
    set_up(project)
    for name, old, new in (
        ("good", "gelu", "tanh"),
        ("idle", "silu", "tanh"),
        ("typo", "gelu", "no"),
    ):
        project.write(
            f"conf/variant/{name}.yaml", f"rewrites: [{{function: {F}.{old}, with: ops.{new}}}]"
        )
    variants = "--config-dir=conf", "variant=idle,good,typo"
    ended = evaluate(project, *variants, "margin=0.1", "require=not_worse", status=2)
    assert (project.comparison()["variant"], project.comparison()["verdict"]) == (
        "good",
        "equivalent",
    )
    assert sorted(project.verdict()["refused"]) == ["idle on ev.py", "typo on ev.py"]
    assert "require=not_worse is not met" in ended.out
    ended = project.run(
        "diff", "--fixed-shapes", "--require=edge", *variants, "--", "python", "ev.py"
    )
    assert "--require edge is not met" in ended.err
    assert ended.status == 2 and "good against baseline" in ended.out and "never fires" in ended.err
    project.trial("--config-dir=conf", "variant=idle,explicit_norm", "seed=0", *QUICK, status=2)
    assert project.comparison()["variant"] == "explicit_norm"
