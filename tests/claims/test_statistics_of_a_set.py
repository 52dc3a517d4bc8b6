"""Scores of a whole set, against scikit-learn's and against figures worked out by hand."""

import json

import numpy as np
import pytest
from sklearn import metrics

from tests.runner.evaluations import FAR, SCRIPT, evaluate, set_up

RNG = np.random.default_rng(0)
TRUTH = RNG.choice(3, 150, p=[0.7, 0.2, 0.1])
CHANCES = [RNG.dirichlet(np.ones(3), 150) + skill * np.eye(3)[TRUTH] for skill in (0.6, 0.2)]
CHANCES = [own / own.sum(1, keepdims=True) for own in CHANCES]


def compared(folder, arms, *flags):
    for name, rows in zip(("old", "new"), arms, strict=True):
        folder.write(
            f"{name}.jsonl", "\n".join(json.dumps({"id": n} | row) for n, row in enumerate(rows))
        )
    ended = folder.run("compare", "--items", "old.jsonl", "new.jsonl", "--json", *flags)
    assert ended.status == 0, ended.err
    [found] = ended.json()["comparisons"]
    assert found["interval"][0] <= found["gap"] <= found["interval"][1]
    return [found[arm]["mean"] for arm in ("baseline_scores", "variant_scores")]


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("macro_f1", lambda p: metrics.f1_score(TRUTH, p.argmax(1), average="macro")),
        ("weighted_f1", lambda p: metrics.f1_score(TRUTH, p.argmax(1), average="weighted")),
        ("balanced_accuracy", lambda p: metrics.balanced_accuracy_score(TRUTH, p.argmax(1))),
        ("mcc", lambda p: metrics.matthews_corrcoef(TRUTH, p.argmax(1))),
        ("auc", lambda p: metrics.roc_auc_score(TRUTH, p, multi_class="ovr")),
    ],
)
def test_built_in_statistics(folder, name, oracle):
    arms = [
        [
            {"label": int(label), "prediction": int(row.argmax()), "probs": row.tolist()}
            for label, row in zip(TRUTH, own, strict=True)
        ]
        for own in CHANCES
    ]
    assert compared(folder, arms, f"--statistic={name}") == pytest.approx(
        list(map(oracle, CHANCES))
    )


def test_the_word_error_rate(folder):
    said = ["the cat sat", "the bat sat down", ""]  # no error, two, and three
    arms = [
        [{"reference": "the cat sat", "hypothesis": said[n]} for n in own]
        for own in ([0, 1] * 9, [1, 2] * 9)
    ]
    assert compared(folder, arms, "--statistic=wer") == pytest.approx([2 / 6, 5 / 6])


def test_a_function_of_ragged_items(folder):
    function = """
        def recall(items):
            found = sum(box["name"] in item["truth"] for item in items for box in item["boxes"])
            return found / sum(len(item["truth"]) for item in items)
        """
    folder.write("scoring.py", function)
    arms = [
        [
            {"truth": ["a", "b"], "boxes": [{"name": name} for name in "abc"[: n % most]]}
            for n in range(24)
        ]
        for most in (4, 2)
    ]
    assert compared(folder, arms, "--statistic=scoring.recall") == pytest.approx([5 / 8, 1 / 4])
    folder.run("compare", "--items", "old.jsonl", "new.jsonl", "--statistic=os.getcwd").refused(
        "a list with a dict"
    )
    folder.run("compare", "--items", "old.jsonl", "new.jsonl", "--statistic=macro").refused(
        "macro_f1"
    )


@pytest.mark.slow
def test_no_verdict_is_about_another_score(project):
    """This score is within a few percent of the items' mean, and is not that mean."""
    rest = """
print(f"squared: {(sum(right) / len(right)) ** 1.1:.5f}")
open("items.csv", "w").write("correct\\n" + "".join(f"{int(one)}\\n" for one in right))
"""
    set_up(project, SCRIPT + rest)
    project.write(
        "own.py",
        "def power(rows):\n    return (sum(r['correct'] for r in rows) / len(rows)) ** 1.1",
    )
    settings = FAR, "task.metric=squared", "task.direction=max", "task.items=items.csv"
    evaluate(project, *settings)
    plain = project.comparison()
    assert plain["unit"] == "test set" and "task.statistic" in str(plain["warnings"])
    evaluate(project, *settings, "task.statistic=own.power")
    c = project.comparison()
    assert (
        c["interval"]
        and c["metric"] == "squared"
        and c["gap"] == pytest.approx(plain["gap"], abs=2e-5)
    )
