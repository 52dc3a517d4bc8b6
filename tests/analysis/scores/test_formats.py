"""One table of runs, in each format and encoding."""

import io
import json

import pandas as pd
import pytest

from tests.analysis.scores.test_compare_command import INTERVAL, LONG, NEW, OLD, WIDE, only

RUNS = pd.read_csv(io.StringIO(LONG))
BY_SEED = {"baseline": dict(enumerate(OLD)), "fused": dict(reversed(list(enumerate(NEW))))}
NESTED = [
    {"config": {"arm": arm, "seed": seed}, "summary": {"score": score}}
    for arm, seed, score in RUNS.itertuples(index=False)
]
WRITERS = {
    "records.json": lambda path: RUNS.to_json(path, orient="records"),
    "columns.json": lambda path: RUNS.to_json(path),
    "rows.json": lambda path: RUNS.to_json(path, orient="index"),
    "split.json": lambda path: RUNS.to_json(path, orient="split"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"date": "today", "runs": NESTED})),
    "lines.jsonl": lambda path: RUNS.to_json(path, orient="records", lines=True),
    "runs.parquet": RUNS.to_parquet,
    "indexed.parquet": RUNS.set_index(["arm", "seed"]).to_parquet,
    "runs.xlsx": lambda path: RUNS.to_excel(path, startrow=2, startcol=1, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_result(folder, name):
    WRITERS[name](folder.folder / name)
    found = only(folder.run("compare", name, "--json"))
    assert (found["variant"], found["paired"]) == ("fused", True)
    assert found["interval"] == pytest.approx(INTERVAL)


def test_scores_by_number_are_paired_on_request(folder):
    folder.write("t.json", json.dumps(BY_SEED))
    assert not only(folder.run("compare", "t.json", "--json"))["paired"]
    found = only(folder.run("compare", "t.json", "--json", "--paired"))
    assert found["interval"] == pytest.approx(INTERVAL)


def test_a_workbook_with_two_tables_needs_a_sheet(folder):
    with pd.ExcelWriter(folder.folder / "t.xlsx") as book:
        RUNS.assign(score=0.5).to_excel(book, sheet_name="old", index=False)
        RUNS.to_excel(book, sheet_name="new", index=False)
    folder.run("compare", "t.xlsx").refused("old, new", "--sheet")
    found = only(folder.run("compare", "t.xlsx", "--json", "--sheet", "new"))
    assert found["interval"] == pytest.approx(INTERVAL)


@pytest.mark.parametrize("name", ["fused", "fusé", "größer – 2×", "naïve (µs)"])  # noqa: RUF001
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", ""),
        ("utf-8", "\ufeff"),
        ("utf-16-le", ""),
        ("utf-16-le", "\ufeff"),
        ("utf-16-be", ""),
        ("utf-16-be", "\ufeff"),
        ("utf-32-le", "\ufeff"),
        ("utf-32-be", "\ufeff"),
        ("cp1252", ""),
    ],
)
def test_each_encoding(folder, encoding, mark, name):
    for table in (LONG, WIDE):
        (folder.folder / "t.csv").write_bytes(
            (mark + table.replace("fused", name)).encode(encoding)
        )
        found = only(folder.run("compare", "t.csv", "--json"))
        assert (found["variant"], found["interval"]) == (name, pytest.approx(INTERVAL))


@pytest.mark.parametrize(
    ("name", "words"),
    [("t.json", "line 1"), ("t.jsonl", "line 1"), ("t.parquet", "Parquet"), ("t.xlsx", "workbook")],
)
def test_a_damaged_file_is_named(folder, name, words):
    folder.write(name, '{"arm": ')
    folder.run("compare", name).refused(name, words)
