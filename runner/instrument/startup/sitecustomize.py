"""Run by every Python that a user's command starts, through PYTHONPATH or `seedtrial.pth`.

That Python may belong to another environment, so seedtrial is loaded by its path.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_OLDEST_PYTHON = 3, 10


class _EndAtTorch:
    """A Python that cannot join may be any tool, but must not train without the rewrite."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch" and importlib.machinery.PathFinder.find_spec(name):
            os._exit(1)


def _load(name: str, spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _join(here: str) -> None:
    package = os.path.dirname(os.path.dirname(here))
    _load("runner", importlib.util.spec_from_file_location("runner", f"{package}/__init__.py"))
    try:
        if sys.version_info[:2] < _OLDEST_PYTHON:
            raise ImportError(f"it is Python {sys.version.split()[0]}")
        from runner.instrument.joining import join_at_start

        join_at_start()
    except Exception as error:
        with open(os.path.join(os.environ["SEEDTRIAL_RUN"], "unreachable"), "a") as file:
            print(f"{sys.executable} ({type(error).__name__}: {error})", file=file)
        sys.meta_path.insert(0, _EndAtTorch())


_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if path != _HERE]
if os.environ.get("SEEDTRIAL_STARTUP") and not hasattr(sys, "seedtrial_joined"):
    vars(sys)["seedtrial_joined"] = True
    _join(_HERE)
if __name__ == "sitecustomize":  # this file has hidden the environment's own
    _load(__name__, importlib.machinery.PathFinder.find_spec(__name__))
