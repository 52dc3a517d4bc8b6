from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner.analysis.errors import InputError
from runner.changes import Rewrites, Variant
from runner.instrument.run_failures import as_failure
from runner.rewriting.rewrite import Rewrite
from runner.tasks.builtin.data.dataset import VOID
from runner.tasks.builtin.training import metrics
from runner.tasks.builtin.training.loop import Learner, cross_entropy, train
from runner.tasks.builtin.training.stack import train_stack
from tests.arms import EVERY_CASE, batches, pair, run

CONTROLS = ("reseed", "ulp_noise")


def same_linear(x, weight, bias=None):
    return F.linear(x, weight, bias)


def with_dropout(channels, classes):
    return nn.Sequential(nn.Conv2d(channels, 8, 1), nn.Dropout(), nn.Conv2d(8, classes, 1))


def start(arm, seed=0):
    learner = Learner(arm, batches(arm.task.name), seed)
    return torch.cat([p.detach().flatten() for p in learner.model.parameters()]), next(
        learner.training_batches()
    )


@pytest.mark.parametrize(
    ("task", "variant"), [case for case in EVERY_CASE if case[1] not in CONTROLS]
)
def test_arms_start_from_equal_weights_and_batches(task, variant):
    arms = pair(task, variant)
    torch.testing.assert_close(start(arms.baseline), start(arms.variant), rtol=0, atol=0)


def test_ulp_noise_moves_each_weight_to_its_neighbour():
    arms = pair("unet", "ulp_noise")
    (old, old_batch), (new, new_batch) = start(arms.baseline), start(arms.variant)
    assert torch.equal((new.view(torch.int32) - old.view(torch.int32)).abs(), (old != 0).int())
    assert torch.equal(old_batch[0], new_batch[0])


def test_reseed_shares_no_stream_with_any_baseline_seed():
    arms = pair("unet", "reseed")
    weights, batch = start(arms.variant)
    for old, old_batch in (start(arms.baseline, seed) for seed in range(3)):
        assert not torch.equal(old, weights) and not torch.equal(old_batch[0], batch[0])


@pytest.mark.parametrize("task", ["unet", "video"])
def test_a_rewrite_that_changes_nothing_gives_bit_equal_scores(task):
    arm = pair(task, "reseed").baseline
    rewrite = Rewrite(
        "tests.runner.test_training.same_linear", function="torch.nn.functional.linear"
    )
    same = replace(arm, variant=Variant("same", (Rewrites(rewrites=(rewrite,)),)))
    old, new = run(arm, 0), run(same, 0)
    assert all(new.fired.values()) and (old.metrics, old.curve) == (new.metrics, new.curve)


def test_a_seed_does_not_depend_on_what_ran_before_it():
    arm = pair("unet", "reseed", "model._target_=tests.runner.test_training.with_dropout").baseline
    first, other = run(arm, 0), run(arm, 1)
    torch.rand(5)
    assert run(arm, 0) == first != other


def test_crops_and_flips_keep_image_and_mask_together():
    data = batches("unet")
    arm = pair("unet", "reseed", "++train.batch_size=32").baseline
    images, masks = next(Learner(arm, data, 0).training_batches())
    pixels = (images / data._scale + data._mean).round().byte().numpy()
    split, flips = data.dataset.train, set()
    whole = np.concatenate([split.inputs, split.targets[:, None]], 1)
    windows = np.lib.stride_tricks.sliding_window_view(whole, (4, 16, 16), (1, 2, 3)).reshape(
        -1, 4, 16, 16
    )
    for item in np.concatenate([pixels, masks[:, None]], 1):
        [flip] = [f for f in (1, -1) if (windows == item[..., ::f]).all((1, 2, 3)).any()]
        flips.add(flip)
    assert flips == {1, -1}


def test_metrics_by_hand():
    true = torch.tensor([[[0, 0, 1, 1, VOID]]])
    found = metrics.segmentation([(torch.tensor([[[0, 1, 1, 1, 2]]]), true)], 3)
    assert (found["miou"], found["pixel_accuracy"]) == (pytest.approx((1 / 2 + 2 / 3) / 2), 0.75)
    edge = (torch.arange(12) >= 3).long().expand(1, 4, 12)
    for shift, expected in ((2, 1.0), (3, 0.0)):
        moved = (torch.arange(12) >= 3 + shift).long().expand(1, 4, 12)
        assert metrics.segmentation([(moved, edge)], 2)["boundary_f1"] == expected


def test_the_loss_leaves_out_void():
    logits, targets = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))
    targets[0, :3] = VOID
    torch.testing.assert_close(
        cross_entropy(logits, targets), F.cross_entropy(logits, targets, ignore_index=VOID)
    )
    assert cross_entropy(logits, torch.full_like(targets, VOID)) == 0


@pytest.mark.parametrize(("task", "variant"), EVERY_CASE)
def test_a_stack_equals_the_loop_in_float64(task, variant, monkeypatch):
    arm, data = pair(task, variant, "stack=2").variant, batches(task)
    standardise = data._standardise
    monkeypatch.setattr(data, "_standardise", lambda *arguments: standardise(*arguments).double())
    alone, together = ([Learner(arm, data, seed) for seed in (0, 1)] for _ in range(2))
    for learner in alone + together:
        learner.model.double()
    torch.testing.assert_close(train_stack(together), torch.stack([train(one) for one in alone]))
    for one, other in zip(alone, together, strict=True):
        torch.testing.assert_close(
            other.model.state_dict(), one.model.state_dict(), rtol=0, atol=1e-7
        )


def test_dropout_cannot_be_stacked():
    arm = pair(
        "unet", "reseed", "stack=2", "model._target_=tests.runner.test_training.with_dropout"
    ).baseline
    with pytest.raises(InputError, match="dropout"):
        train_stack([Learner(arm, batches("unet"), seed) for seed in (0, 1)])


def test_running_out_of_memory_gives_advice():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 50)
    assert "Out of memory. Lower workers" in as_failure(raised.value).message
