"""`evaluate`, against figures that are worked out here from both models' logits."""

import math
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

import runner
from tests.project import QUICK, ROOT
from tests.runner.evaluations import CLOSE, FAR, SCRIPT, F, evaluate, set_up

slow = pytest.mark.slow
LOOP = "for batch, labels in DataLoader(TensorDataset(x, y), 50):"


def test_the_figures_and_the_verdict_from_top1(project):
    old, new, y = set_up(project)
    ended = evaluate(project, FAR, "task.items=top1", "margin=0.01", "max_changed=0.01", status=1)
    c, changed = project.comparison(), int((old.argmax(1) != new.argmax(1)).sum())
    assert (c["unit"], c["seeds"], c["predictions_changed"]) == ("test item", 600, changed / 600)
    right = [(logits.argmax(1) == y).tolist() for logits in (old, new)]
    assert [c[arm]["mean"] for arm in ("baseline_scores", "variant_scores")] == [
        sum(own) / 600 for own in right
    ]
    kl = torch.nn.functional.kl_div(new.log_softmax(1), old.softmax(1), reduction="batchmean")
    assert c["output_error"] == pytest.approx(
        {
            "largest": (new - old).abs().max().item(),
            "relative": float((new - old).norm() / old.norm()),
            "kl": float(kl),
        },
        rel=1e-4,
    )
    with_labels = runner.compare(*right, items=True, margin=0.01).interval
    assert c["interval"][0] <= with_labels[0] and with_labels[1] <= c["interval"][1]
    moved = (new - old).abs().amax(1) * (old.argmax(1) != new.argmax(1))
    assert c["outputs"]["worst"][0]["item"] == str(int(moved.argmax()))
    layers = {layer["name"]: layer["relative"] for layer in c["outputs"]["layers"]}
    assert layers["0"] == 0 < layers["1"]
    assert project.counts() == (2, 0)  # its initial weights and its loader's seed are no draws
    assert "max_changed=0.01 is not met" in ended.out and "seedtrial blame" in ended.err
    page = (project.folder / "out/report.html").read_text()
    headings = [
        page.index(f"<h3>{h}") for h in ("Changed pred", "Error by layer", "The items that")
    ]
    assert page.index('class="answer"') < headings[0] and headings == sorted(headings)
    with closing(sqlite3.connect(project.folder / "mlflow.db")) as store:
        logged = dict(store.execute("SELECT key, value FROM metrics"))
    assert logged["predictions_changed"] == changed / 600 and logged["output_error_kl"] > 0


def test_without_items_the_verdict_is_for_the_test_set(project):
    set_up(project)
    ended = evaluate(project, CLOSE, "margin=0.01", "require=equivalent")
    c = project.comparison()
    assert (c["verdict"], c["unit"], c["interval"]) == ("equivalent", "test set", None)
    assert "this test set alone" in c["sentence"] and "task.items=top1" in " ".join(c["notes"])
    assert "is met. That is for this test set alone" in ended.out


@slow
def test_variants_share_a_baseline_and_results_are_reused_until_an_edit(project):
    set_up(project)
    for name in ("tanh", "relu", "same"):
        project.write(
            f"conf/variant/{name}.yaml", f"rewrites: [{{function: {F}.gelu, with: ops.{name}}}]"
        )
    settings = "--config-dir=conf", "task.inputs=data.pt", "margin=0.01"
    evaluate(project, *settings, "variant=tanh,relu")
    assert project.counts() == (3, 0)
    evaluate(project, *settings, "variant=relu,same")
    assert project.counts() == (1, 2)
    assert "outputs are equal" in " ".join(project.verdict()["comparisons"][1]["notes"])
    evaluate(project, *settings, "variant=relu", "task.items=top1")
    assert project.counts() == (1, 1) and project.comparison()["unit"] == "test item"
    for record in project.folder.glob(".seedtrial/results/*/*/*/model_outputs/*"):
        record.write_bytes(record.read_bytes()[:5000])
    evaluate(project, *settings, "variant=tanh", "task.items=top1")
    assert project.counts() == (2, 0)
    project.edit("fixed.py", "/ 3", "/ 2")
    evaluate(project, *settings, "variant=relu")
    assert project.counts() == (2, 0)
    assert len(list(project.folder.glob(".seedtrial/results/*/*/*/model_outputs"))) == 1


@slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LOOP, f"[model(torch.ones(9, 8) * n).shape for n in range(5)]\n    {LOOP}"),
        (LOOP, f"model(x[:50]).sum().item()\n    {LOOP}"),
        (LOOP, "for batch, labels in [*DataLoader(TensorDataset(x, y), 50)] * 3:"),
        (", 50):", ", 50, shuffle=True):"),
        (", 50):", ", 7, shuffle=True, generator=(g := torch.Generator()).manual_seed(g.seed())):"),
        (", 50):", ", 50, num_workers=1):"),
        ("model(batch).argmax(1)", "torch.tensor(model(batch).numpy().argmax(1))"),
        ("model(batch)", "model.forward(batch)"),
        ("{sum(right) / len(right):.5f}", "{100 * sum(right) / len(right):.2f}%"),
        ("{sum(right) / len(right):.5f}", "{sum(right)}/{len(right)}"),
    ],
)
def test_items_are_counted_once_however_the_script_meets_them(project, old, new):
    assert old in SCRIPT
    script = SCRIPT.replace(old, new).replace("net()", "net(Net)")
    own = (
        "class Net(nn.Sequential):\n    def forward(self, x):\n        return super().forward(x)\n"
    )
    before, after, _ = set_up(project, script.replace("model, (x", own + "model, (x"))
    axis = ["task.class_axis=1"] if "numpy" in new else []
    evaluate(project, FAR, "task.items=top1", "task.metric=accuracy", "margin=0.01", *axis)
    c = project.comparison()
    assert c["seeds"] == 600 and c["interval"]
    assert c["outputs"]["counts"][0] == [600, int((before.argmax(1) != after.argmax(1)).sum())]
    assert c["output_error"]["largest"] == pytest.approx(
        (after - before).abs().max().item(), rel=1e-4
    )
    assert project.counts() == (2 + ("shuffle" in new), 0) and "withheld" not in c["guards"]


@slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (":.5f", ":.1f", "too coarse"),
        ("len(right):", "(len(right) + 7):", "cannot both be shares"),
        ("print(", "print('val accuracy: 0.5', end=' test ')\nprint(", "several sets"),
        ("net(),", "nn.Sequential(net(), nn.Unflatten(1, (1, 3))),", "tokens or pixels"),
    ],
)
def test_top1_is_refused_where_it_would_mislead(project, old, new, words):
    script = SCRIPT.replace(old, new)
    if "Unflatten" in new:
        script = script.replace("batch).argmax(1)", "batch).argmax(2)[:, 0]").replace(
            "nn.Unflatten(1, (1, 3))", "nn.Linear(3, 6), nn.Unflatten(1, (2, 3))"
        )
    set_up(project, script)
    metric = "task.metric=test accuracy" if "sets" in words else "task.metric=accuracy"
    evaluate(project, FAR, "task.items=top1", metric, "margin=0.01", status=2).refused(words)


@slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("right = []", "right = []; model.train()"),
        (
            ", 50):",
            ", 50, num_workers=1, collate_fn=lambda rows: "
            "[x[torch.randperm(600)[:50]], torch.stack([row[1] for row in rows])]):",
        ),
        ("right = []", "right = []; torch.manual_seed(0); model.train()"),
        ("right = []", "right = []; model[5] = nn.Linear(16, 3)"),
        ("model(batch)", "model(batch + torch.randn_like(batch))"),
        ("model(batch).argmax(1)", "model(batch).softmax(1).multinomial(1)[:, 0]"),
        (
            "right = []",
            "right = []; import numpy; x += "
            "torch.tensor(numpy.random.default_rng().random(x.shape))",
        ),
    ],
)
def test_the_verdict_is_withheld_if_another_seed_moves_the_score(project, old, new):
    set_up(project, SCRIPT.replace(old, new))
    evaluate(project, CLOSE, "margin=0.01", "require=not_worse", status=1)
    c = project.comparison()
    assert c["verdict"] == "inconclusive" and "withheld" in c["guards"]
    assert "on another seed the baseline scored" in c["sentence"]


@slow
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("items.csv", "'id,correct\\n' + ''.join(f'i{n},{int(right[n])}\\n' for n in order)"),
        (
            "items.jsonl",
            "''.join(json.dumps({'id': n, 'correct': right[n]}) + '\\n' for n in order)",
        ),
        ("items.json", "json.dumps(right)"),
        ("items.json", "json.dumps({f'i{n}': int(right[n]) for n in order})"),
        ("items.txt", "''.join(f'{int(one)}\\n' for one in right)"),
        ("items.csv", "'correct\\n' + ''.join(f'{one}\\n' for one in right)"),
    ],
)
def test_a_file_of_scores_by_item(project, name, written):
    order = "order = sorted(range(600), key=lambda n: right[n])\n"
    old, new, y = set_up(project, f"{SCRIPT}{order}open({name!r}, 'w').write({written})\n")
    evaluate(project, FAR, f"task.items={name}", "margin=0.01")
    expected = runner.compare(*((own.argmax(1) == y).tolist() for own in (old, new)), items=True)
    assert project.comparison()["interval"] == pytest.approx(expected.interval)
    project.write("ev.py", SCRIPT)
    evaluate(project, FAR, f"task.items={name}", status=2).refused("wrote no file")


def test_a_function_returns_its_items_and_a_perplexity_gets_an_interval(project):
    old, new, y = set_up(project)
    project.write(
        "mine.py",
        """
        from fixed import *
        @torch.no_grad()
        def score():
            x, y = torch.load("data.pt")
            loss, tokens = F.cross_entropy(net()(x), y, reduction="none"), y + 1
            mean = (loss * tokens).sum() / tokens.sum()
            return {"perplexity": mean.exp(), "loss": loss, "tokens": tokens}
        """,
    )
    evaluate(project, FAR, "task=function", "task.train=mine.score", "margin=0.5", command=())
    losses = [torch.nn.functional.cross_entropy(own, y, reduction="none") for own in (old, new)]
    of_loss = runner.compare(*losses, items=True, weights=y + 1, metric="loss")
    c, start = project.comparison(), math.exp(of_loss.baseline_scores.mean)
    assert c["baseline_scores"]["mean"] == pytest.approx(start) and c["lower_is_better"]
    assert c["interval"] == pytest.approx(
        [start * math.expm1(end) for end in of_loss.interval], 1e-3
    )
    assert (c["verdict"], c["margin"], c["metric"]) == ("equivalent", 0.5, "perplexity")


@slow
@pytest.mark.parametrize(
    ("forward", "use", "predictions"),
    [
        ("{'a': [z, {'logits': z}], 'n': 3}", "out['a'][1]['logits'].numpy().mean()", 600),
        ("(z.repeat(1, 2), z)", "out[1].max(1).values.mean()", 600),
        ("z.view(-1, 4, 3)", "out.argmax(-1).float().mean()", 600),
        ("z.view(-1, 2, 2, 3).movedim(3, 1)", "out.argmax(1).float().mean()", 600),
        ("z.view(-1, 4, 3).mT", "F.cross_entropy(out, y.view(-1, 4))", 600),
        ("z[:, :1]", "(out.sigmoid() > 0.5).float().mean()", 600),
        ("z", "F.mse_loss(out, torch.ones(3).expand_as(out))", None),
        ("z", "out.numpy().mean()", None),
        ("{'logits': z}", "out['logits'][:, :2].argmax(1).float().mean()", None),
        ("{'logits': z}", "out['logits'].softmax(1).view(-1, 4, 3).mean(1).argmax(1).sum()", None),
        ("{'embedding': z}", "out['embedding'].mean()", None),
    ],
)
def test_predictions_are_read_as_the_script_reads_them(project, forward, use, predictions):
    script = f"""
        from fixed import *
        class Net(nn.Sequential):
            def forward(self, x):
                z = super().forward(x.view(-1, 8))
                return {forward}
        x, y = torch.load("data.pt")
        with torch.no_grad():
            out = net(Net)(x.view(-1, 4, 8) if "view" in {forward!r} else x)
            print("loss:", float({use}))
        """
    old, new, _ = set_up(project, script)
    evaluate(project, FAR, "max_changed=0.9", status=int(predictions is None))
    changed = (
        (old[:, 0] > 0) != (new[:, 0] > 0) if ":1" in forward else old.argmax(1) != new.argmax(1)
    )
    assert project.comparison()["predictions_changed"] == (predictions and int(changed.sum()) / 600)


@slow
@pytest.mark.parametrize(
    ("prediction", "known"),
    [
        ("model(batch)[1].numpy().argmax(1)", True),
        ("model(batch)[0].sigmoid().numpy().argmax(1)", False),
        ("((model(batch)[1] + model(batch * 2)[1]) / 2).argmax(1)", False),
        ("(model(batch)[1].numpy() - [0, 0, 99]).argmax(1)", False),
    ],
)
def test_predictions_that_were_not_seen_are_bounded_or_unknown(project, prediction, known):
    head = "z + torch.tensor([0, 0, 99])" if "99" in prediction else "z"
    own = f"""
class Net(nn.Sequential):
    def forward(self, x):
        z = super().forward(x)
        return x, {head}
model, (x"""
    script = SCRIPT.replace("model, (x", own).replace("net()", "net(Net)")
    old, new, _ = set_up(
        project, script.replace("model(batch).argmax(1)", f"torch.as_tensor({prediction})")
    )
    evaluate(project, FAR, "max_changed=0.9", status=int(not known))
    changed = int((old.argmax(1) != new.argmax(1)).sum()) / 600
    c = project.comparison()
    assert c["predictions_changed"] is None
    assert (
        not known
        or c["outputs"]["changed"] / 600 == changed < c["outputs"]["may_have_changed"] / 600
    )


@slow
def test_outputs_that_are_not_finite_are_worse_and_a_script_needs_no_score(project):
    set_up(project)
    evaluate(project, f"--swap={F}.gelu=ops.nan", "margin=0.5", "task.items=top1")
    assert project.comparison()["verdict"] == "worse"
    project.edit("ev.py", "print(", "(")
    evaluate(project, FAR, "margin=0.5", "require=not_worse", status=1)
    c = project.comparison()
    assert c["gap"] is None and c["predictions_changed"] > 0


@slow
def test_what_an_evaluation_refuses(project):
    set_up(project)
    evaluate(project, f"--swap={F}.silu=ops.relu", status=2).refused("never fires")
    project.write("conf/variant/idle.yaml", "args: --unused")
    evaluate(project, "--config-dir=conf", "variant=idle", status=2).refused("had no effect")
    evaluate(project, FAR, command=(), status=2).refused("Name the trained model")
    for setting in ("task.items=top1", "max_changed=0.1"):
        project.run(FAR, setting, "--", "python", "ev.py").refused("seedtrial evaluate")
    step = "model(x).sum().backward(); torch.optim.SGD(model.parameters(), 0.1).step()\n"
    project.edit("ev.py", "right = []", step + "right = []")
    evaluate(project, FAR, status=2).refused("The code trains its model")


@slow
def test_arms_with_other_inputs_or_in_other_processes(project):
    old, new, _ = set_up(project, SCRIPT.replace("model(batch)", "model(batch * len(sys.argv))"))
    project.write("conf/variant/scaled.yaml", "args: twice")
    evaluate(project, "--config-dir=conf", "variant=scaled", "margin=0.01", "task.items=top1")
    assert "matched by their order" in " ".join(project.comparison()["notes"])
    ranks = "import os; rank = int(os.environ['RANK']); x, y = x[rank::2], y[rank::2]\nright = []"
    project.write("ev.py", SCRIPT.replace("right = []", ranks))
    evaluate(project, FAR, command=("torchrun", "--nproc_per_node=2", "ev.py"))
    changed = int((old.argmax(1) != new.argmax(1)).sum())
    assert project.comparison()["predictions_changed"] == changed / 600


@slow
@pytest.mark.parametrize("case", ["deterministic_eval", "shuffled_eval"])
def test_a_trial_of_a_script_that_trains_nothing_becomes_an_evaluation(project, case):
    shutil.copytree(ROOT / "tests/runner/cases" / case, ".", dirs_exist_ok=True)
    settings = "--config-dir=conf", "task=script", "task.path=ev.py", "variant=v", "seed=range(5)"
    ended = project.trial(*settings, "margin=0.005")
    c = project.comparison()
    assert "trains nothing" in ended.err and c["unit"] == "test set" and not c["beyond_noise"]
    assert c["predictions_changed"] == 6 / 200 and "is real" not in c["sentence"]


@slow
def test_our_loop_with_given_weights(project):
    project.trial("variant=chained_interp", "apply=inference", "seed=0", *QUICK)
    [weights] = project.folder.glob(".seedtrial/results/*/*/*/weights.pt")
    trained = project.comparison()["predictions_changed"]
    evaluate(project, "variant=chained_interp,bfloat16", f"weights={weights}", *QUICK, command=())
    c, cast = project.verdict()["comparisons"]
    assert (c["unit"], c["predictions_changed"]) == ("test item", trained)
    assert c["output_error"]["relative"] > 0 and 0 < cast["output_error"]["relative"] < 0.1
    found = project.run("blame", "--json", "variant=compiler_port", f"weights={weights}", *QUICK)
    assert "interpolate" in found.json()["sites"][0]["rewrite"]
