"""Telling the user's edits during a trial from the files that its own runs write."""

import os
import time
from pathlib import Path

from runner.cache.fingerprints import FileHashes
from runner.cache.reads import ChangeDetector
from runner.cache.written import written_since
from runner.store.results import Result


class EditDetector(ChangeDetector):
    def __init__(self, hashes: FileHashes, results: Path) -> None:
        super().__init__(hashes)
        self._hashes, self._results, self._began = hashes, results, time.time()

    def edits(self, result: Result, *, runs_going: bool = False) -> dict[str, str | None]:
        """What has changed under a run, each with the name of any other run that computed it.

        A file that the run did not find, and that another run has since written, is no change.
        What native code writes is known only once its run ends, so with `runs_going` no new file
        counts.
        """
        if not (result.reads and (changes := self.changed(result.reads))):
            return {}
        writes = written_since(self._results, min(result.started, self._began))
        found = {}
        for name in changes:
            write = None if name.endswith(".py") else writes.get(os.path.realpath(name))
            if result.reads.lacked(name) and (write or runs_going):
                continue
            # This detector may have looked at the file before a run wrote it.
            if not write or name in ChangeDetector(self._hashes).changed(result.reads):
                computed = write and write.computed and write.is_latest
                found[name] = write.writer.name if write and computed else None
        return found
