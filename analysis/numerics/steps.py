"""What comparing two runs step by step has found. It needs only the standard library."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from ..notes import Note

_MOST_COLUMNS = 400


class Stage(str, Enum):
    """In the order in which they come within a step."""

    WEIGHTS = "weights"
    BATCH = "batch"
    MODE = "mode"
    FORWARD = "forward"
    LOSS = "loss"
    RANKS = "ranks"
    GRADIENT = "gradient"
    UPDATE = "update"
    EVALUATION = "evaluation"

    @property
    def order(self) -> int:
        return list(Stage).index(self)

    def __str__(self) -> str:
        return self.value


class Agreement(int, Enum):
    """Of one stage at one step. The greater stands for several steps or ranks."""

    ABSENT = 0
    IDENTICAL = 1
    ROUNDING = 2
    NOT_COMPARED = 3
    DIFFERENT = 4


@dataclass(frozen=True)
class StepDifference:
    step: int
    stage: Stage
    place: str | None
    size: float | None
    """The relative error. None where there is no such figure, or it is not finite."""
    cause: str
    """A sentence."""
    line: str | None = None
    """Of the variant's script."""
    ranks: tuple[int, ...] = ()
    """Those of the variant's that found it, if not all did."""

    def __str__(self) -> str:
        where = [f"rank {', '.join(map(str, self.ranks))}"] if self.ranks else []
        where += [self.line] if self.line else []
        suffix = f" ({'; '.join(where)})" if where else ""
        return f"Step {self.step}, {self.stage}: {self.cause.removesuffix('.')}{suffix}."


@dataclass(frozen=True)
class ShownItem:
    """One item of a batch: rows of pixels with their channels, or a line of text."""

    pixels: list[list[list[float]]] | None = None
    text: str | None = None


@dataclass
class Column:
    """One step of the report's pictures, or several in a long run."""

    stages: dict[Stage, Agreement] = field(default_factory=dict)
    curves: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """The baseline's and the variant's loss and learning rate."""

    def add(self, other: "Column") -> None:
        for stage, agreement in other.stages.items():
            self.stages[stage] = max(agreement, self.stages.get(stage, agreement))
        self.curves = other.curves | self.curves


@dataclass
class Ledger:
    """Its size does not grow with the number of steps."""

    steps: int = 0
    is_whole: bool = False
    """Both runs were followed to their ends."""
    baseline_ended: bool = False
    is_finished: bool = False
    """It got as far as it was asked to."""
    ranks: tuple[int, int] = (1, 1)
    found: dict[tuple[Stage, str], StepDifference] = field(default_factory=dict)
    """By the stage and the kind of difference, so that each is given once."""
    at_the_end: set[tuple[Stage, str]] = field(default_factory=set)
    """Those that a crash would explain."""
    compared: Counter[Stage] = field(default_factory=Counter)
    rounding: dict[Stage, float] = field(default_factory=dict)
    """The largest relative error that was put down to rounding."""
    floors: dict[Stage, float] = field(default_factory=dict)
    """The relative error that one unit in the last place was measured to make."""
    precision: str = "float32"
    skipped: dict[tuple[Stage, str], tuple[int, int]] = field(default_factory=dict)
    """By the stage and the reason: the first step at which it was not compared, and how often."""
    left_out: dict[str, None] = field(default_factory=dict)
    unseen: dict[str, None] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """By their kind."""
    evaluated: int = 0
    """Items."""
    layers: list[tuple[str, float]] = field(default_factory=list)
    """Each one's relative error, at the first difference in the outputs."""
    items: tuple[ShownItem, ShownItem] | None = None
    packages: dict[str, tuple[str, str]] = field(default_factory=dict)
    seeds: tuple[int | None, int | None] | None = None
    """What the baseline's script and the variant's had given to torch by their first step."""
    fired: dict[str, dict[str, int]] = field(default_factory=dict)
    run_notes: list[Note] = field(default_factory=list)
    start_again_with: str | None = None
    """A setting without which the arms cannot be compared."""
    columns: list[Column] = field(default_factory=list)
    steps_a_column: int = 1

    def column(self, step: int) -> Column:
        while step // self.steps_a_column >= _MOST_COLUMNS:
            self.widen()
        while len(self.columns) <= step // self.steps_a_column:
            self.columns.append(Column())
        return self.columns[step // self.steps_a_column]

    def widen(self) -> None:
        for first, second in zip(self.columns[::2], self.columns[1::2], strict=False):
            first.add(second)
        self.columns, self.steps_a_column = self.columns[::2], 2 * self.steps_a_column

    def agree(self, step: int, stage: Stage, error: float) -> None:
        self.rounding[stage] = max(error, self.rounding.get(stage, 0.0))
        self._enter(step, stage, Agreement.ROUNDING if error else Agreement.IDENTICAL)

    def differ(self, difference: StepDifference, kind: str = "") -> None:
        self.found.setdefault((difference.stage, kind), difference)
        self._enter(difference.step, difference.stage, Agreement.DIFFERENT)

    def skip(self, step: int, stage: Stage, why: str) -> None:
        """`why` follows "since"."""
        first, count = self.skipped.get((stage, why), (step, 0))
        self.skipped[stage, why] = first, count + 1
        self.column(step).add(Column({stage: Agreement.NOT_COMPARED}))

    def has(self, stage: Stage, kind: str = "") -> bool:
        return (stage, kind) in self.found

    def _enter(self, step: int, stage: Stage, agreement: Agreement) -> None:
        self.compared[stage] += 1
        self.column(step).add(Column({stage: agreement}))


def merged(by_rank: Sequence[tuple[int, Ledger]]) -> Ledger:
    """The first, with what the other ranks and later programs have found."""
    (_, whole), *others = by_rank
    ranks = {rank for rank, _ in by_rank}
    found = {}
    for key in {key: None for _, one in by_rank for key in one.found}:
        having = {rank: one.found[key] for rank, one in reversed(by_rank) if key in one.found}
        first = min(having.values(), key=lambda one: (one.step, one.place is None))
        finders = tuple(sorted(rank for rank, one in having.items() if one.step == first.step))
        found[key] = replace(first, ranks=finders if len(finders) < len(ranks) else ())
    whole.found = found
    for rank, other in others:
        whole.steps = max(whole.steps, other.steps)
        whole.is_whole &= other.is_whole
        whole.is_finished &= other.is_finished
        whole.evaluated += 0 if rank else other.evaluated
        whole.items, whole.layers = whole.items or other.items, whole.layers or other.layers
        whole.start_again_with = whole.start_again_with or other.start_again_with
        for name in ("at_the_end", "compared", "skipped", "left_out", "unseen", "notes", "floors"):
            setattr(whole, name, getattr(other, name) | getattr(whole, name))
        for stage, error in other.rounding.items():
            whole.rounding[stage] = max(error, whole.rounding.get(stage, 0.0))
        whole.fired |= {label: places for label, places in other.fired.items() if places}
        for number, column in enumerate(other.columns):
            whole.column(number * other.steps_a_column).add(column)
    return whole
