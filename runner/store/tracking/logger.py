"""Bringing MLflow up to date with the result files. Doing so twice is harmless."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from runner.analysis.errors import InputError
from runner.analysis.report.tables import as_csv
from runner.cache.fingerprints import fingerprint
from runner.secrets import redact
from runner.store.files import StorageError, end_of_text
from runner.store.outputs import main_pictures
from runner.store.results import OUTPUT, Result, Results, trial_of
from runner.store.tracking import client as store
from runner.store.tracking import saved_view
from runner.store.tracking.entries import KIND, LOGGED, RESULT, TRIAL, Entry, run_entry, trial_entry
from runner.store.trials import State, TrialRecord, Trials

if TYPE_CHECKING:
    from mlflow.entities import Run

_PARENT = "mlflow.parentRunId"
_MAX_OUTPUT_BYTES, _PICTURE_WIDTH = 20 << 20, 760
_NO_ARTIFACTS = " without artifacts"


class MlflowLogger:
    """Raises if the store cannot be opened. After a later fault, a later command catches up."""

    def __init__(
        self, experiment: str, trials: Trials, results: Results, say: Callable[[str], None]
    ) -> None:
        if store.tracking_uri().startswith("databricks") and not experiment.startswith("/"):
            raise InputError(
                f"experiment={experiment} will not work on Databricks, which needs a workspace "
                "path such as experiment=/Shared/seedtrial."
            )
        self._name, self._trials, self._results, self._say = experiment, trials, results, say
        self.destination = fingerprint([redact(store.tracking_uri()), experiment])
        self._client = store.connect()
        self._store_failed = self._artifacts_failed = False
        try:
            with store.short_timeouts():
                self._open()
        except Exception as error:
            raise StorageError(
                f"Cannot use the MLflow experiment {experiment}: {store.brief(error)}"
            ) from None

    def begin(self, record: TrialRecord) -> None:
        """Show the trial as running."""
        with self._surviving_faults():
            self.catch_up()
            parent = self._parent(record)
            self._client.update_run(parent, "RUNNING", f"running: {record.title}")
            self._logged[record.id] = None
            self._client.set_tag(parent, LOGGED, "")
            self._log_runs(record)

    def add(self, result: Result, record: TrialRecord) -> None:
        """Log a new result, if its trial has begun to be shown."""
        if record.id in self._parents and not self._store_failed:
            with self._surviving_faults():
                self._log_run(result, record)

    def end(self, record: TrialRecord) -> None:
        with self._surviving_faults():
            if self._store_failed:
                self._client = store.connect()
                self._open()
                self._store_failed = False
        if not self._store_failed:
            with self._surviving_faults():
                self.catch_up({trial_of(name) for name in record.used})
                self._log_trial(record)
        if self._store_failed:
            self._say("MLflow lacks part of this trial. The next trial, or ui, logs it.")

    def add_report(self, entry: Entry, files: Collection[Path]) -> None:
        """For an answer that is no trial's. It is logged now or never."""
        with self._surviving_faults():
            run = self._client.create_run(
                self._experiment, _ms(entry.started), entry.tags, entry.name
            )
            for path in files:
                if path.stat().st_size < _MAX_OUTPUT_BYTES:
                    self._upload(self._client.log_artifact, run.info.run_id, str(path))
            pictures = [path for path in files if path.suffix == ".png"]
            self._write(run.info.run_id, self._with_pictures(entry, pictures, run.info.run_id))

    def refuse(self, record: TrialRecord) -> None:
        """A refused trial is shown only if it had begun to be, and must not stay running."""
        if record.id in self._parents and not self._store_failed:
            with self._surviving_faults():
                self._log_trial(record)

    def catch_up(self, needed: Collection[str] = ()) -> None:
        """Log the trials that belong here or are `needed`, unless a command holds one."""
        for seen in self._trials.all():
            ours = seen.store == self.destination and seen.state is not State.REFUSED
            if (ours or seen.id in needed or seen.id in self._parents) and self._lacks(seen):
                with self._trials.claim(seen.id) as mine:
                    if mine and (record := self._trials.load(seen.id)):
                        self._find_trials(f"tags.`{TRIAL}` = '{record.id}'")
                        if self._lacks(record):
                            self._log_trial(record)
        for trial in self._parents.keys() - self._deleted:
            if not self._logged.get(trial) and self._trials.is_damaged(trial):
                with self._trials.claim(trial) as mine:
                    if mine:
                        self._close_damaged(trial)

    def links(self, server: str) -> tuple[str, str]:
        """The page of the latest answer, and the table of all of them."""
        runs = page = f"{server.rstrip('/')}/#/experiments/{self._experiment}/runs"
        for latest in self._client.search_runs(
            [self._experiment], saved_view.ANSWERS, max_results=1
        ):
            page += f"/{latest.info.run_id}"
        mode = "workflowType=machine_learning"
        return f"{page}?{mode}", f"{runs}?{mode}&viewStateShareKey={saved_view.NAME}"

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
            self._say(f"The MLflow experiment {self._name} was deleted, so runs go to {name}.")
        assert experiment is not None
        if store.sqlite_file() and (home := _missing_home(experiment.artifact_location)):
            self._say(
                f"MLflow keeps this experiment's reports under {home}, which is gone. If the "
                "project has moved, log to a new experiment, with experiment=NAME."
            )
        self._experiment: str = experiment.experiment_id
        if saved_view.TAG not in experiment.tags:
            with suppress(Exception):  # a server may let a user log runs, and not edit this
                self._client.set_experiment_tag(
                    self._experiment, saved_view.TAG, saved_view.saved_view()
                )
        self._parents: dict[str, str] = {}
        self._logged: dict[str, str | None] = {}
        self._deleted: set[str] = set()
        self._children: dict[str, dict[str, tuple[str, bool]]] = {}
        self._find_trials()

    def _lacks(self, record: TrialRecord) -> bool:
        logged = self._logged.get(record.id) or ""
        if self._artifacts_failed:  # so there is no use in trying those again now
            logged = logged.removesuffix(_NO_ARTIFACTS)
        return logged != _version(record)

    def _find_trials(self, *conditions: str) -> None:
        for run in self._search(f"tags.`{KIND}` = 'trial'", *conditions):
            trial = run.data.tags[TRIAL]
            self._parents[trial], self._logged[trial] = run.info.run_id, run.data.tags.get(LOGGED)
            if run.info.lifecycle_stage != "active":
                self._deleted.add(trial)

    def _search(self, *conditions: str) -> Iterator["Run"]:
        query = " and ".join(conditions)
        return store.search(self._client, self._experiment, query, deleted_too=True)

    def _parent(self, record: TrialRecord) -> str:
        if record.id not in self._parents:
            tags = {KIND: "trial", TRIAL: record.id}
            run = self._client.create_run(self._experiment, _ms(record.started), tags, record.title)
            self._parents[record.id], self._children[record.id] = run.info.run_id, {}
        elif record.id in self._deleted:  # the user deleted it, and has now resumed it
            self._client.restore_run(self._parents[record.id])
            self._deleted.remove(record.id)
        return self._parents[record.id]

    def _runs_of(self, trial: str) -> dict[str, tuple[str, bool]]:
        """Each logged result's run, and whether it is complete."""
        if trial not in self._children:
            self._children[trial] = {
                run.data.tags[RESULT]: (
                    run.info.run_id,
                    run.info.status != "RUNNING" or run.info.lifecycle_stage != "active",
                )
                for run in self._search(f"tags.`{KIND}` = 'run'", f"tags.`{TRIAL}` = '{trial}'")
            }
        return self._children[trial]

    def _log_trial(self, record: TrialRecord) -> None:
        if record.id in self._deleted:
            return
        parent, outputs = self._parent(record), self._trials.outputs(record.id)
        self._log_runs(record)
        summary = "It ended without a verdict. Run its command again to resume it."
        if reported := bool(record.verdict) and (outputs / "summary.md").exists():
            summary = (outputs / "summary.md").read_text(encoding="utf-8")
        # A resumed trial is logged again, and MLflow would add its series to the earlier ones.
        charts = self._trials.charts(record.id) if record.state is State.FINISHED else []
        pictures = main_pictures(outputs) if reported else []
        entry = trial_entry(record, summary, charts)
        self._write(parent, self._with_pictures(entry, pictures, parent))
        rows = [
            (name, trial_of(name), self._runs_of(trial_of(name)).get(name, ("",))[0])
            for name in record.used
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "runs.csv").write_bytes(as_csv([("result", "trial", "run_id"), *rows]))
            self._upload(self._client.log_artifacts, parent, folder)
        if reported:
            self._upload(self._client.log_artifacts, parent, str(outputs))
        if (self._logged.get(record.id) or "").endswith(_NO_ARTIFACTS):
            for name, (run_id, _) in self._runs_of(record.id).items():
                self._upload_output(run_id, name)
        logged = _version(record) + (_NO_ARTIFACTS if self._artifacts_failed else "")
        self._client.set_tag(parent, LOGGED, logged)
        self._logged[record.id] = logged

    def _close_damaged(self, trial: str) -> None:
        self._say(f"The file of the unfinished trial {trial} is damaged, so it cannot be resumed.")
        self._client.update_run(self._parents[trial], "KILLED", f"damaged: {trial}")
        self._client.set_tag(self._parents[trial], LOGGED, "damaged")
        self._logged[trial] = "damaged"

    def _log_runs(self, record: TrialRecord) -> None:
        names = [name for key in record.keys for name in self._results.ids(key, having=record.id)]
        orphaned = {
            t for t in set(map(trial_of, record.used)) - {record.id} if not self._trials.load(t)
        }
        for name in names + [name for name in record.used if trial_of(name) in orphaned]:
            complete = self._runs_of(trial_of(name)).get(name, ("", False))[1]
            if not complete and (result := self._results.load(name)):
                self._log_run(result, record)

    def _log_run(self, result: Result, record: TrialRecord) -> None:
        entry, known = run_entry(result), self._runs_of(result.trial)
        if result.id not in known:
            parent = self._parent(record)
            tags = {KIND: "run", TRIAL: result.trial, RESULT: result.id, _PARENT: parent}
            tags, entry = entry.tags | tags, replace(entry, tags={})  # far quicker now than later
            run = self._client.create_run(self._experiment, _ms(entry.started), tags, entry.name)
            known[result.id] = run.info.run_id, False
        run_id, complete = known[result.id]
        if not complete:
            self._upload_output(run_id, result.id)
            self._write(run_id, entry)
            known[result.id] = run_id, True

    def _with_pictures(self, entry: Entry, pictures: Sequence[Path], run_id: str) -> Entry:
        """A description shows a picture at its own size, so it gets smaller copies."""
        names = [f"overview/{path.name}" for path in pictures]
        for path, name in zip(pictures, names, strict=True):
            with Image.open(path) as picture:
                picture.thumbnail((_PICTURE_WIDTH, picture.height), Image.Resampling.LANCZOS)
                self._upload(self._client.log_image, run_id, picture, name)
        return entry if self._artifacts_failed else entry.showing(names, run_id)

    def _upload_output(self, run_id: str, result_id: str) -> None:
        if (output := self._results.attachments(result_id) / OUTPUT).exists():
            text = end_of_text(output, _MAX_OUTPUT_BYTES)
            self._upload(self._client.log_text, run_id, text, OUTPUT)

    def _upload(self, log: Callable[..., None], *arguments: object) -> None:
        """Artifacts often live apart from the metrics, and their faults must not hold those up."""
        if self._artifacts_failed:
            return
        try:
            log(*arguments)
        except Exception as error:
            self._artifacts_failed = True
            self._say(
                f"MLflow's artifact store cannot be written: {store.brief(error)} Scores and "
                "verdicts are still logged. A later trial, or ui, tries the reports again."
            )

    def _write(self, run_id: str, entry: Entry) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._client.log_batch(
            run_id,
            [Metric(name, value, _ms(entry.ended), step) for name, value, step in entry.metrics],
            [Param(*item) for item in entry.params.items()],
            [RunTag(*item) for item in entry.tags.items()],
            synchronous=True,
        )
        self._client.set_terminated(run_id, entry.status, _ms(entry.ended))

    @contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            with store.short_timeouts():
                yield
        except Exception as error:
            if not self._store_failed:
                self._say(f"MLflow cannot be written to: {store.brief(error)} The trial goes on.")
            self._store_failed = True


def _missing_home(artifacts: str) -> Path | None:
    """The folder that held mlruns/ID, if it does not exist. MLflow's paths are absolute."""
    path = Path(artifacts)
    home = path.parent.parent
    return home if path.is_absolute() and not home.exists() else None


def _version(record: TrialRecord) -> str:
    return fingerprint([record.state.value, record.ended])


def _ms(seconds: float) -> int:
    return int(1000 * seconds)
