"""Plants faults in the ONNX files of ResNet-50 and DistilBERT, and asks blame for each.

The files lose their nodes' names and metadata first, so only weights and values can place a node.
"""

import argparse
import ast
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from evaluate import IMAGES, SENTIMENT
from onnx import helper, numpy_helper

EXPORT = """
import sys, torch
script, path = sys.argv[1:3]
sys.argv[1:3] = []

class Logits(torch.nn.Module):
    def forward(self, *inputs):
        return self.model(*inputs).logits

def export(model, args, kwargs):
    hook.remove()
    names = ["input_ids", "attention_mask"] if kwargs else ["pixel_values"]
    free = {0: "batch", 1: "tokens"} if kwargs else {0: "batch"}
    wrapper = Logits().eval()
    wrapper.model = model
    torch.onnx.export(wrapper, args or tuple(kwargs[name] for name in names), path,
                      input_names=names, dynamic_shapes=((free,) * len(names),), verbose=False,
                      optimize="plain" not in path)
    raise SystemExit

load, _, run = open(script).read().partition("with torch.no_grad")
exec(load)
hook = model.register_forward_pre_hook(export, with_kwargs=True)
exec(_ + run)
"""


def attribute(name, value):
    def plant(node, _):
        kept = [one for one in node.attribute if one.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return plant


def op(name):
    def plant(node, _):
        node.op_type = name

    return plant


def weight(change):
    def plant(node, weights):
        own = next(weights[name] for name in node.input if name in weights)
        own.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(own)), own.name))

    return plant


def first_row_halved(x):
    return np.concatenate([x[:1] / 2, x[1:]])


def has(name, value):
    return lambda node, _: any(
        one.name == name and helper.get_attribute_value(one) == value for one in node.attribute
    )


def has_a_weight(node, weights):
    return any(name in weights and np.prod(weights[name].dims) > 1 for name in node.input)


def has_no_weight(node, weights):
    return not any(name in weights for name in node.input)


def anywhere(*_):
    return True


# The file, the op, which of its nodes may be chosen, and the fault.
FAULTS = [
    ("images", "Conv", has("pads", [1] * 4), attribute("pads", [2, 2, 0, 0])),
    ("images", "MaxPool", anywhere, attribute("pads", [0, 0, 1, 1])),
    ("images", "Gemm", anywhere, attribute("alpha", 0.9)),
    ("images", "Conv", has_a_weight, weight(lambda x: x * 1.02)),
    ("images", "Conv", has_a_weight, weight(first_row_halved)),
    ("images", "Conv", has("pads", [1] * 4), weight(lambda x: x.swapaxes(2, 3))),
    ("images plain", "BatchNormalization", anywhere, attribute("epsilon", 1e-2)),
    ("images plain", "BatchNormalization", anywhere, attribute("epsilon", 1e-3)),
    ("images", "Relu", anywhere, op("LeakyRelu")),
    ("images", "Add", has_no_weight, op("Max")),
    ("text", "Softmax", anywhere, attribute("axis", 2)),
    ("text", "LayerNormalization", anywhere, attribute("epsilon", 1e-2)),
    ("text", "LayerNormalization", anywhere, attribute("epsilon", 1e-3)),
    ("text", "Gemm", anywhere, attribute("beta", 0.0)),
    ("text", "MatMul", has_a_weight, weight(lambda x: x * 1.02)),
    ("text", "MatMul", has_a_weight, weight(first_row_halved)),
    ("text", "Add", has_a_weight, weight(lambda x: x[::-1])),
    ("text", "Gelu", anywhere, op("Relu")),
    ("text", "Softmax", anywhere, op("LogSoftmax")),
    ("text", "Relu", anywhere, op("Tanh")),
]


def planted(path: Path, fault: tuple, rng: random.Random) -> tuple[str, str]:
    """Writes faulty.onnx, and returns the node's new name and its module."""
    _, kind, may_be, plant = fault
    model = onnx.load(path)
    weights = {one.name: one for one in model.graph.initializer}
    node = rng.choice([n for n in model.graph.node if n.op_type == kind and may_be(n, weights)])
    scopes = {entry.key: entry.value for entry in node.metadata_props}
    module = ast.literal_eval(scopes.get("pkg.torch.onnx.name_scopes", "['?', '']"))[-2]
    plant(node, weights)
    if node.op_type != kind:
        del node.attribute[:]
    for number, one in enumerate(model.graph.node):
        one.name = f"n{number}"
        del one.metadata_props[:]
    onnx.save(model, path.with_name("faulty.onnx"))
    return node.name, module


def timed(command: list[str], folder: Path) -> tuple[float, bytes]:
    began = time.perf_counter()
    printed = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="SST-2's dev set: a sentence, a tab, 0 or 1")
    parser.add_argument("images", type=Path, help="224x224 images, named CLASS.jpg for ImageNet")
    parser.add_argument("--seed", type=int, default=0, help="chooses the nodes")
    options = parser.parse_args()
    rng, first, ratios, plain = random.Random(options.seed), 0, [], {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for stem, source in {"text": SENTIMENT, "images": IMAGES, "export": EXPORT}.items():
            (folder / f"{stem}.py").write_text(source)
        for fault in FAULTS:
            kind, path = fault[0].split()[0], folder / f"{fault[0]}.onnx"
            data = str((options.sentences if kind == "text" else options.images).absolute())
            script = [sys.executable, f"{kind}.py", data]
            if not path.exists():
                timed([sys.executable, "export.py", script[1], str(path), data], folder)
                plain[kind] = timed(script, folder)[0]
            node, module = planted(path, fault, rng)
            blame = [sys.executable, "-m", "runner", "blame", "--json", "variant=onnxruntime"]
            seconds, printed = timed([*blame, "variant.file=faulty.onnx", "--", *script], folder)
            found = json.loads(printed)
            is_first = [site["node"] for site in found["sites"][:1]] == [node]
            first, ratios = first + is_first, [*ratios, seconds / plain[kind]]
            outcome = "first" if is_first else "MISSED"
            print(
                f"{outcome}, {seconds:.1f} s: {node} in {module}\n  {found['finding']}", flush=True
            )
    print(f"{first} of {len(FAULTS)} first. One plain evaluation, in seconds: {plain}")
    print(f"blame against that: median {statistics.median(ratios):.2f}, most {max(ratios):.2f}")


if __name__ == "__main__":
    main()
