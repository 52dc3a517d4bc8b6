"""Reading a score by its name, from printed text and from files."""

import json
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.analysis.errors import InputError
from runner.analysis.logs.excerpts import OTHER_RANKS, excerpt
from runner.analysis.logs.history import ScoreQuery
from runner.analysis.logs.reading import printed_score
from runner.analysis.statistics.direction import usual_direction
from runner.tasks.command.scores.files import keep_score_files, score_in_files, versions

LIGHTNING = """
┃   Test metric   ┃    DataLoader 0    ┃
┡━━━━━━━━━━━━━━━━━╇━━━━━━━━━━━━━━━━━━━━┩
│    test/acc     │ 0.9712             │
│    test/loss    │ 0.0912             │
"""


def read(output, metric, **choices):
    score = printed_score(output, ScoreQuery(metric, **choices))
    return score.metrics[score.metric]


@pytest.mark.parametrize(
    ("output", "metric", "value"),
    [
        ('{"acc": 0.5}\nTest:\n{\n  "acc": 0.9,\n  "n": 3\n}\n', "acc", 0.9),
        ('{\n "train": {\n  "acc": 0.99\n },\n "val": {\n  "acc": 0.9\n }\n}', "val.acc", 0.9),
        ("{'eval_loss': 0.3, 'eval_accuracy': 0.9, 'epoch': 3.0}", "accuracy", 0.9),
        ("[{'acc': tensor(0.9, device='cuda:0'), 'f1': np.float64(0.8)}]", "f1", 0.8),
        ("{'eval_loss': '0.31', 'note': 'eval_loss'}", "eval_loss", 0.31),
        ('{"loss": 0.3, "val_loss": 0.4}', "loss", 0.3),
        ('{"acc": 0.91234}\nacc: 91.2%', "acc", 0.91234),
        ('{"acc": 0.99}\nacc: 0.91', "acc", 0.91),
        ("12:00:01 INFO train.py:88 epoch=3 val_acc=0.9 lr=1e-3", "val_acc", 0.9),
        ("step 100: train loss 3.17, val loss 3.27\niter 100: loss 3.1", "val_loss", 3.27),
        ("Test set: Average loss: 0.06, Accuracy: 9812/10000 (98%)", "accuracy", 0.9812),
        ("Train: acc 0.99\nTest: acc 0.91\nTrain: acc 1.0", "test_acc", 0.91),
        ("accuracy: train 0.99, test 0.91", "test accuracy", 0.91),
        ("Accuracy (%): 93.25", "accuracy", 93.25),
        ("Accuracy of the network on the 10000 test images: 53 %", "accuracy", 53),
        ("Accuracy at epoch 3: 0.9\nComputing accuracy for epoch 4", "accuracy", 0.9),
        ("accuracy: 0.9\nbest_accuracy: 0.95", "accuracy", 0.9),
        ("accuracy: 0.9\naccuracy: 100%|####| 5/5 [00:01<00:00]", "accuracy", 0.9),
        ("INFO: Validation Dice score: 0.75", "dice", 0.75),
        ("Final accuracy is 0.9.", "accuracy", 0.9),
        (" * Acc@1 76.1 Acc@5 92.9", "acc@1", 76.1),
        ("top 1 accuracy: 0.7, top 5 accuracy: 0.9", "top1 accuracy", 0.7),
        ("perplexity: 1,234.5", "perplexity", 1234.5),
        ("reward: -2.5e+01 ± 3.1", "reward", -25),
        ("loss: tensor(0.25, grad_fn=<Mean>)", "loss", 0.25),
        ("Epoch 1: 100%|##| 8/8 [00:01, 9it/s, val/acc=0.91]\x1b[0m\r", "val/acc", 0.91),
        (
            "***** eval metrics *****\n  eval_accuracy   =   0.88\n  eval_loss  =  0.3",
            "eval_accuracy",
            0.88,
        ),
        (LIGHTNING, "test/acc", 0.9712),
        ("| accuracy | 0.93 |", "accuracy", 0.93),
        ("| epoch | loss | acc |\n|---|---|---|\n| 1 | 0.5 | 0.8 |\n| 2 | 0.4 | 0.9 |", "acc", 0.9),
        ("| metric | train | val |\n| accuracy | 0.99 | 0.91 |", "val accuracy", 0.91),
        ("epoch  loss  acc\n1      0.5   0.8\n2      0.4   0.9\ndone in 3 s", "acc", 0.9),
        ("epoch loss acc\n1 0.5 0.8\n2 0.4 0.9", "acc", 0.9),
        ("epoch,acc\n1,0.8\n2,0.9", "acc", 0.9),
        ("   Class  Images  mAP50  mAP50-95\n   all  128  0.61  0.45", "mAP50-95", 0.45),
        (f"acc: 0.9\n{OTHER_RANKS}acc: 0.8", "acc", 0.9),
        (f"done\n{OTHER_RANKS}acc: 0.8", "acc", 0.8),
        ("acc: 0.8\nclass 0 acc: 0.7\nclass 1 acc: 0.9", "acc", 0.8),
        ("Fold 1 acc: 0.7\nFold 2 acc: 0.9\nMean acc: 0.8", "mean_acc", 0.8),
        ("val_acc: 0.9\nFinal val_acc: 0.9", "val_acc", 0.9),
        ("F1 score (threshold 0.5): 0.91", "f1", 0.91),
        ("epoch 1 acc: 0.8", None, 0.8),
    ],
)
def test_a_printed_score(output, metric, value):
    assert read(output, metric) == value


@given(
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["m: {}", "m={}", "{{'m': {}}}"]),
)
def test_any_float_is_read_as_it_was_printed(value, form):
    assert read(form.format(value), "m") == value


@pytest.mark.parametrize(
    ("output", "metric", "words"),
    [
        ("train acc 0.99, val acc 0.91", "acc", "'val acc' = 0.91, 'train acc' = 0.99"),
        ("loss: 0.1\ntest loss: 0.3", "loss", "several names"),
        ("Train Epoch: 1 Loss: 0.2\nTest set: Average loss: 0.3", "loss", "several names"),
        ("Accuracy of cat : 40 %\nAccuracy of dog : 50 %", "accuracy", "several names"),
        ("| metric | train | val |\n| accuracy | 0.99 | 0.91 |", "accuracy", "several names"),
        ("Fold 1 acc: 0.7\nFold 2 acc: 0.9\nMean acc: 0.8", "acc", "several names"),
        ("val_loss 0.2\nfinal val_loss 0.3", "val_loss", "several names"),
        ("psnr: 10.0 -> 24.0", "psnr", "several values"),
        ("acc: 0.9 acc: 0.8", "acc", "several values"),
        ("val_acc: 0.9 f1: 0.8", "accuracy", "'f1' = 0.8, 'val_acc' = 0.9"),
        ("loss scale: 1024.0", "loss", "no number named"),
        ("acc: 0,93", "acc", "no score"),
        ("acc: [0.9, 0.8]", "acc", "no score"),
    ],
)
def test_a_missing_or_ambiguous_name_lists_what_was_found(output, metric, words):
    with pytest.raises(InputError, match=words):
        read(output, metric)


@pytest.mark.parametrize(
    "output",
    ["acc: 0.9\nacc: nan", "acc: 0.9\nLoss is nan, stopping", '{"acc": 0.9}\n{"acc": null}'],
)
def test_an_earlier_score_does_not_stand_in_for_a_nan(output):
    assert math.isnan(read(output, "acc"))


def test_the_line_that_wrote_a_logs_entry_is_no_score():
    warning = "W1230 23:53:02.241000 6258 torch/utils/_pytree.py:630] <enum 'A'> is deprecated"
    entry = "I1230 23:53:03.000000 6258 train.py:120] accuracy: 0.48"
    assert read(f"{warning}\n{entry}", None) == 0.48


def test_the_curve_and_a_fractions_step():
    score = printed_score("acc: 1/8\nloss: 0.3\nacc: 6/8", ScoreQuery("acc"))
    assert (score.curve, score.out_of) == ([0.125, 0.75], 8)


def from_file(folder, pattern, metric, before=None):
    keep_score_files(str(folder / pattern), before or {}, folder / "kept")
    score = score_in_files(sorted((folder / "kept").glob("*")), pattern, ScoreQuery(metric))
    return score.metrics[score.metric]


@pytest.mark.parametrize(
    ("content", "metric"),
    [
        ('{\n "test": {"acc": 0.9}, "lr": 0.1}', "test.acc"),
        ('{"acc": 0.5}\n{"acc": 0.9}\n{"done": 1}\n', "acc"),
        ('{"log_history": [{"eval_acc": 0.5}, {"eval_acc": 0.9}, {"loss": 1}]}', "eval_acc"),
        ('{"acc": [0.5, 0.9]}', "acc"),
        ("\ufeffepoch,val/acc,loss\r\n0,0.5,\r\n1,0.9,\r\n1,,0.3\r\n", "val/acc"),
        ("   epoch;   acc\n 1;  0,9", "acc"),
        ("split,acc\nval,0.9\ntrain,0.99\n", "val acc"),
        ("metric,value\nacc,0.9\nf1,0.8\n", "acc"),
        ("0.9\n", None),
    ],
)
def test_a_score_in_a_file(tmp_path, content, metric):
    (tmp_path / "result").write_bytes(content.encode())
    assert from_file(tmp_path, "result", metric) == 0.9


def test_tensorboard_events(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "logs/now") as writer:
        for step, value in enumerate([0.25, 0.75]):
            writer.add_scalar("Accuracy/test", value, step)
            writer.add_text("note", "text", step)
    assert from_file(tmp_path, "logs", "test_accuracy") == 0.75


@pytest.mark.parametrize("appended", ["", "2,\n"])
def test_an_earlier_runs_file_or_rows_are_not_read(tmp_path, appended):
    (path := tmp_path / "log.csv").write_text("epoch,acc\n1,0.9\n")
    os.utime(path, (0, 0))
    before = versions(str(path))
    if appended:
        path.write_text(path.read_text() + appended)
    with pytest.raises(InputError, match=r"wrote no file|no number named"):
        from_file(tmp_path, "log.csv", "acc", before)


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("val_loss dice_loss top1_error bits_per_dim WER valRMSE neg_log_likelihood", "min"),
        ("test/acc Acc@1 mIoU mAP50-95 macro_f1 rougeL PSNR top1 r2 neg_mse episode_return", "max"),
        ("score value energy accuracy_drop tpr_at_fpr cost_sensitive_acc", None),
    ],
)
def test_the_usual_directions(names, direction):
    assert {usual_direction(name) for name in names.split()} == {direction}


SORTED = json.dumps(
    [{"epoch": n, "top1": top1} for n, top1 in ((7, 0.7), (9, 0.8), (3, 0.9))], indent=1
)
WARNED = "acc: 0.9\n/lib/f.py:3: UserWarning: acc 0.5 is odd\nfor acc 0.4\n  warn(acc=0.3)\n"


@pytest.mark.parametrize(
    ("output", "metric", "choices", "value"),
    [
        ("Acc@1: 56.250 ( 57.250)", "Acc@1", {"in_line": "last"}, 57.25),
        ("loss 0.31 (avg: 0.42)", "loss", {"in_line": "first"}, 0.31),
        ("acc: 0.9812 (98.1%)", "acc", {}, 0.9812),
        ("acc: 0.91 (best 0.93)", "acc", {}, 0.91),
        ("loss: 0.31 (0.50)\nloss: 0.4", "loss", {}, 0.4),
        ("acc: 0.7\nacc: 0.9\nacc: 0.8", "acc", {"pick": "best"}, 0.9),
        ("loss: 0.7\nloss: 0.2\nloss: 0.3", "loss", {"pick": "best"}, 0.2),
        ("x=0.7\nx=0.2", "x", {"pick": "best", "direction": "max", "pattern": "x=(.*)"}, 0.7),
        (SORTED, "top1", {"pick": "best"}, 0.9),
        (SORTED, "top1", {"pick": "last"}, 0.8),
        ("".join(f"epoch {n} acc 0.{n}\n" for n in (1, 2, 3, 1, 2)), "acc", {}, 0.2),
        ("".join(f"epoch {n} acc 0.{n}\n" for n in (1, 2, 3, 2, 3, 4)), "acc", {}, 0.4),
        (WARNED, "acc", {}, 0.9),
        (WARNED, None, {}, 0.9),
    ],
)
def test_choosing_among_values(output, metric, choices, value):
    assert read(output, metric, **choices) == value


@pytest.mark.parametrize(
    ("output", "metric", "words"),
    [
        ("Acc@1: 56.250 ( 57.250)", "Acc@1", "56.250 and 57.250.*task.in_line"),
        ("loss 0.31 [0.32]", "loss", "0.31 and 0.32"),
        (SORTED, "top1", "order of training.*task.pick"),
        (SORTED.replace("\n", ""), "top1", "order of training"),
        ("".join(f"Epoch {n}: acc 0.{9 - n}\n" for n in (5, 4, 2)), "acc", "order of training"),
    ],
)
def test_a_value_that_must_be_chosen(output, metric, words):
    with pytest.raises(InputError, match=words):
        read(output, metric)


@pytest.mark.parametrize("pattern", [None, r"val acc: (\S+)"])
def test_a_score_early_in_a_huge_output(pattern):
    noise = "train acc: 0.5 on this batch of the training set, as ever\n" * 20_000
    query = ScoreQuery("val_acc", pattern)
    kept = excerpt([noise, "val acc: 0.8\n", noise, "val acc: 0.9\n", *[noise] * 100], query)
    assert len(kept) < 5 * len(noise)
    assert printed_score(kept, query).curve == [0.8, 0.9]
