"""Starting Hydra, and turning its errors into ours."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

import runner.conf
from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError, suggest
from runner.config.arguments import for_hydra
from runner.rewriting.catalogue import EXTRA_VARIANTS
from runner.settings import flatten
from runner.tasks.registry import task_kinds

BUILT_IN = Path(runner.conf.__file__).parent


def read_sweep(arguments: Sequence[str]) -> Sweep:
    """Let Hydra read `arguments`. Exits if they hold a flag such as --cfg, which Hydra answers."""
    _register_tasks()
    received: list[Any] = []
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")

    def receive(sweep: Any) -> None:
        received.append(sweep)

    sys.argv = ["seedtrial", *for_hydra(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        with config_errors():
            hydra.main(str(BUILT_IN), "config", version_base="1.3")(receive)()
    finally:
        sys.argv = argv
        if full_error is None:
            del os.environ["HYDRA_FULL_ERROR"]  # the user's own Hydra scripts would inherit it
    if not received:
        raise SystemExit(0)
    if type(received[0]).__name__ != Sweep.__name__:  # Hydra's plugin scan reloads the class
        raise InputError("A trial needs its own sweeper: leave hydra.mode and hydra/sweeper.")
    return Sweep(**vars(received[0]))


def extra_variants() -> set[str]:
    """Built-in ones that a glob leaves out, and that a user's file of the same name replaces."""
    return {path.stem for path in EXTRA_VARIANTS.glob("*.yaml")}


def _register_tasks() -> None:
    """A kind of task with no file in conf/task is offered with its fields' defaults."""
    for name, kind in task_kinds().items():
        if not (BUILT_IN / "task" / f"{name}.yaml").exists():
            fields = kind.model_fields.items()
            defaults = {key: None if f.is_required() else f.default for key, f in fields}
            ConfigStore.instance().store(name, defaults | {"name": name}, group="task")


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except yaml.YAMLError as error:
        raise InputError(
            f"A config file is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    except UnicodeDecodeError:
        raise InputError("A config file is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError("A config file includes itself, by defaults: or an anchor.") from None
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        raise InputError(_explain(error)) from None


def _explain(error: Exception) -> str:
    message = str(error)
    option = re.search(r"Could not find '(.+)/([^/\n]+)'", message)
    if isinstance(error, MissingConfigException) and option and error.options:
        group, name = option.groups()
        own = " Your own files go under --config-dir." if group == "variant" else ""
        return f"{group}={name} is not known. {suggest(name, error.options)}{own}"
    if "requires --multirun" in message or "Ambiguous value" in message:
        return "--cfg shows the settings of one arm. Give one value for each key but seed."
    if key := re.search(r"Could not override '([^']+)'", message):
        if key[1] in (known := _known_keys()):
            return f"{key[1]} does not apply to the chosen task or data. Set task= or data= too."
        return f"There is no setting {key[1]}. {suggest(key[1], known)}"
    return " ".join(re.split(r"\n\s*(?:Config search path|object_type)", message)[0].split())


def _known_keys() -> set[str]:
    keys = {group.name for group in BUILT_IN.iterdir() if any(group.glob("*.yaml"))}
    for pattern, prefix in [("", ""), ("task/", ""), ("data/", "data."), ("model/", "model.")]:
        for path in BUILT_IN.glob(f"{pattern}*.yaml"):
            keys.update(key for key, _ in flatten(yaml.safe_load(path.read_text()), prefix))
    return {key for key in keys if not key.startswith(("hydra", "defaults"))}
