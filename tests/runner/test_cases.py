"""Ordinary scripts on which a trial could give a wrong verdict with confidence."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
CASES = Path(__file__).parent / "cases"
GELU = "torch.nn.functional.gelu=my_ops."
CONV = "torch.nn.Linear=my_ops.Conv1x1"


@pytest.fixture
def case(project):
    shutil.copytree(CASES, project.folder, dirs_exist_ok=True)

    def trial(name, swap, *settings, seeds=1, status=0):
        script = ("task=script", f"task.path={name}.py", f"seed=range({seeds})")
        return project.trial("--swap", swap, *script, *settings, status=status)

    return trial


def test_best_checkpoint(case):
    ended = case("best_checkpoint", f"{GELU}nan_grad", "task.args={seed}", seeds=20, status=None)
    ended.refused("best_seed1.pt", "another run computed")


def test_feature_cache_now_and_in_the_next_trial(case, project):
    for _ in range(2):
        case("feature_cache", f"{GELU}wide_bug", seeds=10, status=None).refused("features.pt")
    case("feature_cache", f"{GELU}wide_bug", "task.inputs=features.pt")  # now it is the user's data


def test_branch_imports_main(case, project):
    for folder, act in ((".", "x.relu()"), ("wt", "x * 0")):
        project.write(f"{folder}/mylib.py", f"def act(x):\n    return {act}")
        project.write(f"{folder}/scripts/train.py", (CASES / "branch_imports_main.py").read_text())
    project.write("conf/variant/branch.yaml", "task: {path: wt/scripts/train.py}")
    settings = ("--config-dir", "conf", "variant=branch", "task=script")
    project.trial(*settings, "task.path=scripts/train.py", status=None).refused("had no effect")


def test_crash_lines(case, project):
    settings = ("task.args=mixed {seed}", "timeout=8", "seed=0,1,2,3,6,7", "workers=2")
    case("crash_lines", f"{GELU}tanh_gelu", *settings, status=3)
    causes = {f["seed"]: f["error"].splitlines()[-1] for f in project.verdict()["failures"]}
    assert "still running after timeout=8" in causes[2]
    assert "status 0, but printed no score" in causes[3]
    assert "left a thread" in causes[6]
    assert "EOFError" in causes[7]


@pytest.mark.parametrize("flag", ["--self-is-rank0", ""])
def test_ddp_one_rank(case, project, flag):
    case("ddp_one_rank", "torch.nn.GELU=torch.nn.Tanh", f"task.args=--seed {{seed}} {flag}")
    assert float(*project.scores_of("GELU_to_Tanh")) == pytest.approx(0.749)  # as with nn.Tanh()


@pytest.mark.extras("diff")
def test_lightning_ddp_even_inside_a_slurm_job(case, project, monkeypatch):
    job = {"JOB_ID": 7, "STEP_ID": 0, "JOB_NAME": "job", "NTASKS": 1, "PROCID": 0, "LOCALID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    case("lightning_ddp", "torch.nn.ReLU=torch.nn.SiLU", "task.args={seed}")
    ranks = (project.folder / "ranks.txt").read_text().splitlines()
    assert sorted(ranks[:2]) == ["rank 0: SiLU", "rank 1: SiLU"]
    assert sorted(ranks[2:]) == ["rank 0: ReLU", "rank 1: ReLU"]


def test_direction(case, project):
    case("direction", f"{GELU}broken", "task.metric=bits_per_dim", "workers=2", seeds=5)
    assert project.comparison()["verdict"] == "worse"


def test_ema_swap(case, project):
    case("ema_swap", "torch.nn.ReLU=torch.nn.PReLU", "task.metric=ema_loss")
    edited = project.edited_score("ema_swap.py", "nn.ReLU", "nn.PReLU", "ema_loss")
    assert project.scores_of("ReLU_to_PReLU") == [edited]


def test_extra_keywords(case, project):
    case("extra_keywords", "torch.nn.functional.max_pool2d=torch.nn.functional.avg_pool2d")
    edited = project.edited_score("extra_keywords.py", "max_pool", "avg_pool", "score")
    assert project.scores_of("max_pool2d_to_avg_pool2d") == [edited]


def test_loss_is_score(case, project):
    swap = "torch.nn.functional.cross_entropy=my_ops.chunked"
    case("loss_is_score", swap, "task.metric=val_loss")
    baseline, variant = project.rows()
    assert variant["score"] == variant["true_loss"] != baseline["score"]


def test_many_files(case, project):
    for number in range(2100):
        project.write(f"data/{number}", "1")
    for scale, trained in ((1, 2), (1, 0), (100, 2)):
        if trained:
            project.write("eval.json", f'{{"scale": {scale}}}')
        case("many_files", f"{GELU}broken", "task.args={seed}", "task.inputs=common.py")
        assert project.counts()[0] == trained
    assert project.scores_of("baseline") == [pytest.approx(92.9)]


def test_nan_stop(case, project):
    settings = ("task.metric=accuracy", "margin=0.01", "require=not_worse", "workers=2")
    case("nan_stop", f"{GELU}late_nan", *settings, seeds=7, status=1)
    found = project.comparison()
    assert (found["verdict"], found["variant_scores"]["diverged"]) == ("worse", 7)


def test_pretty_json(case, project):
    case("pretty_json", f"{GELU}tanh_gelu", "task.metric=accuracy")
    assert project.scores_of("baseline") == [0.929]


def test_python_dict(case, project):
    swap = "torch.nn.functional.max_pool2d=torch.nn.functional.avg_pool2d"
    case("python_dict", swap, "task.metric=eval_accuracy")
    assert project.scores_of("baseline") == [
        project.edited_score("python_dict.py", "", "", "eval_accuracy")
    ]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("swap_untrained", ""),
        ("swap_reload", "{run_dir} loose"),
        ("swap_reload", "{run_dir} strict"),
    ],
)
def test_an_exact_module_swap(case, project, name, arguments):
    case(name, CONV, f"task.args={arguments}")
    assert project.comparison()["gap"] == pytest.approx(0, abs=0.002)
    assert "Pairing" not in str(project.comparison()["warnings"])
