"""Which result stands for each planned run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner.config.schema import ExternalArm, LoopArm
from runner.record.files import file_digest
from runner.record.reads import Witness
from runner.record.results import Result, Results, Status
from runner.trial.contests import Contest
from runner.worker.job import Tally
from runner.worker.orders import WEIGHTS, Subject

Run = tuple[str, int]
"""An arm's key, and a seed."""


class Ledger:
    def __init__(
        self, contests: Sequence[Contest], seeds: Sequence[int], store: Results, trial: str
    ) -> None:
        self.contests, self.seeds, self.store, self.trial = contests, seeds, store, trial
        self.subjects = {subject.key: subject for c in contests for subject in c.subjects}
        self.results: dict[Run, Result] = {}
        self.crashes: dict[Run, Result] = {}
        """This command's only: an earlier crash is trained again."""
        self.arrived: dict[str, Result] = {}
        """All that this command's workers gave, by id."""
        self.changed: set[str] = set()
        """What was edited while the trial ran."""
        self.tally = Tally()
        self._positions = {seed: position for position, seed in enumerate(seeds)}
        self._witness = Witness()

    def recall(self, *, fresh: bool) -> Iterator[str]:
        """Take up the stored results that are still good, and say why others are not."""
        sources = {c.variant.key: c.baseline.key for c in self.contests if c.pair.inference}
        for key in sorted(self.subjects, key=lambda key: key in sources):
            subject, refused = self.subjects[key], {}
            stored = self.store.under(key, having=self.trial if fresh else "")
            for result in sorted(stored, key=lambda result: result.started):
                if result.seed in self._positions and result.status is not Status.CRASHED:
                    if reason := self._unusable(result, subject, sources.get(key)):
                        refused[result.seed] = reason
                    else:
                        self._enter(result)
            reasons = Counter(why for seed, why in refused.items() if not self.get(subject, seed))
            if (
                not fresh
                and not self.store.ids(key)
                and (old := self.store.nearest(subject.identity))
            ):
                reasons[_changed(subject.identity.changes_since(old))] = 1
            for reason, _ in reasons.most_common(1):
                yield (
                    f"{subject.identity.variant} on {subject.identity.task} trains again: {reason}."
                )

    def get(self, subject: Subject, seed: int) -> Result | None:
        return self.results.get((subject.key, seed))

    def is_current(self, result: Result) -> bool:
        return not self._witness.changed(result.reads)

    def settled(self, subject: Subject, seed: int) -> bool:
        return (subject.key, seed) in self.results or (subject.key, seed) in self.crashes

    def accept(self, result: Result) -> None:
        self.arrived[result.id] = result
        if result.status is Status.CRASHED:
            self.crashes[result.identity.key, result.seed] = result
            self.tally.add(result)
        else:
            self.changed.update(self._witness.changed(result.reads))
            self._enter(result)

    def stack(self, subject: Subject, seed: int) -> tuple[int, ...]:
        """The fixed block of planned seeds that holds `seed`, padded with its last."""
        arm = subject.arm
        if not isinstance(arm, LoopArm) or arm.stack == 1 or arm.weights:
            return ()
        first = self._positions[seed] // arm.stack * arm.stack
        block = self.seeds[first : first + arm.stack]
        return (*block, *[block[-1]] * (arm.stack - len(block)))

    def has_weights(self, result: Result) -> bool:
        return file_digest(self.store.attachments(result.id) / WEIGHTS) == result.saved_weights

    def drop(self, result: Result) -> list[Subject]:
        """Give up a result, and those that were scored on its weights, whose arms it returns."""
        followers = [r for key in self.subjects if (r := self.results.get((key, result.seed)))]
        followers = [follower for follower in followers if follower.source == result.id]
        for dropped in (result, *followers):
            self.results.pop((dropped.identity.key, dropped.seed), None)
        return [self.subjects[follower.identity.key] for follower in followers]

    def drop_stale(self, outdated: dict[str, list[str]]) -> None:
        """Look at the files once more. `outdated` has the changes to each key that is no more."""
        witness = Witness()
        for result in list(self.results.values()):
            if changes := witness.changed(result.reads) + outdated.get(result.identity.key, []):
                self.changed.update(changes)
                self.drop(result)

    def _enter(self, result: Result) -> None:
        key = result.identity.key
        shared = result.model_copy(update={"identity": self.subjects[key].identity})
        self.results[key, result.seed] = shared
        self.tally.add(result)

    def _unusable(self, result: Result, subject: Subject, source_key: str | None) -> str | None:
        if changes := self._witness.changed(result.reads):
            return _changed(changes)
        if source_key:
            source = self.results.get((source_key, result.seed))
            return None if source and source.id == result.source else "its baseline does"
        if tuple(result.stack) != self.stack(subject, result.seed):
            return "its stack holds other seeds"
        if result.trial == self.trial:
            return None
        if isinstance(subject.arm, ExternalArm) and not subject.arm.task.inputs:
            return "its data is not declared; name it with task.inputs, and runs are reused"
        if result.reads and not result.reads.complete:
            return "it read files that could not be tracked; add them to task.inputs"
        return None


def _changed(changes: Sequence[str]) -> str:
    more = f" and {len(changes) - 6} more" if len(changes) > 6 else ""
    return f"{', '.join(changes[:6])}{more} changed"
