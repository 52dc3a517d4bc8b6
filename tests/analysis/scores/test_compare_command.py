import csv
import io
import re

import numpy as np
import pytest
from scipy import stats

OLD = [0.913, 0.921, 0.908, 0.917, 0.925, 0.911]
NEW = [0.905, 0.916, 0.897, 0.913, 0.916, 0.904]
INTERVAL = tuple(stats.ttest_rel(NEW, OLD).confidence_interval())
LONG = "arm,seed,score\n" + "".join(
    f"{arm},{seed},{scores[seed]}\n"
    for arm, scores, order in (("baseline", OLD, range(6)), ("fused", NEW, (3, 1, 5, 0, 2, 4)))
    for seed in order
)
WIDE = "seed,baseline,fused\n" + "".join(f"{n},{OLD[n]},{NEW[n]}\n" for n in range(6))
SAVED = {
    "clean": str.encode,
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "quoted commas": lambda text: re.sub(r"0\.(\d+)", r'"0,\1"', text).encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "spaces": lambda text: text.replace(",", "   ").encode(),
    "bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "title": lambda text: f"Résultats, final\nExported,2026\n\n{text}".encode("cp1252"),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n").encode(),
    "percent": lambda text: re.sub(r"0\.(\d\d)(\d)", r"\1.\2 %", text).encode(),
    "full-width digits": lambda text: text.replace("0.9", "\uff10\uff0e\uff19").encode(),
    "upper case": lambda text: text.upper().encode(),
    "summary row": lambda text: f"{text}Mean,0.9,0.9\n".encode(),
    "index column": lambda text: "".join(
        f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(text.splitlines())
    ).encode(),
}


def compared(folder, content, *flags):
    (folder.folder / "t.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return folder.run("compare", "t.csv", "--json", *flags)


def only(ended):
    [comparison] = ended.json()["comparisons"]
    return comparison


@pytest.mark.parametrize("table", [LONG, WIDE], ids=["long", "wide"])
@pytest.mark.parametrize("form", SAVED)
def test_any_way_of_saving_gives_the_same_result(folder, table, form):
    found = only(compared(folder, SAVED[form](table)))
    assert (found["verdict"], found["paired"], found["seeds"]) == ("worse", True, 6)
    assert found["interval"] == pytest.approx(INTERVAL)


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        (LONG.replace("fused,3", "fused.,3"), [], ["row 8", "Is it 'fused'"]),
        (WIDE.replace("fused\n", "fused\nno.,mIoU,mIoU\n"), [], ["row 2", "mIoU"]),
        (LONG + "fused,3,0.9\n", [], ["seed 3 twice", "row 8", "row 14"]),
        (LONG.replace("0.908", "oom"), [], ["row 4", "oom"]),
        (WIDE.replace("0.908", "n/a"), [], ["row 4", "n/a"]),
        (LONG.replace("0.908", "90.8%"), [], ["percent"]),
        (LONG.replace("0.908", "0,908"), [], ["row 4", "4 cells"]),
        (LONG.replace("fused,3", "fused,"), [], ["row 8", "no seed"]),
        ("arm,seed,top1,top5\na,0,1,2\nb,0,1,2\n", [], ["top1, top5", "--metric"]),
        ('seed,a,b\n0,"1,234","1,250"\n', [], ["row 2", "decimals or thousands"]),
        (SAVED["percent"](LONG), ["--margin", "0.5"], ["0.5%"]),
        (LONG, ["--baseline", "basline"], ["Did you mean baseline"]),
        (LONG, ["--metric", "scor"], ["Did you mean score"]),
        (LONG, ["--margin", "-1"], ["margin"]),
        (LONG, ["--require", "equivalent"], ["--margin"]),
        (LONG, ["--pared"], ["Did you mean --paired"]),
        ("", [], ["no header"]),
        (b"PK\x03\x04", [], ["CSV"]),
    ],
)
def test_what_is_ambiguous_is_refused(folder, table, flags, words):
    compared(folder, table, *flags).refused(*words)


def test_rows_are_never_paired_by_position_unless_asked(folder):
    table = WIDE.replace("seed", "run")
    assert not only(compared(folder, table))["paired"]
    assert only(compared(folder, table, "--paired"))["interval"] == pytest.approx(INTERVAL)
    assert not only(compared(folder, WIDE, "--unpaired"))["paired"]


def test_a_loss_is_announced_as_lower_is_better(folder):
    ended = compared(folder, LONG.replace("score", "ValLoss"))
    assert only(ended)["verdict"] == "better" and only(ended)["gap"] < 0
    assert "lower is better" in ended.err
    assert (
        only(compared(folder, LONG.replace("score", "loss"), "--higher-is-better"))["verdict"]
        == "worse"
    )


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["equivalent", "--margin", "0.02"], 0),
        (["equivalent", "--margin", "0.005"], 1),
        (["not_worse", "--margin", "0.005"], 1),
        (["not_worse", "--margin", "0.005", "--lower-is-better"], 0),
    ],
)
def test_require(folder, flags, status):
    assert compared(folder, LONG, "--require", *flags).status == status


def test_a_seed_without_its_partner_passes_no_require(folder):
    ended = compared(
        folder, LONG + "baseline,6,0.9\n", "--require", "equivalent", "--margin", "0.02"
    )
    assert (ended.status, only(ended)["seeds"]) == (1, 6)


def test_tasks_are_never_pooled(folder):
    rows = LONG.splitlines()[1:]
    table = "task,arm,seed,score\n" + "".join(f"{task},{row}\n" for task in "ab" for row in rows)
    found = compared(folder, table).json()["comparisons"]
    assert [(c["task"], c["seeds"], c["confidence_level"]) for c in found] == [
        ("a", 6, 0.975),
        ("b", 6, 0.975),
    ]


def test_out_never_replaces_the_users_files(folder):
    folder.write("scores.csv", LONG)
    assert folder.run("compare", "scores.csv", "--out", ".").status == 0
    assert (folder.folder / "scores.csv").read_text() == LONG
    folder.write("mine/report.html", "mine")
    folder.run("compare", "scores.csv", "--out", "mine").refused("report.html")


@pytest.mark.parametrize("name", ["=1+1", "<script>alert(1)</script>", 'it\'s "a, b"', "变体 $x$"])
def test_names_stay_text(folder, name):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [["seed", "baseline", name, "other"], *zip(range(6), OLD, NEW, NEW, strict=True)]
    )
    assert compared(folder, buffer.getvalue(), "--out", "out").status == 0
    assert "<script" not in (folder.folder / "out/report.html").read_text()
    assert "<script" not in (folder.folder / "out/summary.md").read_text().split("```")[0]
    assert not any(row["variant"].startswith("=") for row in folder.rows())
    again = folder.run("compare", "out/scores.csv", "--json").json()["comparisons"][0]
    assert (again["variant"], again["gap"]) == (name, pytest.approx(np.mean(NEW) - np.mean(OLD)))


def test_published_answers(folder, shared):
    def read(name, *flags):
        return folder.run("compare", str(shared / "scores" / name), "--json", *flags).json()[
            "comparisons"
        ]

    [sleep] = read("student_sleep.csv", "--paired", "--baseline", "drug2")
    assert sleep["interval"] == pytest.approx([-2.4598858, -0.7001142])
    assert sleep["pvalue"] == pytest.approx(0.002833, abs=1e-6)
    [kernel] = read("nanogpt_fused_kernel.csv", "--metric", "val_loss")
    assert kernel["interval"] == pytest.approx([-0.00139, 0.00125], abs=1e-5)
    assert (round(kernel["pvalue"], 2), kernel["paired"]) == (0.91, False)
    for worse, better in (("PPO", "SAC"), ("TRPO", "PPO"), ("DDPG", "TRPO")):
        [agents] = read("adastop_walker.csv", "--baseline", worse, "--variant", better)
        assert agents["gap"] > 0


def test_epochs_are_not_runs(folder):
    rows = "".join(f"{arm},0,{epoch},0.9{epoch}\n" for arm in "ab" for epoch in range(9))
    compared(folder, f"arm,run,epoch,accuracy\n{rows}").refused("a row for each epoch")


def test_rounding_that_hides_the_margin_passes_no_require(folder):
    table = "seed,a,b\n" + "".join(f"{seed},0.93,0.93\n" for seed in range(20))
    assert compared(folder, table, "--require", "equivalent", "--margin", "0.001").status == 1
    assert compared(folder, table, "--require", "equivalent", "--margin", "0.02").status == 0


def test_a_variant_that_is_absent_from_a_data_set_passes_no_require(folder):
    rows = "".join(f"a,{row}\n" for row in LONG.splitlines()[1:]) + "b,baseline,0,0.5\n"
    ended = compared(
        folder, f"dataset,arm,seed,score\n{rows}", "--require", "equivalent", "--margin", "1"
    )
    assert ended.status == 1 and "fused has no scores at all for b" in ended.err
