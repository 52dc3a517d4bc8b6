"""Bringing MLflow up to date with the result files. Doing so twice is harmless."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from runner.analysis.report.tables import as_csv
from runner.console import say
from runner.record.files import StorageError, fingerprint
from runner.record.results import OUTPUT, Result, Results, trial_of
from runner.record.secrets import redact
from runner.record.trials import State, TrialRecord, Trials
from runner.tracking import store
from runner.tracking.entries import DELIVERED, KIND, RESULT, TRIAL, Entry, run_entry, trial_entry

if TYPE_CHECKING:
    from mlflow.entities import Run

_PARENT = "mlflow.parentRunId"
_MAX_OUTPUT_BYTES = 20 << 20


class Delivery:
    """Raises if the store cannot be opened. Later faults only put the delivery off."""

    def __init__(self, experiment: str, trials: Trials, results: Results) -> None:
        self._name, self._trials, self._results = experiment, trials, results
        self.place = fingerprint([redact(store.tracking_uri()), experiment])
        self._client = store.connect()
        self._lost = False
        try:
            with store.impatient():
                self._open()
        except Exception as error:
            raise StorageError(
                f"Cannot use the MLflow experiment {experiment}: {store.brief(error)}"
            ) from None

    def begin(self, record: TrialRecord) -> Callable[[Result], None]:
        """Show the trial as running. Returns what logs each of its results from now on."""
        with self._carrying_on():
            self.catch_up()
            parent = self._parent(record)
            self._client.update_run(parent, "RUNNING", f"running: {record.title}")
            self._client.set_tag(parent, DELIVERED, "")
            self._deliver_runs(record)

        def log(result: Result) -> None:
            if not self._lost:
                with self._carrying_on():
                    self._deliver_run(result, record)

        return log

    def end(self, record: TrialRecord) -> None:
        with self._carrying_on(store.SECONDS_TO_CONNECT):
            if self._lost:
                self._open()
                self._lost = False
        if not self._lost:
            with self._carrying_on():
                self.catch_up({trial_of(name) for name in record.used})
                self._deliver(record)
                say("Dashboard: python -m runner ui")
        if self._lost:
            say("MLflow lacks part of this trial. The next trial, or ui, delivers it.")

    def withdraw(self, record: TrialRecord) -> None:
        """A refused trial is shown only if it had begun to be, and must not stay running."""
        if record.id in self._parents and not self._lost:
            with self._carrying_on():
                self._deliver(record)

    def catch_up(self, needed: Collection[str] = ()) -> None:
        """Deliver the trials that belong here or are `needed`, unless a command holds one."""
        for seen in self._trials.all():
            ours = seen.store == self.place and seen.state is not State.REFUSED
            wanted = ours or seen.id in needed or seen.id in self._parents
            if wanted and self._delivered.get(seen.id) != _version(seen):
                with self._trials.claim(seen.id) as mine:
                    if mine and (record := self._trials.load(seen.id)):
                        self._find_trials(f"tags.`{TRIAL}` = '{record.id}'")
                        if self._delivered.get(record.id) != _version(record):
                            self._deliver(record)
        for trial in self._parents.keys() - self._deleted:
            if not self._delivered.get(trial) and self._trials.is_damaged(trial):
                with self._trials.claim(trial) as mine:
                    if mine:
                        self._close_damaged(trial)

    def link(self, server: str) -> str:
        """The latest trial's page, or the experiment's if it has none."""
        page = f"{server.rstrip('/')}/#/experiments/{self.experiment}/runs"
        query = f"tags.`{KIND}` = 'trial'"
        latest = self._client.search_runs([self.experiment], query, max_results=1)
        return (
            f"{page}{f'/{latest[0].info.run_id}' if latest else ''}?workflowType=machine_learning"
        )

    def _open(self) -> None:
        for number in itertools.count(1):
            name = self._name if number == 1 else f"{self._name}-{number}"
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    self._client.create_experiment(name)
                except Exception:
                    if not self._client.get_experiment_by_name(name):  # else another command won
                        raise
                experiment = self._client.get_experiment_by_name(name)
            if experiment and experiment.lifecycle_stage == "active":
                break
        if number > 1:
            say(f"The MLflow experiment {self._name} was deleted, so runs go to {name}.")
        assert experiment is not None
        if store.sqlite_file() and (home := _gone(experiment.artifact_location)):
            say(
                f"MLflow keeps this experiment's reports under {home}, which is gone. If the "
                "project has moved, delete the store: the result files rebuild it."
            )
        self.experiment: str = experiment.experiment_id
        self._parents: dict[str, str] = {}
        self._delivered: dict[str, str | None] = {}
        self._deleted: set[str] = set()
        self._children: dict[str, dict[str, tuple[str, bool]]] = {}
        self._find_trials()

    def _find_trials(self, query: str = "") -> None:
        for run in self._search(f"tags.`{KIND}` = 'trial'" + f" and {query}" * bool(query)):
            trial = run.data.tags[TRIAL]
            self._parents[trial], self._delivered[trial] = (
                run.info.run_id,
                run.data.tags.get(DELIVERED),
            )
            if run.info.lifecycle_stage != "active":
                self._deleted.add(trial)

    def _search(self, query: str) -> Iterator["Run"]:
        return store.search(self._client, self.experiment, query, deleted_too=True)

    def _parent(self, record: TrialRecord) -> str:
        if record.id not in self._parents:
            tags = {KIND: "trial", TRIAL: record.id}
            run = self._client.create_run(self.experiment, _ms(record.started), tags, record.title)
            self._parents[record.id], self._children[record.id] = run.info.run_id, {}
        elif record.id in self._deleted:  # the user deleted it, and has now gone on with it
            self._client.restore_run(self._parents[record.id])
            self._deleted.remove(record.id)
        return self._parents[record.id]

    def _runs_of(self, trial: str) -> dict[str, tuple[str, bool]]:
        """Each logged result's run, and whether it is whole."""
        if trial not in self._children:
            self._children[trial] = {
                run.data.tags[RESULT]: (
                    run.info.run_id,
                    run.info.status != "RUNNING" or run.info.lifecycle_stage != "active",
                )
                for run in self._search(f"tags.`{KIND}` = 'run' and tags.`{TRIAL}` = '{trial}'")
            }
        return self._children[trial]

    def _deliver(self, record: TrialRecord) -> None:
        if record.id in self._deleted:
            return
        parent, outputs = self._parent(record), self._trials.outputs(record.id)
        self._deliver_runs(record)
        summary = "It ended without a verdict. Its command, run again, goes on or says why not."
        if record.verdict and (outputs / "summary.md").exists():
            summary = (outputs / "summary.md").read_text(encoding="utf-8")
            self._client.log_artifacts(parent, str(outputs))
        rows = [
            (name, trial_of(name), self._runs_of(trial_of(name)).get(name, ("",))[0])
            for name in record.used
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "runs.csv").write_bytes(as_csv([("result", "trial", "run_id"), *rows]))
            self._client.log_artifacts(parent, folder)
        self._write(parent, trial_entry(record, summary))
        self._client.set_tag(parent, DELIVERED, _version(record))
        self._delivered[record.id] = _version(record)

    def _close_damaged(self, trial: str) -> None:
        say(f"The file of the unfinished trial {trial} is damaged, so it cannot be gone on with.")
        self._client.update_run(self._parents[trial], "KILLED", f"damaged: {trial}")
        self._client.set_tag(self._parents[trial], DELIVERED, "damaged")
        self._delivered[trial] = "damaged"

    def _deliver_runs(self, record: TrialRecord) -> None:
        names = [name for key in record.keys for name in self._results.ids(key, having=record.id)]
        orphaned = {
            t for t in map(trial_of, record.used) if t != record.id and not self._trials.load(t)
        }
        for name in names + [name for name in record.used if trial_of(name) in orphaned]:
            whole = self._runs_of(trial_of(name)).get(name, ("", False))[1]
            if not whole and (result := self._results.load(name)):
                self._deliver_run(result, record)

    def _deliver_run(self, result: Result, record: TrialRecord) -> None:
        entry, known = run_entry(result), self._runs_of(result.trial)
        if result.id not in known:
            tags = {
                KIND: "run",
                TRIAL: result.trial,
                RESULT: result.id,
                _PARENT: self._parent(record),
            }
            run = self._client.create_run(self.experiment, _ms(entry.started), tags, entry.name)
            known[result.id] = run.info.run_id, False
        run_id, whole = known[result.id]
        if not whole:
            output = self._results.attachments(result.id) / OUTPUT
            if output.exists() and output.stat().st_size <= _MAX_OUTPUT_BYTES:
                self._client.log_artifact(run_id, str(output))
            elif result.observed:
                self._client.log_text(run_id, result.observed.output, output.name)
            self._write(run_id, entry)
            known[result.id] = run_id, True

    def _write(self, run_id: str, entry: Entry) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            [Metric(name, value, _ms(entry.ended), step) for name, value, step in entry.metrics],
            [Param(*item) for item in entry.params.items()],
            [RunTag(*item) for item in (entry.tags | {"mlflow.runName": entry.name[:250]}).items()],
            synchronous=True,
        )
        self._client.set_terminated(run_id, entry.status, _ms(entry.ended))

    @contextmanager
    def _carrying_on(self, seconds: int = store.SECONDS_A_REQUEST) -> Iterator[None]:
        try:
            with store.impatient(seconds):
                yield
        except Exception as error:
            if not self._lost:
                say(f"MLflow cannot be written to: {store.brief(error)} The trial goes on.")
            self._lost = True


def _gone(artifacts: str) -> Path | None:
    """The folder that held mlruns/ID, if it does not exist. MLflow's paths are absolute."""
    path = Path(artifacts)
    home = path.parent.parent
    return home if path.is_absolute() and not home.exists() else None


def _version(record: TrialRecord) -> str:
    return fingerprint([record.state.value, record.ended])


def _ms(seconds: float) -> int:
    return int(1000 * seconds)
