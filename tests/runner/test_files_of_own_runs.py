"""A file that one of a trial's own runs writes is no edit by the user, whenever it is noticed."""

import os
import time
from pathlib import Path

import pytest

from runner.cache.fingerprints import FileHashes, file_fingerprint
from runner.cache.keys import Identity
from runner.cache.reads import Reads
from runner.cache.run_folder import RunFolder, append_line
from runner.cache.written import Writer, WrittenFiles
from runner.config.plan import plan_for
from runner.execution.requests import CheckedArm
from runner.store.results import Result, Results, Status
from runner.tasks.interface import ContaminatedError
from runner.trial.pairs import CheckedPair
from runner.trial.runs import RunTable

NOT_FOUND = [Reads(files={"best.pt": None}), Reads(paths={"best.pt": "no file"})]


def new_table(trial="t"):
    plan, results = plan_for(["variant=reseed"]), Path(".seedtrial").absolute()
    identities = (Identity(task="t", variant=name, config={}, environment={}) for name in "ab")
    arms = [CheckedArm(*both, None, {}, None) for both in zip(plan.arms, identities, strict=True)]
    pairs = [CheckedPair(plan.pairs[0], *arms)]
    return RunTable(pairs, plan.seeds, Results(results), trial, FileHashes(results))


@pytest.fixture
def table(folder):
    return new_table()


def end_run(table, reads, seed=0):
    own = {"identity": table.pairs[0].variant.identity, "trial": "t", "attempt": "a"}
    result = Result(
        status=Status.FINISHED, seed=seed, started=time.time(), wall_seconds=0, reads=reads, **own
    )
    table.stored.save(result)
    table.add(result)


def another_run(table):
    written = WrittenFiles(table.stored.root, RunFolder(Path("run")), Writer("a, seed 0"), ())
    written.open()
    return written


def write_in_a_run(table, name="best.pt", *, computed=True):
    line = [os.path.realpath(name), time.time_ns(), "tensors", computed]
    append_line(another_run(table).path, line)
    Path(name).write_text("new")


def kept(table):
    table.discard_stale({})
    return len(table.results), table.edited


@pytest.mark.parametrize("reads", NOT_FOUND)
@pytest.mark.parametrize("written_first", [True, False])
def test_a_file_that_one_run_lacked_and_the_next_wrote(table, reads, written_first):
    steps = [lambda: end_run(table, reads), lambda: write_in_a_run(table)]
    for step in steps[:: -1 if written_first else 1]:
        step()
        assert not table.edited
    assert kept(table) == (1, set())
    resumed, later = new_table(), new_table("later")
    assert not list(resumed.reuse(fresh=False)) and len(resumed.results) == 1
    assert "best.pt changed" in next(later.reuse(fresh=False)) and not later.results


def test_one_that_native_code_writes_is_known_when_its_run_ends(table):
    going = another_run(table)
    Path("best.pt").write_text("new")
    end_run(table, NOT_FOUND[0])
    assert not table.edited
    going.close(["best.pt"])
    assert kept(table) == (1, set())


def test_data_that_one_run_lacked_a_second_prepared_and_a_third_read(table):
    end_run(table, NOT_FOUND[0])
    write_in_a_run(table, computed=False)
    end_run(table, Reads(files={"best.pt": file_fingerprint("best.pt")}), seed=1)
    assert not table.edited and kept(table) == (2, set())


@pytest.mark.parametrize("reads", NOT_FOUND)
def test_a_file_that_the_user_adds_is_an_edit(table, reads):
    end_run(table, reads)
    write_in_a_run(table, "other.pt")
    Path("best.pt").write_text("new")
    assert kept(table) == (0, {"best.pt"})


def test_code_is_an_edit_whoever_writes_it(table):
    end_run(table, Reads(files={"ops.py": None}))
    write_in_a_run(table, "ops.py")
    assert kept(table) == (0, {"ops.py"})


@pytest.mark.parametrize("written_first", [True, False])
def test_an_old_checkpoint_that_one_run_loaded_and_the_next_replaced(table, written_first):
    Path("best.pt").write_text("old")
    reads = Reads(files={"best.pt": file_fingerprint("best.pt")})
    steps = [lambda: end_run(table, reads), lambda: write_in_a_run(table)]
    with pytest.raises(ContaminatedError, match=r"best\.pt, and then another run computed"):
        for step in steps[:: -1 if written_first else 1]:
            step()
        kept(table)
