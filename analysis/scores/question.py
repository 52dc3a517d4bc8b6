"""What is asked of the arms that were read: which is the baseline, and which way is better."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from ..errors import InputError, listed, suggest
from ..statistics.comparison import Labels
from ..statistics.design import Design
from ..statistics.direction import usual_direction
from ..tables.table import bare, word

MAX_COMPARISONS = 500
_BASELINES = ("baseline", "base", "control", "reference", "ref", "original", "before", "old")
Said = dict[str, None]
"""Sentences about how the scores were read, each once."""
Pair = TypeVar("Pair")


@dataclass(frozen=True)
class Question:
    baseline: str | None = None
    variants: Sequence[str] = ()
    margin: float | None = None
    alpha: float = 0.05
    paired: bool | None = None
    lower_is_better: bool | None = None
    gates: bool = False
    """The exit status is the answer, and nobody may read what was guessed."""

    def arms_among(
        self, names: Sequence[str], said: Said, *, any_order: bool = False
    ) -> tuple[str, list[str]]:
        """The baseline, and the variants that were asked for by name."""
        usual = [name for usual in _BASELINES for name in names if word(name) == usual]
        usual += [name for name in names if "baseline" in word(name)]
        usual += [name for name in names if word(name) in ("false", "off")]
        if self.gates and any_order and not (usual or self.baseline):
            raise InputError(
                f"Which of {listed(names, 8)} is the baseline? An export may list the newest run "
                "first, so --require needs --baseline."
            )
        baseline = (
            _named(self.baseline, names, "--baseline") if self.baseline else (usual or names)[0]
        )
        if not (usual or self.baseline):
            note = f"{baseline} comes first, so it is the baseline. Pass --baseline for another."
            said[note] = None
        # Commas separate names, unless an arm has them in its own.
        given = [
            n for text in self.variants for n in ([text] if text in names else text.split(","))
        ]
        variants = [_named(name, names, "--variant") for name in given]
        if baseline in variants:
            raise InputError(f"{baseline} is both the baseline and a variant. Pass --baseline.")
        return baseline, variants

    def design(
        self, pairs: int, metric: str, arms: Sequence[str], said: Said, lower: bool | None = None
    ) -> Design:
        """For one of so many pairs. `lower` is whether lower is better, if the table says."""
        lower = lower if self.lower_is_better is None else self.lower_is_better
        if lower is None:
            names = arms if metric == "score" else [metric]
            lower = all(usual_direction(name) == "min" for name in names)
            said[
                f"By its name, lower is better for {' and '.join(names)}. If not, pass "
                "--higher-is-better."
                if lower
                else f"Higher is better for {metric}. If not, pass --lower-is-better."
            ] = None
        return Design(
            margin=self.margin, alpha=self.alpha, comparisons=pairs, lower_is_better=lower
        )


def each_comparison(pairs: Sequence[Pair], baseline: str) -> Iterable[Pair]:
    if not 0 < len(pairs) <= MAX_COMPARISONS:
        raise InputError(
            f"There are {len(pairs)} arms to compare with {baseline}; it takes 1 to "
            f"{MAX_COMPARISONS}. Check which column names the arm, with --arm-column."
        )
    return tqdm(pairs, "Comparing", unit="comparison", delay=2, mininterval=1, leave=False)


def labels_for(baseline: str, variant: str, metric: str, group: Mapping[str, str]) -> Labels:
    task = next((value for key, value in group.items() if bare(key) == "task"), None)
    settings = {key: value for key, value in group.items() if bare(key) != "task"}
    return Labels(baseline, variant, metric, task or None, None, settings, tuple(settings))


def _named(given: str, names: Sequence[str], flag: str) -> str:
    for name in names:
        if word(name) == word(given):
            return name
    raise InputError(f"{flag} {given}: there is no such arm. {suggest(given, names)}")
