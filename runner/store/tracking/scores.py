"""Any MLflow experiment, as a table of scores."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from runner.analysis.errors import InputError, listed, suggest
from runner.analysis.tables.table import Table, of_rows
from runner.store.tracking import client as store
from runner.store.tracking.entries import KEY, KIND, METRIC, STATE, TRIAL, reads_in

if TYPE_CHECKING:
    from mlflow.entities import Run

_ADVICE = "Pass --by or --filter, or compare one trial's scores.csv."


def experiment_table(
    name: str, *, metric: str, arm: str, seed: str | None, by: Sequence[str], query: str
) -> Table:
    """Its columns are arm, seed (where runs have one), status, the metric, and those of `by`."""
    everything = _runs(name, query)
    params = {key for run in everything for key in run.data.params}
    for flag, key in [("--arm-column", arm), ("--seed-column", seed), *(("--by", k) for k in by)]:
        if key and key not in params:
            raise InputError(
                f"No run of {name} has the param {key}; see {flag}. {suggest(key, params)}"
            )
    runs = [run for run in everything if arm in run.data.params]
    metrics = {key for run in runs for key in run.data.metrics}
    if metric not in metrics:
        raise InputError(
            f"No run of {name} has the metric {metric}; see --metric. {suggest(metric, metrics)}"
        )
    seed = seed or ("seed" if "seed" in params else None)
    if "task" in params and arm != "task":
        by = [*by, "task"]
    by = list(dict.fromkeys(by))
    _refuse_mixed_recipes(runs, [arm, *by])
    lacking, runs = len(everything) - len(runs), _each_once(runs)

    # Our own runs log their score under its real name too, which tells its direction.
    real = {run.data.tags.get(METRIC, metric) for run in runs if metric in run.data.metrics}
    title = real.pop() if metric == "score" and len(real) == 1 else metric
    varying = sorted(_varying(runs, by) - {arm, seed or ""})
    rows: dict[str, Sequence[str]] = {
        f"run {run.info.run_id}": [
            run.data.params[arm],
            *([run.data.params.get(seed, "")] if seed else []),
            run.info.status,
            _text(run.data.metrics.get(metric)),
            *(run.data.params.get(key, "") for key in (*by, *varying)),
        ]
        for run in sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))
    }
    notes = [f"{len(runs)} runs were read, with the arm from the param {arm}."]
    if lacking:
        notes.append(f"{lacking} runs have no such param, and are left out.")
    if varying:
        notes.append(
            f"These params also differ between the runs: {listed(varying, 8)}. If one "
            "is no part of the variant, pass --by or --filter."
        )
    header = ["arm", *(["seed"] if seed else []), "status", title, *by]
    header += [f"params.{key}" for key in varying]
    return replace(of_rows(f"the experiment {name}", header, rows), notes=notes)


def _runs(name: str, query: str) -> list["Run"]:
    """Not a trial's own entry, nor the runs of one that turned out to be unsound."""
    if (path := store.sqlite_file()) and not path.exists():
        raise InputError(f"There is no MLflow store at {path}. Set MLFLOW_TRACKING_URI.")
    client = store.connect()
    from mlflow.exceptions import MlflowException

    with store.short_timeouts():
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage != "active":
            known = [found.name for found in client.search_experiments()]
            raise InputError(
                f"--experiment {name} does not exist, or was deleted. {suggest(name, known)}"
            )
        try:
            runs = list(store.search(client, experiment.experiment_id, query))
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            raise InputError(f"--filter {query}: {store.brief(error)}") from None
        refused = store.search(client, experiment.experiment_id, f"tags.`{STATE}` = 'refused'")
        unsound = {trial.data.tags[TRIAL] for trial in refused}
    runs = [
        run
        for run in runs
        if run.data.tags.get(KIND) != "trial" and run.data.tags.get(TRIAL) not in unsound
    ]
    if not runs:
        matching = " that match --filter" if query else ""
        raise InputError(f"--experiment {name} has no runs{matching}.")
    return runs


def _refuse_mixed_recipes(runs: Sequence["Run"], params: Sequence[str]) -> None:
    versions = defaultdict(set)
    for run in runs:
        group = tuple(run.data.params.get(name) for name in params)
        versions[group, "settings or versions"].add(run.data.tags.get(KEY))
        for name, version in reads_in(run.data.tags).items():
            versions[group, f"versions of {name}"].add(version)
    for ((arm, *_), what), found in versions.items():
        if len(found) > 1:
            own = [run for run in runs if run.data.params[params[0]] == arm]
            varying = listed(sorted(_varying(own, params) - {"seed"}), 8)
            differ = f"Its runs differ in {varying}. " if varying else ""
            raise InputError(
                f"{arm} was trained under {len(found)} different {what}, which are never pooled. "
                f"{differ}{_ADVICE}"
            )


def _each_once(runs: Sequence["Run"]) -> list["Run"]:
    """One of our runs may have been trained twice, as by fresh=true."""
    seen: dict[object, Run] = {}
    for run in runs:
        tags, params = run.data.tags, run.data.params
        ours = KEY in tags and run.info.status == "FINISHED"
        first = seen.setdefault((tags[KEY], params["seed"]) if ours else run.info.run_id, run)
        if repr(first.data.metrics.get("score")) != repr(run.data.metrics.get("score")):
            raise InputError(f"{run.info.run_name} was trained twice, with two scores. {_ADVICE}")
    return list(seen.values())


def _varying(runs: Sequence["Run"], by: Sequence[str]) -> set[str]:
    values = defaultdict(set)
    for run in runs:
        group = tuple(run.data.params.get(name) for name in by)
        for key, value in run.data.params.items():
            values[group, key].add(value)
    return {
        key for (_, key), seen in values.items() if len(seen) > 1 and not key.startswith("variant.")
    }


def _text(value: float | None) -> str:
    if value is None:
        return ""
    return "inf" if abs(value) >= sys.float_info.max else repr(value)  # as MLflow stores infinity
