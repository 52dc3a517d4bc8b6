"""`compare` on folders of outputs that a device saved."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import rel_entr, softmax

import runner

RNG = np.random.default_rng(0)
OLD = RNG.normal(size=(120, 5)).astype(np.float32)
NEW = OLD + RNG.normal(0, 0.3, OLD.shape).astype(np.float32)
LABELS = (OLD + RNG.normal(0, 0.5, OLD.shape)).argmax(1)


def batches(array, size):
    return enumerate(np.split(array, range(size, len(array), size)))


LAYOUTS = {
    "one file": lambda to, x: np.save(to / "logits.npy", x),
    "batches": lambda to, x: [np.save(to / f"out_{n}.npy", b) for n, b in batches(x, 7)],
    "items": lambda to, x: [np.save(to / f"{n}.npy", row) for n, row in enumerate(x)],
    "npz": lambda to, x: [np.savez(to / f"b{n}.npz", logits=b) for n, b in batches(x, 50)],
    "safetensors": lambda to, x: save_file({"y_pred": torch.tensor(x)}, to / "o.safetensors"),
    "padded axes": lambda to, x: np.save(to / "output.npy", x[:, :, None, None]),
}


def saved(folder, old="one file", new="one file"):
    for name, layout, array in (("cpu", old, OLD), ("npu", new, NEW)):
        (folder.folder / name).mkdir()
        LAYOUTS[layout](folder.folder / name, array)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_figures(folder, layout):
    saved(folder, new=layout)
    np.save("labels.npy", LABELS)
    found = folder.run("compare", "cpu", "npu", "--labels=labels.npy", "--margin=0.1", "--json")
    [c] = found.json()["comparisons"]
    right = [own.argmax(1) == LABELS for own in (OLD, NEW)]
    assert c["interval"] == pytest.approx(runner.compare(*right, items=True).interval)
    assert c["predictions_changed"] == (OLD.argmax(1) != NEW.argmax(1)).mean() > 0
    assert c["output_error"] == pytest.approx(
        {
            "largest": np.abs(NEW - OLD).max(),
            "relative": np.linalg.norm(NEW - OLD) / np.linalg.norm(OLD),
            "kl": rel_entr(softmax(OLD, 1), softmax(NEW, 1)).sum(1).mean(),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "\n".join(map(str, LABELS))),
        ("labels.json", str(LABELS.tolist())),
        (
            "labels.csv",
            "file,label\n" + "".join(f"{n}.jpg,{one}\n" for n, one in enumerate(LABELS)),
        ),
    ],
    ids=["txt", "json", "csv"],
)
def test_labels_as_text(folder, name, text):
    saved(folder)
    folder.write(name, text)
    [c] = folder.run("compare", "cpu", "npu", "--labels", name, "--json").json()["comparisons"]
    assert c["baseline_scores"]["mean"] == (OLD.argmax(1) == LABELS).mean()


def test_without_labels_only_changed_predictions_can_gate(folder):
    saved(folder)
    assert folder.run("compare", "cpu", "npu", "--max-changed=0.5", "--out=out").status == 0
    assert folder.comparison()["gap"] is None
    assert folder.run("compare", "cpu", "npu", "--max-changed=0.01").status == 1
    assert folder.run("compare", "cpu", "npu", "--max-changed=0.5", "--class-axis=none").status == 1
    assert folder.run("compare", "cpu", "npu", "--margin=0.5", "--require=not_worse").status == 1


@pytest.mark.parametrize(
    ("shape", "shift", "known"),
    [((5, 6, 6, 4), [9, 0, 0, 0], True), ((5, 2, 50), [[9], [0]], False)],
)
def test_the_axis_of_the_classes_is_never_guessed_into_a_pass(folder, shape, shift, known):
    old = np.random.default_rng(0).normal(size=shape)
    np.save("a.npy", old), np.save("b.npy", old + shift)
    ended = folder.run("compare", "a.npy", "b.npy", "--max-changed=0.1", "--json")
    expected = (old.argmax(-1) != 0).mean() if known else None
    assert ended.status == 1 and ended.json()["comparisons"][0]["predictions_changed"] == expected


def test_pixels_are_not_items_and_bfloat16_is_read(folder):
    old, new = (torch.tensor(x).view(6, 4, 5, 5).movedim(3, 1).bfloat16() for x in (OLD, NEW))
    labels = torch.tensor(LABELS).view(6, 4, 5).clone()
    labels[:, 0] = 255
    for name, logits in (("a", old), ("b", new)):
        save_file({"logits": logits.contiguous(), "labels": labels}, f"{name}.safetensors")
    [c] = folder.run("compare", "a.safetensors", "b.safetensors", "--json").json()["comparisons"]
    right = (new.argmax(1) == labels).sum() / (labels != 255).sum()
    assert c["seeds"] == 6 and c["variant_scores"]["mean"] == pytest.approx(float(right))


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("npu/logits.npy", NEW[:100], "ends after 100 items in npu"),
        ("npu/logits.npy", NEW[:, :4], "Save both in one layout"),
        ("npu/logits.npy", NEW.astype(np.int8), "quantised"),
        ("npu/logits.npy", np.array([{}]), "cannot be read as arrays"),
        ("npu/labels.npy", LABELS[::-1], "other labels"),
        ("cpu/labels.npy", LABELS[:50], "50 labels for 120 items"),
        ("cpu/labels.npy", LABELS + 1, "numbered from 0 to 4"),
    ],
)
def test_folders_that_do_not_match_are_refused(folder, name, array, words):
    saved(folder)
    np.save("cpu/labels.npy", LABELS), np.save(name, array)
    folder.run("compare", "cpu", "npu").refused(words)
