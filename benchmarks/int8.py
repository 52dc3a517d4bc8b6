"""Repairs DistilBERT's int8 model with blame, and with ONNX Runtime's own debugger.

Both start from one float file, and calibrate and choose on the first sentences, until at most 2% of
those predictions change. Both are scored on the other sentences.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from evaluate import SENTIMENT
from onnx_faults import EXPORT, timed
from onnxruntime.quantization import qdq_loss_debug, quantize_static
from transformers import AutoTokenizer

_CALIBRATED, _CHOSEN, _AIM = 128, 152, 0.02


def batches_of(lines: list[str]) -> list[dict]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, texts = AutoTokenizer.from_pretrained(name), [x.split("\t")[0] for x in lines]
    each = (tokenizer(texts[n : n + 8], padding=True) for n in range(0, len(texts), 8))
    return [{key: np.array(one[key]) for key in ("input_ids", "attention_mask")} for one in each]


def reader(batches: list[dict]) -> SimpleNamespace:
    remaining = iter(batches)
    return SimpleNamespace(get_next=lambda: next(remaining, None))


def predictions(path: Path, batches: list[dict]) -> np.ndarray:
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, batch)[0].argmax(1) for batch in batches])


def quantized(source: Path, batches: list[dict], keep_float: list[str]) -> Path:
    path, first = source.with_name("int8.onnx"), batches[: _CALIBRATED // 8]
    quantize_static(source, path, reader(first), per_channel=True, nodes_to_exclude=keep_float)
    return path


def by_the_debugger(source: Path, batches: list[dict]) -> list[str]:
    """The nodes beside the tensors with the most noise, and by bisection how many of them."""
    saving = source.with_name("saving.onnx")
    qdq_loss_debug.modify_model_output_intermediate_tensors(quantized(source, batches, []), saving)
    values = qdq_loss_debug.collect_activations(str(saving), batches[:4])
    errors = {
        name: qdq_loss_debug.compute_signal_to_quantization_noice_ratio(
            own["pre_qdq"], own["post_qdq"]
        )
        for name, own in qdq_loss_debug.create_activation_matching(values).items()
    }
    nodes, order = onnx.load(source).graph.node, []
    for tensor in sorted(errors, key=lambda name: np.nan_to_num(errors[name])):
        order += [n.name for n in nodes if tensor in (*n.input, *n.output) and n.name not in order]
    expected, low, high = predictions(source, batches), 0, len(order)
    while low < high:
        middle = (low + high) // 2
        changed = predictions(quantized(source, batches, order[:middle]), batches) != expected
        low, high = (low, middle) if changed.mean() <= _AIM else (middle + 1, high)
    return order[:low]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="SST-2's dev set: a sentence, a tab, 0 or 1")
    lines = parser.parse_args().sentences.read_text().splitlines(keepends=True)
    first, test = batches_of(lines[:_CHOSEN]), batches_of(lines[_CHOSEN:])
    labels = np.array([int(line.split("\t")[1]) for line in lines[_CHOSEN:]])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {"text.py": SENTIMENT, "export.py": EXPORT, "first.tsv": "".join(lines[:_CHOSEN])}
        for file, text in files.items():
            (folder / file).write_text(text)
        timed([sys.executable, "export.py", "text.py", "float.onnx", "first.tsv"], folder)
        source = folder / "float.onnx"
        blame = [sys.executable, "-m", "runner", "blame", "--json", f"max_changed={_AIM}"]
        blame += ["variant=int8", "variant.file=float.onnx", "--", sys.executable, "text.py"]
        seconds, printed = timed([*blame, "first.tsv"], folder)
        found, began = json.loads(printed), time.perf_counter()
        theirs = by_the_debugger(source, first)
        rows = {
            "int8": ([], 0),
            "blame": (found["keep_float"], seconds),
            "the debugger": (theirs, time.perf_counter() - began),
        }
        expected, nodes = predictions(source, test), {site["node"] for site in found["sites"]}
        print(f"float: {(expected == labels).sum()} of {len(labels)} right")
        for title, (kept, seconds) in rows.items():
            own = predictions(quantized(source, first, kept), test)
            print(
                f"{title}: {len(nodes.intersection(kept))} of {len(nodes)} nodes in float, "
                f"{(own == labels).sum()} right, {(own != expected).sum()} changed, {seconds:.0f} s"
            )


if __name__ == "__main__":
    main()
