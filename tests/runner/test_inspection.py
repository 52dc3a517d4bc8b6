"""`diff` and `ops` from the command line."""

import subprocess
import sys

import pytest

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
