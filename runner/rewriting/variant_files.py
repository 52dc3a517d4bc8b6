"""Reading and writing a variant that is only rewrites. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from runner.analysis.errors import InputError
from runner.analysis.yaml_files import load_yaml
from runner.rewriting.catalogue import KEYS
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.rewrite_settings import parse_rewrite, settings_of

_MARK = b"# Written by seedtrial"
_FORMAT = 1


def read_rewrites(path: Path) -> tuple[Rewrite, ...]:
    try:
        content = load_yaml(path.read_bytes())
    except OSError as error:
        raise InputError(f"The variant {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold rewrites: and a list of them.")
    for key in content.keys() - {"description", "rewrites", *KEYS}:
        if not (key == "task" and isinstance(content[key], str)):
            raise InputError(
                f"{path} sets {key}, but a variant given by its path can only have rewrites. Save "
                f"it as my_conf/variant/{path.stem}.yaml, and pass: --config-dir my_conf "
                f"variant={path.stem}"
            )
    rewrites = content.get("rewrites")
    if not isinstance(rewrites, list) or not all(isinstance(one, dict) for one in rewrites):
        raise InputError(f"{path} must hold rewrites: and a list of them.")
    return tuple(parse_rewrite(one, f"{path}: rewrites.{{}}".format) for one in rewrites)


def as_variant_file(description: str, rewrites: Sequence[Rewrite], **settings: object) -> bytes:
    listed = [{k: v for k, v in settings_of(one).items() if v} for one in rewrites]
    content = {"description": description, **settings} | (
        {} if settings and not listed else {"rewrites": listed}
    )
    text = yaml.safe_dump(content, sort_keys=False)
    return _MARK + f", format {_FORMAT}.\n{text}".encode()


def refuse_to_replace(path: Path) -> None:
    if path.exists() and not path.read_bytes().startswith(_MARK):
        raise InputError(
            f"{path} would be replaced, and seedtrial did not write it. Choose another out."
        )
