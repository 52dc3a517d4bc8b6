"""Versioned files that are either whole or absent."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from runner.analysis.errors import InputError
from runner.cache.fingerprints import fingerprint

FORMAT = 1


class StorageError(RuntimeError):
    """Results could not be stored."""


class DamagedFileError(ValueError):
    """A stored file does not match its checksum."""


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


StoredT = TypeVar("StoredT", bound=Stored)


@contextmanager
def storing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_whole(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a machine that loses power may keep an empty file
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def save(path: Path, record: Stored) -> None:
    content = record.model_dump(mode="json")
    document = {"format": FORMAT, "checksum": fingerprint(content), "content": content}
    write_whole(path, json.dumps(document, allow_nan=False).encode())


def load(path: Path, kind: type[StoredT]) -> StoredT:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] <= FORMAT:
            if fingerprint(document["content"]) != document["checksum"]:
                raise ValueError("wrong checksum")
            return kind.model_validate(document["content"])
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedFileError(f"{path} is damaged") from None
    raise InputError(
        f"{path} has format {document['format']}, and this seedtrial reads up to {FORMAT}. "
        "Upgrade it, or set results= to another folder."
    )


def end_of_text(path: Path, most_bytes: int) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - most_bytes, 0))
        return file.read().decode(errors="replace")
