"""The reference takes the masks that the ranks drew, so a backward pass with others must show."""

import functools

import pytest

from fixtures import gaps
from fixtures.grid import build
from fixtures.plans import loops
from multirank.recipe import Recipe


def train(keeps_masks):
    loops.checkpoint_wrapper = functools.partial(
        loops.checkpoint_wrapper, preserve_rng_state=keeps_masks
    )
    return build.prepare(Recipe.parse("ddp dropout real recompute")).run()


def test_the_same_masks_match(torchrun):
    gaps.assert_matches_reference(torchrun(train, True))


def test_a_recomputed_mask_that_differs_is_caught(torchrun):
    with pytest.raises(gaps.Mismatch, match="step 1: the gradient of"):
        gaps.assert_matches_reference(torchrun(train, False))
