"""`evaluate` and `blame` on small models of transformers: padding, and generation."""

import json

import pytest

from tests.runner.evaluations import OPS, F, evaluate

pytestmark = pytest.mark.slow
# The test of BART imports transformers while its run is watched.
preloaded = pytest.mark.preload("transformers.models.gpt2.modeling_gpt2")
START = """
import json, torch, transformers as t
torch.manual_seed(0)
sizes = dict(vocab_size=50, initializer_range=0.3, pad_token_id=0, eos_token_id=1, bos_token_id=2)
lengths = torch.randint(3, 9, (12,))
ids = torch.randint(3, 50, (12, 8))
mask = (torch.arange(8) >= 8 - lengths[:, None]).long()
torch.set_grad_enabled(False)
"""
GPT = """
config = t.GPT2Config(n_embd=16, n_layer=2, n_head=2, activation_function="gelu", **sizes)
model = t.GPT2LMHeadModel(config).eval()
"""
BART = """
widths = dict(d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, init_std=0.5)
config = t.BartConfig(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
    decoder_attention_heads=2, forced_eos_token_id=None, **widths, **sizes)
model = t.BartForConditionalGeneration(config).eval()
"""
GENERATES = """
made = [model.generate(ids[n:n + 4], attention_mask=mask[n:n + 4], max_new_tokens=6, OPTIONS)
        for n in (0, 4, 8)]
made = [[token for token in row if token] for batch in made for row in batch.tolist()]
print("made", json.dumps(made))
print("accuracy:", sum(row[-1] % 2 for row in made) / 12)
"""
SWAP = f"--swap={F}.gelu=ops.relu"


def printed(project, word):
    """By the baseline, and then the variant."""
    files = sorted(project.folder.glob(".seedtrial/results/*/*/0.*/output.txt"))
    lines = (line for path in files for line in path.read_text().splitlines())
    return [json.loads(line.removeprefix(word)) for line in lines if line.startswith(word)]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(GPT, "", marks=preloaded),
        pytest.param(GPT, "use_cache=False", marks=preloaded),
        (BART, "num_beams=1"),
    ],
)
def test_generated_sequences_are_compared_until_they_part(project, model, options):
    project.write("ops.py", OPS)
    project.write("ev.py", START + model + GENERATES.replace("OPTIONS", options))
    evaluate(project, SWAP, "task.metric=accuracy", "margin=0.5")
    old, new = printed(project, "made")
    parted = sum(one != other for one, other in zip(old, new, strict=True))
    c = project.comparison()
    assert 0 < parted < 12 and c["predictions_changed"] == parted / 12
    assert c["outputs"]["per"] == "sequence" and not c["outputs"]["unmatched"]
    assert project.counts() == (2, 0)
    found = project.run("blame", "--json", SWAP, "--", "python", "ev.py").json()
    assert all(site["place"].startswith(("transformer.h.", "model.")) for site in found["sites"])
    assert found["after"]["error"] <= found["tolerance"] < found["before"]["error"]


@preloaded
def test_padding_is_no_prediction(project):
    project.write("ops.py", OPS)
    scores = """
mask = mask.flip(1)
out = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
print("made", json.dumps(out.logits.argmax(-1)[mask == 1].tolist()))
print("loss:", out.loss.item())
"""
    project.write("ev.py", START + GPT + scores)
    evaluate(project, SWAP, "task.metric=loss")
    old, new = printed(project, "made")
    found = project.comparison()["outputs"]
    assert found["predictions"] == len(old) < 96
    assert found["changed"] == sum(one != other for one, other in zip(old, new, strict=True))
    evaluate(project, "variant=onnxruntime", "task.metric=loss", "margin=0.001")
    assert project.comparison()["verdict"] == "equivalent"
    project.write("ev.py", START + GPT + GENERATES.replace("OPTIONS", ""))
    evaluate(project, "variant=onnxruntime", "task.metric=accuracy", status=2).refused("use_cache")
