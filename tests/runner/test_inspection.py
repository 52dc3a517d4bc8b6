"""`diff` and `ops` from the command line."""

import subprocess
import sys

import pytest
import torch

from runner.analysis.numerics.difference import EQUAL
from runner.inspection.questions import BlameQuestion, DiffOptions, DiffQuestion, OpsQuestion
from runner.inspection.variant_diff import on_rank_0
from runner.instrument.model_calls import ModelCall, Sample
from runner.rewriting.rewrite_settings import parse_rewrite
from tests.project import QUICK, ROOT, TINY

PAIRS = ROOT / "tests/analysis/numerics/pairs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ("variant=chained_interp", "different", "blur"),
        ("variant=matmul_interp", "rounding", ""),
        ("variant=manual_linear", "rounding", ""),
        ("variant=batchnorm_divide", "rounding", ""),
        ("variant=batchnorm_reciprocal task=video", "rounding", ""),
        ("variant=batchnorm_reciprocal baseline=batchnorm_divide", "rounding", ""),
        ("variant=batchnorm_invstd_as_var", "different", "buffer running_var"),
        ("variant=clip_misordered", "different", "permuted across samples"),
        ("variant=clip_batched", "different", "in train mode only, batch statistics"),
        ("variant=clip_batched model.norm=group", "rounding", ""),
        ("variant=ulp_noise", "rounding", ""),
        ("variant=reseed", "different", "different weights"),
    ],
)
def test_built_in_variants(folder, settings, kind, words):
    found = folder.run("diff", "--json", *TINY, *settings.split()).json()
    assert found["class"] == kind and words in found["cause"]
    assert ("matmul_interp" in found["advice"]) == (words == "blur")


def test_the_explicit_norm_fails_in_float16(folder):
    found = folder.run("diff", "--json", *TINY, "variant=explicit_norm").json()
    assert "float16" in found["hazards"][0] and "candidate is wrong" in found["hazards"][0]
    assert found["trigger"]["reached"] is False


@pytest.mark.slow
def test_a_place_that_was_not_probed_says_so(folder):
    found = folder.run("diff", "--json", *TINY, "variant=batchnorm_divide").json()
    unprobed = [place["name"] for place in found["places"] if not place["probed"]]
    assert 0 < len(unprobed) == found["text"].count("rounding on this batch")
    assert f"unusual values at {len(unprobed)} of the places" in found["not_covered"]


@pytest.mark.slow
def test_the_difference_is_followed_from_the_first_layer_that_shows_it(folder):
    layers = folder.run("diff", "--json", *TINY, "variant=manual_linear").json()["layers"]
    assert [layers[n]["name"] for n in (0, -1)] == ["context.0", "(model)"]


@pytest.mark.parametrize(("name", "status"), [("linear_by_hand", 0), ("max_vs_amax", 1)])
def test_require(folder, name, status):
    assert folder.run("diff", str(PAIRS / f"{name}.py"), "--require", "rounding").status == status


def test_bad_pair_files(folder):
    folder.run("diff", "nothing.py").refused("nothing.py")
    folder.run("diff", str(folder.write("half.py", "reference = abs"))).refused(
        "candidate and inputs"
    )
    folder.run("diff", str(folder.write("broken.py", "import nowhere"))).refused("nowhere")
    folder.run("diff", *QUICK, "task=video", "variant=chained_interp").refused("never fires")


def test_the_fused_layer_is_one_op(folder):
    found = folder.run("ops", "--json", *QUICK, "variant=l2norm_fused").json()
    assert found["added"] == {"seedtrial.l2norm.default": {"skip": 1}}
    assert found["removed"]["aten.sqrt.default"] == {"skip": 1}
    assert [op for op, places in found["ops"]["variant"].items() if "skip" in places] == list(
        found["added"]
    )


@pytest.mark.slow
def test_a_target_names_offenders_and_their_remedies(folder):
    folder.write("npu.yaml", "unsupported: [upsample_bilinear2d, aten::linalg_vector_norm]")
    ended = folder.run("ops", "--json", *QUICK, "--target", "npu.yaml", "variant=chained_interp")
    remedies = {one["op"]: one["removed_by"] for one in ended.json()["unsupported"]}
    assert ended.status == 1
    assert remedies == {
        "aten.linalg_vector_norm.default": ["explicit_norm", "norm_sqrt", "vector_norm_sqrt"],
        "aten.upsample_bilinear2d.vec": ["matmul_interp", "resize_index", "resize_matmul"],
    }


@pytest.mark.slow
def test_a_target_that_is_met(folder):
    folder.write("npu.yaml", "supported: ['aten.*']\nunsupported: [upsample_bilinear2d]")
    assert folder.run("ops", *QUICK, "--target", "npu.yaml", "variant=matmul_interp").status == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("unsupported: [sqrtt]", "Did you mean aten.sqrt"),
        ("- sqrt", "supported: or unsupported:"),
        ("unsuported: [sqrt]", "Did you mean unsupported"),
        ("unsupported: [sqrt]\nunsupported: [exp]", "twice"),
        ("unsupported: [", "not valid YAML"),
    ],
)
def test_bad_targets(folder, content, words):
    folder.run("ops", "--target", str(folder.write("npu.yaml", content))).refused(words)


@pytest.mark.slow
def test_the_tvm_example():
    pytest.importorskip("tvm", reason="needs the tvm extra")
    example = [sys.executable, str(ROOT / "examples/tvm_import.py")]
    printed = subprocess.run(example, capture_output=True, text=True, check=True).stdout
    assert "L2Norm calls: 1\n" in printed
    assert float(printed.split()[-1]) < 1e-4


def sample_of(ranks):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).eval()
    call = ModelCall(model, ((torch.randn(8, 4),), {}), training=False, gradients=False)
    return Sample(model, model, call, never_trained="it says so", ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_answer_from_one_rank_of_several_says_so(ranks):
    swap = (parse_rewrite({"module": "torch.nn.ReLU", "with": "torch.nn.ReLU"}),)
    diff = DiffQuestion((), swap, DiffOptions(brief=True), (), False)(sample_of(ranks))
    blame = BlameQuestion((), swap, 8, None)(sample_of(ranks))
    ops = OpsQuestion((), (), None, {})(sample_of(ranks))
    for headline in (str(diff).splitlines()[0], blame.finding):
        assert ("Only rank 0 of 2" in headline) == (ranks == 2)
    for answer in (diff, blame, ops):
        assert any("rank 0" in text for text in answer.not_covered) == (ranks == 2)
    assert diff.kind == "identical" and diff.unseen_ranks == ranks - 1
    assert ("No trial is needed" in diff.advice) == (ranks == 1)


@pytest.mark.parametrize(("ranks", "status"), [(1, 0), (2, 1)])
def test_a_rank_that_was_not_seen_fails_the_gate(folder, monkeypatch, ranks, status):
    found = on_rank_0(EQUAL, ranks)
    monkeypatch.setattr("runner.cli.diff.inspect_pairs", lambda *_: [(None, found)])
    assert folder.run("diff", "--require", "edge", "variant=manual_linear").status == status
    assert folder.run("diff", "variant=manual_linear").status == 0
