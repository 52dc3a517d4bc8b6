"""A file, a folder or a glob for each arm."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.analysis.scores.test_compare_command import INTERVAL, NEW, OLD, only

ARMS = {"baseline": OLD, "fused": NEW}


def curve(last, arm):
    """The variant peaks higher, and ends lower."""
    return [0.5, last + (0.05 if arm == "fused" else 0.01), last]


def ultralytics(folder, run, seed, scores):
    rows = [f"{n + 1:>10},{2 - s:>20},{s + 0.01:>20},{s:>20}" for n, s in enumerate(scores)]
    header = "     epoch,      train/box_loss,    metrics/mAP50(B), metrics/mAP50-95(B)"
    folder.write(f"{run}/train{seed + 2}/results.csv", "\n".join([header, *rows]))
    folder.write(
        f"{run}/train{seed + 2}/args.yaml", f"seed: {seed}\nname: train{seed}\nlr0: 0.01\n"
    )


def lightning(folder, run, seed, scores):
    rows = [f"{n},{9 * n},{1 - s},\n{n},{9 * n + 8},,{s}" for n, s in enumerate(scores)]
    text = "\n".join(["epoch,step,train_loss,val_acc", *rows, "3,30,0.1,"])
    folder.write(f"{run}/lightning_logs/version_{5 - seed}/metrics.csv", text)
    folder.write(f"{run}/lightning_logs/version_{5 - seed}/hparams.yaml", f"seed: {seed}\n")


def trainer(folder, run, seed, scores):
    log = []
    for n, score in enumerate(scores, 1):
        moment = {"epoch": float(n), "step": 10 * n}
        log += [moment | {"loss": 1 / n}, moment | {"eval_accuracy": score, "eval_loss": 2 / n}]
        state = json.dumps({"global_step": 10 * n, "log_history": log})
        folder.write(f"{run}/seed{seed}/checkpoint-{10 * n}/trainer_state.json", state)
        folder.write(f"{run}/seed{seed}/checkpoint-{10 * n}/config.json", "{}")


def write_runs(folder, program):
    for arm, scores in ARMS.items():
        for seed, last in enumerate(scores):
            program(folder, f"runs/{arm}", seed, curve(last, arm))


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (ultralytics, []),
        (lightning, ["--metric", "val_acc"]),
        (trainer, ["--metric", "eval_accuracy"]),
    ],
)
def test_the_last_epoch_counts_unless_the_best_is_asked_for(folder, program, flags):
    write_runs(folder, program)
    command = "compare", "runs/baseline", "runs/fused", "--json", *flags
    found = only(folder.run(*command))
    assert (found["baseline"], found["variant"], found["seeds"]) == ("baseline", "fused", 6)
    assert found["interval"] == pytest.approx(INTERVAL)
    assert "mixed_settings" not in found["guards"]
    best = only(folder.run(*command, "--best"))
    assert best["interval"] == pytest.approx(np.array(INTERVAL) + 0.04)


def test_a_log_with_several_metrics_lists_them(folder):
    write_runs(folder, trainer)
    folder.run("compare", "runs/baseline", "runs/fused").refused("eval_accuracy", "--metric")


def test_a_run_that_left_no_log_is_missing(folder):
    write_runs(folder, ultralytics)
    (folder.folder / "runs/fused/train4/results.csv").unlink()
    ended = folder.run("compare", "runs/baseline", "runs/fused", "--json", "--margin", "0.05")
    assert (only(ended)["missing_runs"], only(ended)["not_worse"]) == (1, False)


def test_a_table_of_seeds_for_each_arm(folder):
    folder.write("old.csv", "seed,acc\n" + "".join(f"{n},{s}\n" for n, s in enumerate(OLD)))
    folder.write("new.json", json.dumps([{"acc": NEW[n], "seed": n} for n in range(5, -1, -1)]))
    found = only(folder.run("compare", "old.csv", "new.json", "--json"))
    assert found["interval"] == pytest.approx(INTERVAL)


def test_a_glob_for_each_arm_in_quotes_or_not(folder):
    names = []
    for arm, scores in ARMS.items():
        for seed, score in enumerate(scores):
            names.append(f"{arm}_seed{seed}.json")
            folder.write(names[-1], json.dumps({"accuracy": score}))
    for paths in (["baseline_*.json", "fused_*.json"], names):
        assert only(folder.run("compare", *paths, "--json"))["interval"] == pytest.approx(INTERVAL)
    folder.run("compare", "*.json", "fused_*.json").refused("in two arms")
    folder.run("compare", "baseline_*.json", "fuzed_*.json").refused("fuzed_*.json")


def test_one_log_of_each_is_one_run_of_each(folder):
    for arm, scores in ARMS.items():
        rows = "".join(f"{n},{score}\n" for n, score in enumerate(scores))
        folder.write(f"{arm}.csv", f"epoch,acc\n{rows}")
    found = only(folder.run("compare", "baseline.csv", "fused.csv", "--json"))
    assert (found["verdict"], found["gap"]) == ("inconclusive", pytest.approx(NEW[-1] - OLD[-1]))


def histories(folder, save, shorten=lambda arm, seed, frame: frame):
    for arm, scores in ARMS.items():
        (folder.folder / arm).mkdir()
        for seed, last in enumerate(scores):
            frame = pd.DataFrame({"lr": 0.1, "val_acc": curve(last, arm)})
            save(shorten(arm, seed, frame), folder.folder / arm / f"seed{seed}")
    return "compare", "baseline", "fused", "--metric", "val_acc", "--json"


def with_epochs(frame, path):
    frame.to_csv(f"{path}.csv", index_label="epoch")


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_json(f"{path}.json"),
        lambda frame, path: frame.to_csv(f"{path}.csv"),
    ],
)
def test_a_short_history_without_epoch_numbers_is_one_run(folder, save):
    command = histories(folder, save)
    folder.run(*command).refused("may be epochs")
    assert only(folder.run(*command, "--last"))["interval"] == pytest.approx(INTERVAL)


def test_the_folds_of_a_seed_are_not_seeds(folder):
    command = histories(folder, lambda frame, path: frame.to_csv(f"{path}.csv", index_label="fold"))
    folder.run(*command).refused("has seed 0 twice")


def test_a_run_whose_last_scores_are_blank_is_missing(folder):
    def diverge(arm, seed, frame):
        return frame.assign(val_acc=[0.5, 0.9, np.nan]) if (arm, seed) == ("fused", 0) else frame

    ended = folder.run(*histories(folder, with_epochs, diverge), "--margin", "5")
    assert (only(ended)["missing_runs"], only(ended)["not_worse"]) == (1, False)


def test_an_arm_that_was_cut_short_is_not_harmless(folder):
    command = histories(folder, with_epochs, lambda arm, _, f: f[:2] if arm == "baseline" else f)
    found = only(folder.run(*command, "--margin", "5"))
    assert "every run of baseline ended sooner" in found["sentence"] and not found["not_worse"]
