"""evaluate, blame and port on pretrained models, beside the evaluation script by itself.

It needs transformers, and downloads DistilBERT, DistilGPT-2 and ResNet-50.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import measure

SENTIMENT = """
import sys, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name).eval()
rows, right = [line.split("\\t") for line in open(sys.argv[1])], 0
with torch.no_grad():
    for start in range(0, len(rows), 8):
        texts, labels = zip(*rows[start : start + 8])
        logits = model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits
        right += int((logits.argmax(1) == torch.tensor(list(map(int, labels)))).sum())
print(f"accuracy: {right / len(rows):.4f}")
"""
_PERPLEXITY = """
import math, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name = "distilbert/distilgpt2"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
texts = [line.split("\\t")[0] for line in open(sys.argv[1])][: int(sys.argv[2])]
with torch.no_grad():
    tokens = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    losses = [model(ids, labels=ids).loss.item() for ids in tokens]
print(f"perplexity: {math.exp(sum(losses) / len(losses)):.3f}")
"""
IMAGES = """
import pathlib, sys, numpy, torch
from PIL import Image
from transformers import AutoModelForImageClassification
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
files, right = sorted(pathlib.Path(sys.argv[1]).glob("*.jpg")), 0
mean, sd = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
with torch.no_grad():
    for batch in (files[start : start + 8] for start in range(0, len(files), 8)):
        x = torch.tensor(numpy.stack([Image.open(file).convert("RGB") for file in batch]))
        classes = model(((x / 255 - mean) / sd).movedim(3, 1)).logits.argmax(1).tolist()
        right += sum(int(file.stem) == one for file, one in zip(batch, classes))
print(f"accuracy: {right}/{len(files)}")
"""
_OPS = """
import functools, torch
import torch.nn.functional as F

def gelu(x, **_):
    return F.gelu(x, approximate="tanh")

def layer_norm(x, shape, weight, bias, eps, power=0.5):
    centred = x - x.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + eps) ** power * weight + bias

def attention(query, key, value, attn_mask=None, scale=None, factor=1, **_):
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) * factor
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ value

def batch_norm(x, mean, variance, weight, bias, training, momentum, eps, centre=1):
    scale = weight * (variance + eps).rsqrt()
    return x * scale[:, None, None] + (bias - centre * mean * scale)[:, None, None]

def relu(x, **_):
    return x.clamp(min=0)

def bad_gelu(x, **_):
    return x.relu()

def bad_relu(x, **_):
    return F.leaky_relu(x, 0.1)

bad_layer_norm = functools.partial(layer_norm, power=1)
bad_attention = functools.partial(attention, factor=8)
bad_batch_norm = functools.partial(batch_norm, centre=0)
"""
_TEXT_OPS = {
    "gelu": "gelu",
    "layer_norm": "layer_norm",
    "attention": "scaled_dot_product_attention",
}
_IMAGE_OPS = {"batch_norm": "batch_norm", "relu": "relu"}
_TARGET = "unsupported: [erf, gelu, layer_norm, scaled_dot_product_attention]"
_OURS = [sys.executable, "-m", "runner"]


def swaps(ops: dict[str, str]) -> list[str]:
    return [f"--swap=torch.nn.functional.{old}=ops.{new}" for new, old in ops.items()]


def times(folder: Path, script: list[str], rounds: int) -> None:
    bug = "--swap=torch.nn.functional.layer_norm=ops.bad_layer_norm@*.3.output_layer_norm"
    commands = (
        script,
        [*_OURS, "evaluate", *swaps(_TEXT_OPS), "task.items=top1", "margin=0.01", "--", *script],
        [*_OURS, "blame", bug, *swaps(_TEXT_OPS), "--", *script],
        [*_OURS, "port", "--target=target.yaml", "task.items=top1", "margin=0.01", "--", *script],
    )
    (folder / "target.yaml").write_text(_TARGET)
    seconds = [[measure(command, folder).seconds for command in commands] for _ in range(rounds)]
    print(f"The script: {statistics.median(own[0] for own in seconds):.1f} s")
    for number, (name, runs) in enumerate((("evaluate", 2), ("blame", 1), ("port", 1)), 1):
        ratios = sorted(own[number] / (runs * own[0]) for own in seconds)
        span = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name} against {runs} of it: {statistics.median(ratios):.2f} ({span})", flush=True)


def memory(folder: Path, sentences: str) -> None:
    command = [*_OURS, "evaluate", *swaps({"layer_norm": "layer_norm"}), "--"]
    command += [sys.executable, "perplexity.py", sentences]
    few, many = (measure([*command, str(count)], folder).peak_gb for count in (40, 400))
    print(f"Peak memory: {few:.2f} GB on 40 sequences, {many:.2f} GB on 400", flush=True)


def planted(folder: Path, script: list[str], ops: dict[str, str], count: int) -> int:
    """How many bugs, each at a random site of an otherwise harmless port, are ranked first."""

    def sites(*more: str) -> list[dict[str, str]]:
        command = [*_OURS, "blame", "--json", *more, *swaps(ops), "--", *script]
        printed = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL)
        return json.loads(printed)["sites"]

    found = 0
    everywhere = sorted((site["place"], site["rewrite"]) for site in sites())
    for place, rewrite in random.Random(0).sample(everywhere, count):
        first = sites(f"--swap={rewrite.replace(' -> ops.', '=ops.bad_')}@{place}")[0]
        found += first["place"] == place and "bad_" in first["rewrite"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="SST-2's dev set: a sentence, a tab, 0 or 1")
    parser.add_argument("images", type=Path, help="224x224 images, named CLASS.jpg for ImageNet")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, sentences = Path(name), str(options.sentences.absolute())
        files = {"text": SENTIMENT, "perplexity": _PERPLEXITY, "images": IMAGES, "ops": _OPS}
        for stem, source in files.items():
            (folder / f"{stem}.py").write_text(source)
        text = [sys.executable, "text.py", sentences]
        images = [sys.executable, "images.py", str(options.images.absolute())]
        measure(text, folder)  # downloads the weights
        if options.rounds:
            times(folder, text, options.rounds)
        if options.times_only:
            return
        memory(folder, sentences)
        for title, script, ops in (
            ("DistilBERT", text, _TEXT_OPS),
            ("ResNet-50", images, _IMAGE_OPS),
        ):
            print(
                f"{title}: {planted(folder, script, ops, 10)} of 10 planted bugs first", flush=True
            )


if __name__ == "__main__":
    main()
