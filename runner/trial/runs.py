"""The table of a trial's planned runs, with the result that each has so far."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from runner.analysis.errors import InputError, listed
from runner.cache.fingerprints import FileHashes
from runner.cache.keys import BASELINE, Identity
from runner.cache.reads import ChangeDetector
from runner.cache.written import written_since
from runner.execution.requests import CheckedArm
from runner.store.results import Result, Results, Status
from runner.tasks.interface import (
    CompilesOtherwiseError,
    ContaminatedError,
    PairedRuns,
    TrainsNothingError,
)
from runner.trial.pairs import CheckedPair

RunId = tuple[str, int]
"""An arm's key, and a seed."""
_CRASHES_TO_GIVE_UP = 2
_OWN_FOLDER = "each run its own folder, with {run_dir} in the arguments or a temporary folder."


class EditDetector(ChangeDetector):
    """Tells the user's edits during a trial from the files that its own runs write."""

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
            inside = os.path.join(os.path.realpath(name), "")
            is_theirs = write or any(path.startswith(inside) for path in writes)
            if result.reads.lacked(name) and (is_theirs or runs_going):
                continue
            # This detector may have looked at the file before a run wrote it.
            if not write or name in ChangeDetector(self._hashes).changed(result.reads):
                computed = write and write.computed and write.is_latest
                found[name] = write.writer.name if write and computed else None
        return found


class RunTable:
    def __init__(
        self,
        pairs: Sequence[CheckedPair],
        seeds: Sequence[int],
        stored: Results,
        trial: str,
        hashes: FileHashes,
    ) -> None:
        self.pairs, self.seeds, self.stored, self.trial = list(pairs), seeds, stored, trial
        self.arms = {checked.key: checked for pair in pairs for checked in pair.arms}
        self.results: dict[RunId, Result] = {}
        self.crashes: dict[RunId, Result] = {}
        """This command's only: an earlier crash is trained again."""
        self.new: dict[str, Result] = {}
        """All that this command's workers gave, by id."""
        self.retried: set[RunId] = set()
        """The runs that were ended from outside, and started again."""
        self.edited: set[str] = set()
        """What was edited while the trial ran."""
        self.refused: dict[str, str] = {}
        """Why each variant that has left `pairs` did so, by its name."""
        self.working: set[str] = set()
        """The keys of the arms that have given a result."""
        self.crash_counts: Counter[str] = Counter()
        self._positions = {seed: position for position, seed in enumerate(seeds)}
        self._hashes, self._detector = hashes, EditDetector(hashes, stored.root)

    def reuse(self, *, fresh: bool) -> Iterator[str]:
        """Enter the stored results that are still valid, and say why others are not."""
        sources = {
            pair.variant.key: pair.baseline.key
            for pair in self.pairs
            if not pair.planned.mode.trains_variant
        }
        for key in sorted(self.arms, key=lambda key: key in sources):
            checked, refused = self.arms[key], {}
            found = self.stored.under(key, having=self.trial if fresh else "")
            for result in sorted(found, key=lambda result: result.started):
                if result.seed in self._positions and result.status is not Status.CRASHED:
                    if reason := self._unusable(result, checked, sources.get(key)):
                        refused[result.seed] = reason
                    else:
                        self.enter(result)
            reasons = Counter(why for seed, why in refused.items() if not self.get(checked, seed))
            if not fresh and not self.stored.ids(key):
                if (old := self.stored.nearest(checked.identity)) and _is_of_the_job(old, checked):
                    since = _changed(checked.identity.changes_since(old))
                    reasons[since] += 1
            for reason, _ in reasons.most_common(1):
                trains = not checked.arm.mode.is_evaluation and key not in sources
                yield f"{checked} is {'trained' if trains else 'evaluated'} again because {reason}."

    @contextmanager
    def refusing(self, pair: CheckedPair) -> Iterator[None]:
        """A refusal in here ends only this pair, unless it is the last or concerns every run."""
        try:
            yield
        except InputError as error:
            of_all = ContaminatedError | TrainsNothingError | CompilesOtherwiseError
            if self.pairs == [pair] or isinstance(error, of_all):
                others = [why for why in self.refused.values() if why != str(error)]
                error.args = ("\n".join([*dict.fromkeys(others), str(error)]),)
                raise
            self.pairs = [other for other in self.pairs if other != pair]
            self.refused[str(pair.variant)] = str(error)

    def get(self, checked: CheckedArm, seed: int) -> Result | None:
        return self.results.get((checked.key, seed))

    def paired(self, pair: CheckedPair, seeds: Sequence[int]) -> tuple[PairedRuns, int]:
        """The pair's results on these seeds, and how many of its runs have none."""
        found = [(self.get(pair.baseline, seed), self.get(pair.variant, seed)) for seed in seeds]
        both = [(old, new) for old, new in found if old and new]
        arms, preview = (pair.baseline.arm, pair.variant.arm), pair.baseline.preview
        runs = PairedRuns(arms, [old for old, _ in both], [new for _, new in both], preview)
        return runs, sum(result is None for seed in found for result in seed)

    def is_current(self, result: Result) -> bool:
        return not self._detector.changed(result.reads)

    def has_ended(self, checked: CheckedArm, seed: int) -> bool:
        return (checked.key, seed) in self.results or (checked.key, seed) in self.crashes

    def always_crashes(self, key: str) -> bool:
        return key not in self.working and self.crash_counts[key] >= _CRASHES_TO_GIVE_UP

    def add(self, result: Result) -> None:
        """Enter a result that a worker has just given."""
        self.new[result.id] = self.enter(result)
        for path, other in result.reads.from_other_runs.items() if result.reads else ():
            raise ContaminatedError(
                f"{self.name_of(result)} used {path}, which another run computed ({other}), so its "
                f"score is not its own. Remove that file, and give {_OWN_FOLDER} If it is data "
                "that no rewrite affects, name that very file in task.inputs."
            )
        if result.status is Status.CRASHED:
            self.crash_counts[result.identity.key] += 1
        else:
            self.edited.update(self._edits(result, self._detector, runs_going=True))

    def name_of(self, result: Result) -> str:
        return f"{self.arms[result.identity.key]}, seed {result.seed}"

    def enter(self, result: Result) -> Result:
        key = result.identity.key
        # An identity is larger than the rest of a result, and the same for a whole arm.
        result = result.model_copy(update={"identity": self.arms[key].identity})
        if result.status is Status.CRASHED:
            self.crashes[key, result.seed] = result
        else:
            self.results[key, result.seed] = result
            self.working.add(key)
        return result

    def missing(self, checked: CheckedArm, seed: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The seeds that lack a result and would be run together with this one, and their stack."""
        stack = self.stack(checked, seed)
        seeds = dict.fromkeys(stack or (seed,))
        return tuple(s for s in seeds if not self.has_ended(checked, s)), stack

    def stack(self, checked: CheckedArm, seed: int) -> tuple[int, ...]:
        """The fixed block of planned seeds that holds `seed`, padded with its last."""
        width = checked.arm.needs.stack
        if width == 1 or checked.arm.mode.is_evaluation:
            return ()
        first = self._positions[seed] // width * width
        block = self.seeds[first : first + width]
        return (*block, *[block[-1]] * (width - len(block)))

    def discard(self, result: Result) -> list[CheckedArm]:
        """Discard a result and every result evaluated from its weights. Returns their arms."""
        others = (self.results.get((key, result.seed)) for key in self.arms)
        evaluated = [other for other in others if other and other.source == result.id]
        for one in (result, *evaluated):
            self.results.pop((one.identity.key, one.seed), None)
        return [self.arms[one.identity.key] for one in evaluated]

    def discard_stale(self, edits: Mapping[str, list[str]]) -> None:
        """Check what each run read once more. `edits` has what else has changed, by arm's key."""
        detector = EditDetector(self._hashes, self.stored.root)
        for result in list(self.results.values()):
            if changes := self._edits(result, detector) + edits.get(result.identity.key, []):
                self.edited.update(changes)
                self.discard(result)

    def _edits(
        self, result: Result, detector: EditDetector, *, runs_going: bool = False
    ) -> list[str]:
        edits = detector.edits(result, runs_going=runs_going)
        for path in filter(edits.get, edits):
            raise ContaminatedError(
                f"{self.name_of(result)} used {path}, and then another run computed that file anew "
                f"({edits[path]}), so runs affect one another. Give {_OWN_FOLDER}"
            )
        return list(edits)

    def _unusable(self, result: Result, checked: CheckedArm, source_key: str | None) -> str | None:
        own = result.trial == self.trial
        if changes := self._detector.edits(result) if own else self._detector.changed(result.reads):
            return _changed(list(changes))
        if result.reads and result.reads.from_other_runs:
            return "it used files that another run computed"
        if source_key:
            source = self.results.get((source_key, result.seed))
            if not (source and source.id == result.source):
                return "its baseline runs again"
            return None if own else checked.arm.needs.no_reuse
        if result.source:
            return "its stored run was only a repeat"
        if tuple(result.stack) != self.stack(checked, result.seed):
            return "its stack holds other seeds"
        if own:
            return None
        if result.reads and not result.reads.complete and not checked.arm.needs.no_reuse:
            return "it read files that could not be tracked; add them to task.inputs"
        return checked.arm.needs.no_reuse


def _is_of_the_job(old: Identity, checked: CheckedArm) -> bool:
    """Whether the user might expect its runs to be reused: not those of another script or mode."""
    own, title = checked.identity, checked.arm.task.title
    has_the_script = any(title in text for text in (old.task, *old.config.values()))
    return has_the_script and old.config.get("apply") == own.config.get("apply")


def _changed(changes: Sequence[str]) -> str:
    others = [name for name in changes if not name.startswith("runner/")]
    if len(changes) - len(others) > 3:  # as after an upgrade
        changes = ["seedtrial's own code", *others]
    plain = {
        "task.own_command": "the command",
        "task.command": "the command",
        BASELINE: "its baseline",
    }
    names = dict.fromkeys(plain.get(name.partition(" (")[0], name) for name in changes)
    return f"{listed(list(names), 6)} changed"
