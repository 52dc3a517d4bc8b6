"""Telling other test items from the same ones, in another order or prepared otherwise."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.analysis.outputs.scored_items import ItemGroup
from runner.analysis.statistics.same_items import Sameness, match_items
from runner.instrument.item_sketches import features_of, hashes_of


def group(*batches, place="val"):
    rows = [batch.reshape(len(batch), -1) for batch in batches]
    hashes, features = (
        torch.cat(parts).numpy()
        for parts in ([hashes_of(own, None) for own in rows], list(map(features_of, rows)))
    )
    first = batches[0]
    return ItemGroup(place, hashes, features, first.shape[1:], not first.is_floating_point())


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, 3, 4, 4, generator=generator)
    return F.interpolate(coarse, 16, mode="bilinear")


def shuffled(x):
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]


CHANNELS = torch.tensor([0.2, 0.5, 0.9])[:, None, None]
PREPARED = {
    "as they are": lambda x: x,
    "normalised": lambda x: (x - CHANNELS) / CHANNELS,
    "in 0 to 255": lambda x: x * 255,
    "half": lambda x: x.half(),
    "flipped": lambda x: x.flip(2),
    "BGR": lambda x: x.flip(1),
    "resized": lambda x: F.interpolate(x, 24, mode="bilinear"),
    "clipped": lambda x: x.clamp(max=0.95),
    "with their flips": lambda x: torch.cat([x, x.flip(3)]),
    "twice": lambda x: torch.cat([x, x]),
}
OTHERS = {
    "another split": lambda x: images(len(x), 99),
    "another size": lambda x: images(len(x) + 37, 99),
    "the first half": lambda x: x[: len(x) // 2],
    "without the last batch": lambda x: x[:-5],
    "a quarter replaced": lambda x: torch.cat([x[len(x) // 4 :], images(len(x) // 4, 99)]),
    "with more": lambda x: torch.cat([x, images(len(x), 99)]),
}


@pytest.mark.parametrize("name", [*PREPARED, *OTHERS])
@settings(max_examples=6)
@given(st.integers(80, 400), st.integers(0, 50), st.booleans())
def test_other_items_are_proven_and_the_same_ones_never_are(name, count, seed, shuffles):
    x = images(count, seed)
    new = (PREPARED | OTHERS)[name](x)
    found = match_items([group(x)], [group(shuffled(new) if shuffles else new)])
    assert (found.kind is Sameness.OTHERS) == (name in OTHERS)
    assert shuffles or found.kind is not Sameness.UNKNOWN


def test_what_cannot_be_told():
    tokens = torch.randint(1, 50, (200, 30), generator=torch.Generator().manual_seed(0))
    retokenized = torch.randint(1, 900, (140, 30), generator=torch.Generator().manual_seed(1))
    assert match_items([group(tokens)], [group(retokenized)]).kind is Sameness.UNKNOWN
    samples = [[group(images(100, seed))] for seed in range(3)]
    assert match_items(*samples).kind is Sameness.UNKNOWN
    further = [*samples[0], group(images(70, 9), place="train")]
    assert match_items(samples[0], further).kind is Sameness.UNKNOWN


def test_padding_is_no_part_of_an_item():
    tokens = torch.randint(1, 50, (20, 8), generator=torch.Generator().manual_seed(0))
    assert match_items([group(tokens)], [group(F.pad(tokens, (0, 5)))]).kind is Sameness.SAME


def test_one_of_two_sets_is_exchanged_for_the_other():
    train, val = images(100, 0), images(100, 1)
    arms = ([group(train, place="train"), group(second)] for second in (val, train))
    assert match_items(*arms).kind is Sameness.OTHERS


@pytest.mark.parametrize(
    ("same_code", "kind"), [(True, Sameness.OTHERS), (False, Sameness.UNKNOWN)]
)
def test_two_sets_change_places(same_code, kind):
    one, other = images(100, 0), images(100, 1)
    arms = ([group(a, place="train"), group(b)] for a, b in ((one, other), (other, one)))
    assert match_items(*arms, same_code=same_code).kind is kind


@pytest.mark.parametrize("dummies", [8, 32])
def test_a_warm_up_hides_no_other_set(dummies):
    variant = [group(torch.ones(dummies, 5).cumsum(0), place="warm"), group(images(100, 1))]
    assert match_items([group(images(100, 0))], variant).kind is Sameness.OTHERS
