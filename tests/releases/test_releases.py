"""What each release answered still holds, and what it stored still opens.

A folder beside this file is one release's record, made by `record.py`. Edit a record only to
correct a wrong result, and say so in the commit.
"""

import json
import shutil
import sys
from contextlib import closing

import pytest
import torch

from runner.analysis.outputs.record import RecordReader
from runner.store.results import MODEL_OUTPUTS, Results, outputs_fingerprint
from runner.store.tracking.logger import MlflowLogger
from runner.store.trials import Trials
from tests.releases.commands import ANY, COMMANDS, HERE, answer_of

RELEASES = sorted(path.parent for path in HERE.glob("*/results_folder"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def project(project):
    shutil.copytree(HERE / "project", project.folder, dirs_exist_ok=True)
    return project


def broken(released, now, tolerance, place=""):
    """Each released value that `now` lacks. It may have more fields, and more named entries."""
    if released == ANY:
        return
    if isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            if key in now:
                yield from broken(value, now[key], tolerance, f"{place}/{key}")
            else:
                yield f"{place}/{key} is gone"
    elif isinstance(released, list) and isinstance(now, list):
        if place in ("/--json/variants", "/--json/tasks"):
            released, now = ({one["name"]: one for one in both} for both in (released, now))
            yield from broken(released, now, tolerance, place)
        elif place.endswith("/covered"):
            yield from (f"{place} lacks {entry}" for entry in released if entry not in now)
        elif len(released) != len(now):
            yield f"{place} had {len(released)} entries, and has {len(now)}"
        else:
            for number, pair in enumerate(zip(released, now, strict=True)):
                yield from broken(*pair, tolerance, f"{place}/{number}")
    else:
        expected = pytest.approx(released, **tolerance) if type(released) is float else released
        if now != expected or isinstance(now, bool) != isinstance(released, bool):
            yield f"{place} was {released!r}, and is {now!r}"


def test_a_changed_or_missing_value_is_found_and_a_new_field_is_not():
    released = {"gap": 0.5, "met": True, "sentence": ANY, "seeds": [0, 1], "unit": "seed"}
    same = released | {"gap": 0.50001, "sentence": "Other words.", "new": 1}
    assert not list(broken(released, same, {"rel": 1e-3}))
    changed = {"gap": 0.51, "met": 1, "seeds": [0], "unit": None}
    found = [line.split()[0] for line in broken(released, changed, {"rel": 1e-3})]
    assert found == [f"/{key}" for key in released]


@pytest.mark.slow
@pytest.mark.extras("diff")
@each_release
@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_status_and_fields(project, release, command):
    if command == "list":
        shutil.copytree(release / "results_folder", ".seedtrial")
    ended = project.run(*COMMANDS[command].split())
    released = json.loads((release / f"{command}.json").read_text())
    # Another CPU rounds otherwise. In a segmentation's score, that may move whole pixels.
    tolerance = {"rel": 0.005, "abs": 0.01 if command == "trial_built_in" else 1e-5}
    now = answer_of(ended.status, ended.out, project.folder)
    assert list(broken(released, now, tolerance)) == [], ended.err


@each_release
def test_a_results_folder_opens_whole(project, release):
    stored = shutil.copytree(release / "results_folder", project.folder / ".seedtrial")
    trials, results = Trials(stored), Results(stored)
    trial, evaluation = trials.all()
    opened = {stored / "trials" / one.id / "trial.json": one for one in (trial, evaluation)}
    opened |= {results.path(name): results.load(name) for name in trial.used + evaluation.used}
    assert opened.keys() == {*project.result_files(), *stored.glob("trials/*/trial.json")}
    for path, record in opened.items():
        content = json.loads(path.read_text())["content"]
        assert list(broken(content, record.model_dump(mode="json"), {"abs": 0})) == []

    [baseline] = (one for one in map(results.load, evaluation.used) if one.saved_outputs)
    assert outputs_fingerprint(results.attachments(baseline.id)) == baseline.saved_outputs
    [outputs] = (results.attachments(baseline.id) / MODEL_OUTPUTS).iterdir()
    with closing(RecordReader(outputs)) as record:
        calls = list(record.calls())
        assert [len(call.keys) for call in calls] == [20] * 3
        assert record.outputs(calls[-1].number, 19)["output"].values.shape == (3,)

    MlflowLogger("seedtrial", trials, results, print).catch_up([trial.id, evaluation.id])
    assert len(project.finished_runs()) == 6


@each_release
@pytest.mark.parametrize(
    ("name", "place", "in_the_source"),
    [("module_swap", 4, torch.nn.Tanh()), ("function_swap", 1, torch.nn.ReLU())],
)
def test_a_saved_model_keeps_its_rewrites(project, release, name, place, in_the_source):
    sys.path.insert(0, str(project.folder))
    import net

    model = torch.load(release / f"{name}.pt", weights_only=False)
    edited, (x, _) = net.build(), net.data(16)
    edited.load_state_dict(model.state_dict())
    original = edited(x)
    edited[place] = in_the_source
    assert torch.equal(model(x), edited(x)) and not torch.allclose(model(x), original)
    torch.save(model, "again.pt")
    assert torch.equal(torch.load("again.pt", weights_only=False)(x), edited(x))
