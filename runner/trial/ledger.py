"""Which result stands for each planned run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner.analysis.errors import listed
from runner.config.schema import ExternalArm, LoopArm
from runner.record.files import file_fingerprint
from runner.record.reads import Witness
from runner.record.results import WEIGHTS, Result, Results, Status
from runner.trial.pairs import KeyedPair
from runner.worker.job import Tally
from runner.worker.orders import KeyedArm

Run = tuple[str, int]
"""An arm's key, and a seed."""


class Ledger:
    def __init__(
        self, pairs: Sequence[KeyedPair], seeds: Sequence[int], stored: Results, trial: str
    ) -> None:
        self.pairs, self.seeds, self.stored, self.trial = pairs, seeds, stored, trial
        self.keyed_arms = {keyed.key: keyed for pair in pairs for keyed in pair.keyed_arms}
        self.results: dict[Run, Result] = {}
        self.crashes: dict[Run, Result] = {}
        """This command's only: an earlier crash is trained again."""
        self.arrived: dict[str, Result] = {}
        """All that this command's workers gave, by id."""
        self.retried: set[Run] = set()
        """Those that were under way when a worker died."""
        self.changed: set[str] = set()
        """What was edited while the trial ran."""
        self.tally = Tally()
        self._positions = {seed: position for position, seed in enumerate(seeds)}
        self._witness = Witness()

    def recall(self, *, fresh: bool) -> Iterator[str]:
        """Take up the stored results that are still good, and say why others are not."""
        sources = {
            pair.variant.key: pair.baseline.key for pair in self.pairs if pair.planned.inference
        }
        for key in sorted(self.keyed_arms, key=lambda key: key in sources):
            keyed, refused = self.keyed_arms[key], {}
            found = self.stored.under(key, having=self.trial if fresh else "")
            for result in sorted(found, key=lambda result: result.started):
                if result.seed in self._positions and result.status is not Status.CRASHED:
                    if reason := self._unusable(result, keyed, sources.get(key)):
                        refused[result.seed] = reason
                    else:
                        self._enter(result)
            reasons = Counter(why for seed, why in refused.items() if not self.get(keyed, seed))
            if (
                not fresh
                and not self.stored.ids(key)
                and (old := self.stored.nearest(keyed.identity))
            ):
                reasons[_changed(keyed.identity.changes_since(old))] = 1
            for reason, _ in reasons.most_common(1):
                scored = key in sources or self.pairs[0].planned.checkpoint
                yield f"{keyed} {'is scored' if scored else 'trains'} again: {reason}."

    def get(self, keyed: KeyedArm, seed: int) -> Result | None:
        return self.results.get((keyed.key, seed))

    def is_current(self, result: Result) -> bool:
        return not self._witness.changed(result.reads)

    def settled(self, keyed: KeyedArm, seed: int) -> bool:
        return (keyed.key, seed) in self.results or (keyed.key, seed) in self.crashes

    def accept(self, result: Result) -> None:
        self.arrived[result.id] = result
        if result.status is Status.CRASHED:
            self.crashes[result.identity.key, result.seed] = result
            self.tally.add(result)
        else:
            self.changed.update(self._witness.changed(result.reads))
            self._enter(result)

    def stack(self, keyed: KeyedArm, seed: int) -> tuple[int, ...]:
        """The fixed block of planned seeds that holds `seed`, padded with its last."""
        arm = keyed.arm
        if not isinstance(arm, LoopArm) or arm.stack == 1 or arm.weights:
            return ()
        first = self._positions[seed] // arm.stack * arm.stack
        block = self.seeds[first : first + arm.stack]
        return (*block, *[block[-1]] * (arm.stack - len(block)))

    def has_weights(self, result: Result) -> bool:
        return (
            file_fingerprint(self.stored.attachments(result.id) / WEIGHTS) == result.saved_weights
        )

    def drop(self, result: Result) -> list[KeyedArm]:
        """Give up a result, and those that were scored on its weights, whose arms it returns."""
        followers = [r for key in self.keyed_arms if (r := self.results.get((key, result.seed)))]
        followers = [follower for follower in followers if follower.source == result.id]
        for dropped in (result, *followers):
            self.results.pop((dropped.identity.key, dropped.seed), None)
        return [self.keyed_arms[follower.identity.key] for follower in followers]

    def drop_stale(self, outdated: dict[str, list[str]]) -> None:
        """Look at the files once more. `outdated` has the changes to each key that is no more."""
        witness = Witness()
        for result in list(self.results.values()):
            if changes := witness.changed(result.reads) + outdated.get(result.identity.key, []):
                self.changed.update(changes)
                self.drop(result)

    def _enter(self, result: Result) -> None:
        key = result.identity.key
        shared = result.model_copy(update={"identity": self.keyed_arms[key].identity})
        self.results[key, result.seed] = shared
        self.tally.add(result)

    def _unusable(self, result: Result, keyed: KeyedArm, source_key: str | None) -> str | None:
        if changes := self._witness.changed(result.reads):
            return _changed(changes)
        if source_key:
            source = self.results.get((source_key, result.seed))
            return None if source and source.id == result.source else "its baseline does"
        if tuple(result.stack) != self.stack(keyed, result.seed):
            return "its stack holds other seeds"
        if result.trial == self.trial:
            return None
        if isinstance(keyed.arm, ExternalArm) and not keyed.arm.task.inputs:
            return "its data is not declared; name it with task.inputs, and runs are reused"
        if result.reads and not result.reads.complete:
            return "it read files that could not be tracked; add them to task.inputs"
        return None


def _changed(changes: Sequence[str]) -> str:
    return f"{listed(changes, 6)} changed"
