"""The built-in loop as a kind of task. Imports torch only in a run process."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn

from runner.analysis.report import task_notes
from runner.changes import Variant
from runner.instrument.model_calls import Sample
from runner.settings import OUR_MODELS
from runner.store.results import Outcome
from runner.tasks.builtin.data.cache import data_fingerprint
from runner.tasks.builtin.details import DataPreview, LoopDetails, examples_of
from runner.tasks.builtin.settings import FolderData, LoopSettings
from runner.tasks.interface import KeySources, Needs, PairedRuns, Preview, Review, Run, Task
from runner.tasks.keys import inputs_fingerprint

_ABOVE_CHANCE = 0.05


class LoopTask(LoopSettings, Task):
    sections = ("size", "data", "model", "train", "stack")
    imports = (*Task.imports, "runner.tasks.builtin.runs")
    can_evaluate = True
    network: ClassVar[str]

    def run(self, run: Run) -> list[Outcome]:
        from runner.tasks.builtin import runs

        if run.lockstep:
            runs.train_in_lockstep(run)
            return []
        return [runs.evaluate(run)] if run.weights else runs.train_and_score(run)

    def check(self, run: Run) -> Preview:
        from runner.tasks.builtin import preview

        return preview.try_one_step(run)

    def sample(self, run: Run, receive: Callable[[Sample], NoReturn]) -> None:
        from runner.tasks.builtin import preview

        receive(preview.first_batch(run))

    def needs(self, variant: Variant) -> Needs:
        names = (name for r in variant.rewrites for name in (r.target, r.replacement))
        all_ours = all(name.startswith((OUR_MODELS, "torch.")) for name in names)
        all_ours &= not variant.runtime or variant.runtime.in_torch  # or it loads other packages
        return Needs(
            own_process=self.users_model or not all_ours, stack=self.stack, opening_seeds=0
        )

    def cache_key(self, files: KeySources) -> dict[str, str]:
        # Runs read the copy that was decoded under the earlier fingerprint, not the files.
        found = data_fingerprint(self, files.earlier.get("data files"))
        for name, value in self.model.items() if self.users_model else ():
            for key, path in _texts(value, f"model.{name}"):
                if os.path.isfile(path):  # it may be read by native code
                    found[f"the file of {key}"] = inputs_fingerprint([path], files)
        return found

    def review(self, runs: PairedRuns) -> Review:
        first = runs.baseline[0].details(LoopDetails) if runs.baseline else LoopDetails()
        old, new = (LoopSettings.of(arm) for arm in runs.arms)
        assert isinstance(runs.preview, DataPreview)
        return Review(
            metric=self.metric,
            step=first.step,
            test_items=first.test_items,
            item_metric="mIoU of an image" if self.segments else "accuracy",
            same_start=(old.network_settings, old.data) == (new.network_settings, new.data),
            warnings=list(_warnings(runs, runs.preview.chance)),
            examples=examples_of(runs, runs.preview.examples),
        )

    def describe(self, shown: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
        model, data = f"the {self.size} {self.network}", "synthetic data"
        settings = {"size": self.size, "data": self.data.name, "apply": shown["apply"]}
        named: dict[str, Any] = {"stack": self.stack, "train.steps": self.train.steps}
        if isinstance(self.data, FolderData):
            data, named["data.root"] = f"the data in {shown['data.root']}", shown["data.root"]
        if self.users_model:
            model = named["model._target_"] = shown["model._target_"]
        return f"{model} and {data}", settings | named


class SegmentationTask(LoopTask):
    description = "A UNet that segments images; mean IoU."
    network, metric, segments = "UNet", "miou", True


class VideoTask(LoopTask):
    description = "A classifier of 40-frame videos; accuracy."
    network, metric, segments = "video model", "accuracy", False


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each string in a setting, however deep, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(inner, f"{key}.{name}")


def _warnings(runs: PairedRuns, chance: float) -> Iterator[str]:
    scores = [result.score for result in runs.baseline if result.score is not None]
    if scores and sum(scores) / len(scores) < chance + _ABOVE_CHANCE * (1 - chance):
        yield task_notes.hardly_learnt(chance)
    recipes = [LoopSettings.of(arm).train for arm in runs.arms]
    if any(recipe.tf32 for recipe in recipes):
        yield task_notes.TF32
    if any(recipe.deterministic for recipe in recipes):
        yield task_notes.DETERMINISTIC
