"""Reading and keeping what a run printed, a block at a time, since it may be gigabytes."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from runner.analysis.logs.excerpts import OTHER_RANKS, blocks_of, excerpt
from runner.analysis.logs.history import ScoreQuery
from runner.cache.run_folder import RANK_OUTPUT, RunFolder
from runner.secrets import redact
from runner.store.files import storing


def read_output(first: BinaryIO, folder: RunFolder, query: ScoreQuery, keep: Path | None) -> str:
    """Enough of it to read the score. All of it goes to `keep`, without its secrets.

    `first` has the output of rank 0, and the folder that of the others.
    """
    if keep:
        keep.unlink(missing_ok=True)
    text = excerpt(_kept(_blocks(first), keep), query)
    if others := [path for path in folder.files(RANK_OUTPUT) if path.stat().st_size]:
        [heading] = _kept([f"\n{OTHER_RANKS}"], keep)
        blocks = (block for path in others for block in _blocks(path.open("rb")))
        text += heading + excerpt(_kept(blocks, keep), query)
    return text


def _blocks(file: BinaryIO) -> Iterator[str]:
    with io.TextIOWrapper(file, "utf-8", errors="replace", newline="") as text:
        yield from blocks_of(text)


def _kept(blocks: Iterable[str], path: Path | None) -> Iterator[str]:
    for block in blocks:
        if path:
            with storing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(redact(block).encode())
        yield block
