"""Two commands side by side: their ends, their files and ports, the report, and the trial."""

import socket

import pytest

from runner.analysis.numerics.steps import Agreement, Ledger, Stage
from runner.execution import lockstep
from tests.lockstep.scripts import TRAIN, compared, is_harmless, places, write
from tests.runner.test_commands import git

slow = pytest.mark.slow
SCORE = "task.metric=val_loss"


def test_the_ledger_stays_small_and_keeps_a_single_step_that_differs():
    ledger = Ledger()
    for step in range(5000):
        ledger.agree(step, Stage.BATCH, 1e-7 * (step == 777))
    marked = [
        n for n, c in enumerate(ledger.columns) if c.stages[Stage.BATCH] is Agreement.ROUNDING
    ]
    assert len(ledger.columns) <= 400 and marked == [777 // ledger.steps_a_column]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--against-command", "python 'a.py", *TRAIN), "cannot be split"),
        (("--against-command", "cd old && python a.py", *TRAIN), "sh -c"),
        (("--against-command", "python a.py"), "after --"),
        (("--against-command", "python train.py", *TRAIN), "changes nothing"),
        (("--extra-args", "", *TRAIN), "is empty"),
        (("--extra-args", "--amp", "variant=chained_interp", *TRAIN), "Give one"),
        (("diff", "--steps", "0", "--extra-args", "--amp", *TRAIN), "neither a number"),
    ],
)
def test_bad_flags(folder, arguments, words):
    folder.run(*arguments).refused(words)


@slow
def test_an_arm_that_crashes_hangs_is_killed_or_ends_early(project, monkeypatch):
    endings = """
        if step == 3:
            assert not on("crash"), "a fault of its own"
            time.sleep(600 * on("hang"))
            on("kill") and os.kill(os.getpid(), signal.SIGKILL)
            on("leave") and sys.exit()
        """
    write(project, each_step=endings)
    monkeypatch.setattr(lockstep, "IDLE_SECONDS", 3)
    crash, hang, kill, leave = compared(project, "crash", "hang", "kill", "leave", status=3)
    for found, how in ((crash, "crashed"), (hang, "hangs"), (kill, "was killed")):
        assert not found["differences"] and f"since the variant {how}" in found["unseen"][0]
    assert places(leave) == [(3, "batch")] and "variant ends after 2 steps" in leave["cause"]
    ended = project.run("diff", "--against-command", "python train.py crash", *TRAIN)
    assert ended.status == 3 and "the baseline crashed" in ended.out and "of its own" in ended.err
    assert not project.processes()


@slow
def test_arms_with_one_folder_and_one_port(project):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    write(
        project,
        before=f"""
        torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=0, world_size=1)
        os.mkdir("run")
        """,
        each_step="torch.save(net.state_dict(), 'best.pt') if step == 3 else None",
        after="net.load_state_dict(torch.load('best.pt')), torch.save(1, 'linked/last.pt')",
    )
    last = project.folder.parent / "elsewhere/last.pt"
    last.parent.mkdir(), last.write_text("precious")
    (project.folder / "linked").symlink_to(last.parent)
    best = project.write("best.pt", "precious")
    [found] = compared(project, "nothing", flags=["--require=identical"])
    assert is_harmless(found) and best.read_text() == last.read_text() == "precious"
    assert not (project.folder / "run").exists()


@slow
@pytest.mark.extras("mlflow")
def test_the_report_and_the_packages(project):
    write(
        project,
        before="sys.path.insert(0, sys.argv[1]); import scaling; print('chatter')",
        each_step="inputs = inputs * scaling.FACTOR",
    )
    for version in (1, 2):
        project.write(f"<b>{version}/scaling.py", f"__version__, FACTOR = '{version}.0', {version}")
    own_file = project.write("out/error.png", "the user's")
    ended = project.run(
        "diff", "out=out", "--against-command", "python train.py '<b>1'", *TRAIN, "<b>2"
    )
    assert own_file.read_text() == "the user's"
    assert "times 2" in ended.out and "scaling 2.0 against 1.0" in ended.out
    assert "chatter" not in ended.out + ended.err
    assert "chatter" in (project.folder / "out/variant.log").read_text()
    page = (project.folder / "out/report.html").read_text()
    assert page.count("<img") == 2 and "<b>" not in page and "&lt;b&gt;2" in page
    assert project.logged() == [
        ("diff, different: new_command against baseline on train.py", "FINISHED")
    ]
    project.write("mine/report.html", "precious")
    project.run("diff", "out=mine", "--extra-args=a", *TRAIN).refused("would be replaced")


@slow
@pytest.mark.extras("diff")
def test_a_trial_gives_the_first_difference_and_checks_the_items(project):
    write(project, name="old.py")
    write(project, each_step="inputs = inputs + 1", after="x[96:], y[96:] = x[:16], y[:16]")
    ended = project.trial("--against-command", "python old.py", SCORE, "seed=0,1", *TRAIN)
    assert "First difference: Step 1, batch" in ended.out and "plus 1" in ended.out
    assert project.comparison()["diff"]["differences"][0]["stage"] == "batch"
    assert "different items" in project.comparison()["sentence"]


@slow
def test_a_refactor_that_ran_is_equivalent_and_one_that_did_not_is_refused(project):
    write(project, before="def unused():\n    return 1")
    git("init", "-q", "-b", "main"), git("add", "train.py"), git("commit", "-qm", "first")
    project.edit("train.py", "return 1", "return 2")
    trial = "--against=main", SCORE, "margin=0.01", "require=equivalent", *TRAIN
    project.trial(*trial, status=2).refused("had no effect")
    project.edit("train.py", "def unused", "if on('fast'):\n    x = x.half().float()\ndef unused")
    project.trial(*trial, status=2).refused("had no effect")
    project.edit("train.py", "rows", "indices")
    project.trial(*trial)
    assert "not seen to run (train.py:" in project.comparison()["sentence"]
    assert (project.comparison()["verdict"], project.comparison()["seeds"]) == ("equivalent", 2)
    assert project.counts() == (4, 0)
    project.write(
        "eval.py",
        "import torch\ntorch.manual_seed(0)\n"
        "print('val_loss:', torch.nn.Linear(2, 1)(torch.ones(3, 2)).sum().item())",
    )
    project.write("new.py", (project.folder / "eval.py").read_text().replace("3, 2", "(3, 2)"))
    project.trial(
        SCORE,
        "--against-command=python eval.py",
        "apply=evaluation",
        "margin=0.01",
        "--",
        "python",
        "new.py",
    )
    assert project.comparison()["verdict"] == "equivalent"


@slow
def test_compiling_stays_on_where_it_is_the_change(project):
    before = """
        def doubling(graph, _):
            return lambda *inputs: [2 * output for output in graph(*inputs)]
        net = torch.compile(net, backend=doubling) if on("compile") else net
        """
    write(project, before=before)
    [found] = compared(project, "compile", flags=["--steps=1"])
    assert places(found)[0] == (1, "forward")
    ended = project.trial("--extra-args=compile", SCORE, "seed=0", *TRAIN)
    assert "task.compile=true" in ended.err and project.comparison()["gap"] != 0


@slow
def test_a_forgotten_seed_or_a_bug_in_the_scoring_does_not_pass_as_identical(project):
    seeded = "torch.manual_seed(0) if on('seeded') else None"
    write(project, before=seeded, after="print('accuracy:', 0.5 + 0.25 * on('bug'), 'lr:', 1)")
    flags = ("--require", "identical")
    [unseeded] = compared(project, "seeded", flags=flags, status=1)
    assert "the baseline's own random numbers" in unseeded["unseen"][0]
    bug, same = compared(project, "bug", "nothing", flags=flags, status=1)
    assert bug["class"] == "different" and "0.75 against the baseline's 0.5" in bug["cause"]
    assert "task.metric=accuracy" in bug["next_steps"][0]["command"]
    assert same["class"] == "identical" and "Neither run calls" in same["provisos"][0]
