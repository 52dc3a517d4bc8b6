"""Telling the user's own files and modules from installed ones."""

import functools
import os
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType

from runner.cache.code import PACKAGE
from runner.cache.packages import Package, installed_packages

_LOADED_NS = time.time_ns()
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")
_NOT_THE_USERS = {"site-packages", "dist-packages", "__pycache__", ".git"}
_NOT_THE_USERS.add("_remote_module_non_scriptable.py")  # an older torch writes it at each import


def is_local(path: str) -> bool:
    foreign = _is_foreign(path, _foreign(os.getcwd()))
    return not foreign and _NOT_THE_USERS.isdisjoint(path.split(os.sep))


def is_users(frame: FrameType | None) -> bool:
    file = frame.f_code.co_filename if frame else "<"
    return not file.startswith("<") and is_local(os.path.abspath(file))


def loaded_packages() -> dict[Package, str]:
    """The fingerprint of each installed package that this process has imported."""
    packages = (package for module, package in _installed().items() if module in sys.modules)
    return {package: _as_loaded(package) for package in packages}


def package_versions() -> dict[str, str]:
    """Of Python, and of each installed package that this process has imported."""
    found = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in sys.stdlib_module_names and name != "runner":
            if isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str):
                found[name] = str(version)
            elif package := _installed().get(name):
                found[name] = package.record.parent.stem.partition("-")[2]
    return found


def local_modules() -> dict[str, ModuleType]:
    found, foreign = {}, _foreign(os.getcwd())
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and (spec := module.__dict__.get("__spec__")):
            if spec.has_location and ".." not in spec.origin and _is_foreign(spec.origin, foreign):
                continue  # as thousands are, so the slower test below is kept for the rest
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
            if name.partition(".")[0] not in ("__main__", "hydra_plugins"):
                with suppress(KeyError):  # a namespace package whose parent is gone
                    if any(is_local(os.path.join(os.path.abspath(p), "")) for p in places):
                        found[name] = module
    return found


def _is_foreign(path: str, folders: tuple[str, ...]) -> bool:
    return path.startswith(folders) and not path.startswith("/dev/shm/")


@functools.cache
def _foreign(cwd: str) -> tuple[str, ...]:
    ours = [PACKAGE, PACKAGE.parent / "hydra_plugins", *(p.resolve() for p in PACKAGE.iterdir())]
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    system = [folder for folder in _SYSTEM if not Path(cwd).is_relative_to(folder)]
    return tuple(os.path.join(str(folder), "") for folder in (*system, *python, *ours))


_installed = functools.cache(installed_packages)


@functools.cache
def _as_loaded(package: Package) -> str:
    return package.fingerprint(_LOADED_NS)
