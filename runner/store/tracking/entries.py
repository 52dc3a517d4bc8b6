"""What MLflow is told about a run and about a trial."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import runner
from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.steps import Ledger
from runner.analysis.report.charts import Charts
from runner.cache.fingerprints import fingerprint
from runner.cache.reads import Reads
from runner.secrets import redact
from runner.store.files import FORMAT
from runner.store.results import Result, Status
from runner.store.trials import State, StoredComparison, TrialRecord

KIND, TRIAL, RESULT = "seedtrial.kind", "seedtrial.trial", "seedtrial.result"
KEY, METRIC, LOGGED = "seedtrial.key", "seedtrial.metric", "seedtrial.delivered"
READS, STATE = "seedtrial.reads", "seedtrial.state"
DESCRIPTION = "mlflow.note.content"
_MAX_TEXT = 5000


@dataclass(frozen=True)
class Entry:
    name: str
    status: str
    started: float
    ended: float
    tags: dict[str, str]
    params: dict[str, str]
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    """Each with its name, value and step."""

    def showing(self, pictures: Sequence[str], run_id: str) -> "Entry":
        """With those artifacts of its run inside the description, after the answer."""
        images = "".join(
            f"![{path}](get-artifact?{urlencode({'path': path, 'run_uuid': run_id})})\n\n"
            for path in pictures
        )
        text = re.sub(r"(?m)^(?=- |```|The command:)", images, self.tags[DESCRIPTION], count=1)
        return replace(self, tags=self.tags | {DESCRIPTION: text[:_MAX_TEXT]})


def run_entry(result: Result) -> Entry:
    identity = result.identity
    metrics = {_key(name): value for name, value in result.metrics.items()}
    metrics |= {"wall_seconds": result.wall_seconds}
    if result.status is not Status.CRASHED:
        metrics |= dict.fromkeys(("score", _key(result.metric)), _or_nan(result.score))
    tags = {
        KIND: "run",
        RESULT: result.id,
        "seedtrial.format": str(FORMAT),
        KEY: identity.key,
        "seedtrial.status": result.status.value,
        METRIC: result.metric,
        "seedtrial": runner.__version__,
        **identity.versions,
    }
    if result.reads:
        tags[READS] = _reads_tag(result.reads)
    if result.error:
        tags[DESCRIPTION] = "\n".join(f"    {line}" for line in result.error.splitlines())[-4500:]
    params = {"task": identity.task, "variant": identity.variant, "seed": str(result.seed)}
    config = {k: v for k, v in identity.config.items() if k not in ("task.name", "variant.name")}
    return Entry(
        name=f"{identity.task}/{identity.variant}/{result.seed}",
        status="FAILED" if result.status is Status.CRASHED else "FINISHED",
        started=result.started,
        ended=result.started + result.wall_seconds,
        tags=_texts(tags),
        params=_texts(config) | params,
        metrics=[(name, value, 0) for name, value in metrics.items()]
        + [("training loss" if "loss" in metrics else "loss", y, step) for step, y in result.curve]
        + [("score during training", y, n) for n, y in enumerate(result.score_curve, 1)],
    )


def diff_entry(
    title: str, command: str, summary: str, found: Difference, ledger: Ledger, began: float
) -> Entry:
    first = found.differences[0] if found.differences else None
    tags = {
        KIND: "diff",
        "seedtrial.format": str(FORMAT),
        DESCRIPTION: summary,
        "class": found.kind.value,
        "verdict": found.kind.value,
        "kind": "diff",
    }
    metrics = [("steps_compared", float(ledger.steps), 0)] if ledger.steps else []
    errors = (_or_nan(layer.relative) for layer in found.layers)
    metrics += [("relative error by layer", error, n) for n, error in enumerate(errors, 1)]
    if first:
        tags["stage"] = first.stage.value
        metrics.append(("first_differing_step", first.step, 0))
    for number, column in enumerate(ledger.columns):
        for name, both in column.curves.items():
            for arm, value in zip(("baseline", "variant"), both, strict=True):
                metrics.append(
                    (_key(f"{name}/{arm}"), _or_nan(value), number * ledger.steps_a_column)
                )
    name = redact(f"diff, {found.kind}: {title}")
    return Entry(
        name, "FINISHED", began, time.time(), _texts(tags), _texts({"command": command}), metrics
    )


def trial_entry(record: TrialRecord, summary: str, charts: Sequence[Charts]) -> Entry:
    comparisons = record.comparisons
    counts = Counter(comparison.verdict for comparison in comparisons)
    verdicts = ", ".join(
        f"{n} {name}" if len(comparisons) > 1 else name for name, n in counts.items()
    )
    label = verdicts if record.state is State.FINISHED else record.state.value
    metrics = []
    for number, c in enumerate(comparisons, 1):
        prefix = _key(f"{number}_{c.task}_{c.variant}") + "/" if len(comparisons) > 1 else ""
        metrics += [(prefix + name, _or_nan(value), 0) for name, value in _figures(c).items()]
        for name, points in charts[number - 1].items() if number <= len(charts) else ():
            key = prefix + "/".join(map(_key, name.split("/")))
            metrics += [(key, value, step) for step, value in points]
    kind = re.match(r"python -m runner (evaluate|port) ", record.command)
    tags = {
        STATE: record.state.value,
        "seedtrial.format": str(FORMAT),
        "verdict": label,
        "kind": kind[1] if kind else "trial",
        "metric": ", ".join(dict.fromkeys(c.metric for c in comparisons)),
    }
    # Params cannot be changed, and a trial may be resumed under another margin.
    tags |= {"command": record.command} | {f"setting.{k}": v for k, v in record.settings.items()}
    name = f"{label}: {record.title}"[:250]
    statuses = {State.FINISHED: "FINISHED", State.UNFINISHED: "KILLED"}
    return Entry(
        name=name,
        status=statuses.get(record.state, "FAILED"),
        started=record.started,
        ended=record.ended or record.started,
        tags=_texts(tags | {DESCRIPTION: summary, "mlflow.runName": name}),
        params={"planned_seeds": str(len(record.seeds))},
        metrics=metrics,
    )


def _reads_tag(reads: Reads) -> str:
    """A line for each. A tag is cut short, so code comes before data."""
    code = {path: was for path, was in reads.files.items() if path.endswith(".py")}
    variables = {f"${name}": was for name, was in reads.variables.items()}
    everything = code | variables | reads.packages | reads.paths | reads.files
    return "".join(f"{fingerprint(was)[:8]} {name}\n" for name, was in everything.items())


def reads_in(tags: Mapping[str, str]) -> dict[str, str]:
    """The fingerprint of each thing that a run read, by its name."""
    return {line[9:]: line[:8] for line in tags.get(READS, "").split("\n")[:-1]}


def _figures(c: StoredComparison) -> dict[str, float | None]:
    low, high = c.interval or (None, None)
    figures = {"gap": c.gap, "interval_low": low, "interval_high": high, "margin": c.margin}
    figures |= {"seeds": c.seeds, "pvalue": c.pvalue}
    if c.pvalue is not None and c.pvalue_threshold is not None:
        figures["pvalue_threshold"] = c.pvalue_threshold
    if c.baseline_scores and c.variant_scores:
        figures |= {
            "baseline_score": c.baseline_scores.mean,
            "variant_score": c.variant_scores.mean,
        }
    if error := c.output_error:
        figures |= {f"output_error_{name}": value for name, value in vars(error).items()}
    if c.predictions_changed is not None:
        figures["predictions_changed"] = c.predictions_changed
    return figures


def _or_nan(value: float | None) -> float:
    return float("nan") if value is None else value


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and reads it as a path."""
    return re.sub(r"[^\w\-. ]|\.{2,}|^\.", "_", name)[:200] or "_"


def _texts(values: Mapping[str, str]) -> dict[str, str]:
    return {_key(name): redact(text)[:_MAX_TEXT] for name, text in values.items()}
