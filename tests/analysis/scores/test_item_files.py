"""compare --items."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.analysis.scores.test_compare_command import only
from tests.analysis.statistics.test_items import right_or_wrong

OLD, NEW = right_or_wrong(1000, 30, 12)
INTERVAL = pytest.approx((-0.03178, -0.00555), abs=5e-6)


def arm_files(folder, new=None):
    old = pd.DataFrame({"id": [f"q{n}" for n in range(1000)], "correct": OLD})
    shuffled = old.assign(correct=NEW).sample(frac=1, random_state=0)
    old.to_csv(folder.folder / "old.csv", index=False)
    (new(shuffled) if new else shuffled).to_csv(folder.folder / "new.csv", index=False)
    return "compare", "old.csv", "new.csv", "--items", "--json"


def samples(folder, arm, task, scores, **constant):
    lines = [
        {
            "doc_id": n,
            "doc": {"question": "Why?", "id": "x"},
            "target": 1,
            "arguments": {"gen_args_0": {"arg_0": "Why?", "arg_1": " So."}},
            "resps": [[["-1.5", "False"]]],
            "filtered_resps": [["-1.5", "False"]],
            "filter": "none",
            "metrics": list(own),
            "doc_hash": f"{task}{n}",
            "prompt_hash": "p",
        }
        | own
        | constant
        for n, own in enumerate(scores)
    ]
    name = f"{arm}/org__model/samples_{task}_2026-01-02T03-04-05.678901.jsonl"
    folder.write(name, "\n".join(map(json.dumps, lines[:: 1 if arm == "old" else -1])))
    folder.write(f"{arm}/org__model/results_2026-01-02T03-04-05.678901.json", '{"results": {}}')


def test_rows_are_matched_by_id(folder):
    found = only(folder.run(*arm_files(folder)))
    assert (found["interval"], found["verdict"], found["unit"]) == (INTERVAL, "worse", "test item")
    assert found["items"] == {"changed": 42, "lost": 30, "gained": 12}


def test_rows_without_ids_are_matched_only_on_request(folder):
    for name, scores in (("old.csv", OLD), ("new.csv", NEW)):
        pd.DataFrame({"correct": scores}).to_csv(folder.folder / name, index=False)
    command = "compare", "old.csv", "new.csv", "--items", "--json"
    folder.run(*command).refused("--id-column", "--paired")
    assert only(folder.run(*command, "--paired"))["interval"] == INTERVAL


def test_an_item_in_one_arm_only_passes_no_require(folder):
    flags = "--require", "not_worse", "--margin", "0.05"
    assert folder.run(*arm_files(folder), *flags).status == 0
    ended = folder.run(*arm_files(folder, lambda rows: rows[rows.id != "q7"]), *flags)
    assert ended.status == 1 and any("q7" in warning for warning in only(ended)["warnings"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.replace({"q7": "q8"}), "q8 twice"),
        (lambda rows: rows.assign(id=range(1000)), "no id in common"),
    ],
)
def test_ids_that_cannot_match_are_refused(folder, change, words):
    folder.run(*arm_files(folder, change)).refused(words)


def test_predictions_are_checked_against_their_labels(folder):
    label = np.arange(1000) % 2
    table = {"id": range(1000), "label": label, "old": label ^ ~OLD, "new": label ^ ~NEW}
    pd.DataFrame(table).to_csv(folder.folder / "t.csv", index=False)
    folder.run("compare", "t.csv", "--items").refused("--label-column label")
    ended = folder.run("compare", "t.csv", "--items", "--json", "--label-column", "label")
    assert only(ended)["interval"] == INTERVAL


def test_a_loss_weighted_by_tokens(folder):
    rng = np.random.default_rng(0)
    tokens, (old, new) = rng.integers(1, 99, 200), rng.uniform(1, 3, (2, 200))
    table = {"id": range(200), "tokens": tokens, "old_loss": old, "new_loss": new}
    pd.DataFrame(table).to_parquet(folder.folder / "t.parquet")
    ended = folder.run("compare", "t.parquet", "--items", "--json")
    assert "--weight tokens" in ended.err and only(ended)["lower_is_better"]
    found = only(folder.run("compare", "t.parquet", "--items", "--json", "--weight", "tokens"))
    assert found["gap"] == pytest.approx(np.average(new - old, weights=tokens))


def test_each_task_of_the_harness_has_its_own_comparison(folder):
    for arm, right in (("old", OLD), ("new", NEW)):
        samples(folder, arm, "arc_easy", [{"acc": float(s), "acc_norm": 1.0} for s in right])
        samples(folder, arm, "gsm8k", [{"exact_match": float(s)} for s in OLD[:300]])
    found = folder.run("compare", "old", "new", "--items", "--json").json()["comparisons"]
    assert [(c["task"], c["metric"], c["seeds"], c["gap"]) for c in found] == [
        ("arc_easy", "acc", 1000, pytest.approx(-0.018)),
        ("gsm8k", "exact_match", 300, 0),
    ]
    ended = folder.run("compare", "old", "new", "--items", "--json", "--metric", "acc_norm")
    assert only(ended)["gap"] == 0 and "gsm8k has no acc_norm" in ended.err


def test_the_harness_perplexity_is_that_of_the_whole_set(folder):
    words = np.random.default_rng(0).integers(5, 500, 60)
    for arm, loss in (("old", 2.0), ("new", 2.1)):
        rows = [{"word_perplexity": [-loss * n - 3, int(n)]} for n in words]
        samples(folder, arm, "wikitext", rows)
    found = only(folder.run("compare", "old", "new", "--items", "--json"))
    extra = 3 * 60 / words.sum()
    assert found["gap"] == pytest.approx(np.exp(2.1 + extra) - np.exp(2 + extra))
    assert found["verdict"] == "worse"


def test_one_id_for_two_documents_is_refused(folder):
    samples(folder, "old", "piqa", [{"acc": 1.0}] * 9)
    samples(folder, "new", "piqa", [{"acc": 1.0}] * 9, doc_hash="another")
    folder.run("compare", "old", "new", "--items").refused("another content")


def test_the_report_speaks_of_items(folder):
    assert folder.run(*arm_files(folder), "--out", "out").status == 0
    assert folder.comparison()["interval"] == INTERVAL
    assert "1000 paired test items" in (folder.folder / "out/report.html").read_text()


def test_a_confidence_is_not_taken_for_the_score(folder):
    for name, right in ("old", OLD), ("new", NEW):
        columns = {"label": 1, "pred": np.array(right, bool), "score": np.linspace(0.5, 1, 1000)}
        pd.DataFrame(columns).to_csv(folder.folder / f"{name}.csv", index_label="id")
    command = "compare", "old.csv", "new.csv", "--items", "--json"
    folder.run(*command).refused("may be the confidence")
    assert only(folder.run(*command, "--label-column", "label"))["interval"] == INTERVAL
