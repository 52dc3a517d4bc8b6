"""Tables as trackers export them."""

import pytest

from tests.analysis.scores.test_compare_command import INTERVAL, NEW, OLD, compared, only

RUNS = [(arm, n, s[n]) for arm, s in (("baseline", OLD), ("fused", NEW)) for n in range(6)]
WANDB = '"Name","State","Runtime","lr","val/acc"\n' + "".join(
    f'"{arm}-seed{seed}","finished","{600 + 7 * n}","0.001","{score}"\n'
    for n, (arm, seed, score) in enumerate(RUNS)
)
MLFLOW = "run_id,status,start_time,metrics.acc,params.seed,params.variant\n" + "".join(
    f"a{n}f,FINISHED,2026-01-0{seed + 1},{score},{seed},{arm}\n"
    for n, (arm, seed, score) in enumerate(RUNS)
)


@pytest.mark.parametrize("table", [WANDB, MLFLOW], ids=["wandb", "mlflow"])
def test_an_export_needs_no_flags(folder, table):
    found = only(compared(folder, table))
    assert (found["baseline"], found["variant"], found["paired"]) == ("baseline", "fused", True)
    assert found["interval"] == pytest.approx(INTERVAL)


@pytest.mark.parametrize("state", ["crashed", "running", "failed"])
def test_an_unfinished_run_is_missing_whatever_it_scored(folder, state):
    rows = '"baseline-seed6","finished","1","0.001","0.9"\n'
    rows += f'"fused-seed6","{state}","1","0.001","0.1"\n'
    ended = compared(folder, WANDB + rows, "--require", "not_worse", "--margin", "0.05")
    assert (ended.status, only(ended)["missing_runs"]) == (1, 1)
    assert only(ended)["interval"] == pytest.approx(INTERVAL)


def test_settings_and_times_are_never_arms(folder):
    table = "Name,Runtime,lr,acc\n" + "".join(
        f"{name},{600 + n},0.00{1 + n % 2},0.9{n}\n" for n, name in enumerate("abcdef")
    )
    compared(folder, table).refused("differ in lr", "--arm-column")


@pytest.mark.parametrize("name", ["delta", "column 4", "seconds"])
def test_a_column_of_differences_or_times_is_no_arm(folder, name):
    table = f"seed,baseline,fused,{name}\n" + "".join(
        f"{n},{OLD[n]},{NEW[n]},{NEW[n] - OLD[n]:.3f}\n" for n in range(6)
    )
    assert only(compared(folder, table))["variant"] == "fused"


def test_other_settings_are_not_pooled_in_silence(folder):
    table = "arm,seed,lr,score\n" + "".join(
        f"{arm},{seed + 6 * k},{lr},{score - k / 10}\n"
        for k, lr in enumerate((0.1, 0.01))
        for arm, seed, score in RUNS
    )
    found = only(compared(folder, table))
    assert "differ in lr" in found["sentence"] and found["verdict"] != "equivalent"
    apart = compared(folder, table, "--by", "lr").json()["comparisons"]
    assert [(c["settings"], c["seeds"]) for c in apart] == [({"lr": "0.1"}, 6), ({"lr": "0.01"}, 6)]


def test_a_second_change_between_the_arms_is_named(folder):
    table = "arm,seed,lr,score\n" + "".join(
        f"{arm},{seed},{0.1 if arm == 'fused' else 0.2},{score}\n" for arm, seed, score in RUNS
    )
    assert any("lr (0.2 to 0.1)" in w for w in only(compared(folder, table))["warnings"])


def test_a_gate_does_not_take_the_newest_run_for_the_baseline(folder):
    rows = [f"{arm}-seed{n},{0.8 + n / 99}" for arm in ("fused", "eager") for n in range(6)]
    folder.write("runs.csv", "\n".join(["Name,val_acc", *rows]))
    gate = "--margin", "0.01", "--require", "not_worse"
    folder.run("compare", "runs.csv", *gate).refused("needs --baseline")
