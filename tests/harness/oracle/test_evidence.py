"""A narrow miss is settled on other tokens: noise goes, and a fault stays."""

import pytest

from fixtures import gaps
from fixtures.faults import LAYER, around_backward, five_percent_too_large, with_fault
from fixtures.gaps import Gap, Measured, Mismatch, assert_matches_reference
from fixtures.grid import cells


def settled(*factors, noise="float8", also=()):
    """How many draws it took. Each has one of these factors in its second step."""

    def torchrun(*args):
        factor = left.pop(0)
        gap = Gap(2, "gradient scale", "w", abs(factor - 1), factor=factor, allowed=0.04)
        return [Measured(noise, 3, [gap, *(also if not left else ())])]

    left = list(factors)
    assert_matches_reference(gaps.gather(torchrun, print))
    return len(factors) - len(left)


def test_a_pass_takes_one_draw_and_a_chance_miss_three():
    assert settled(1.03, 1, 1) == 1
    assert settled(1.042, 1.01, 0.958) == 3


@pytest.mark.parametrize(
    ("factors", "options", "message"),
    [
        ((1.045, 1.05, 1.055), {}, "1.05 times the reference, over 3 sets of tokens"),
        ((1.07,), {}, "off by 0.07 "),
        ((1.042,), {"noise": "fp32"}, "off by 0.042 "),
        ((1.042, 1, 1), {"also": [Gap(3, "update", "w", 1)]}, "step 3: the update of w"),
    ],
)
def test_no_other_miss_is_excused(factors, options, message):
    with pytest.raises(Mismatch, match=message):
        settled(*factors, **options)


def always(training):
    weight = training.model.get_parameter(LAYER)
    around_backward(training, after=lambda: weight.grad.mul_(1.025))


def by_chance(training):
    if training.seed == 0:
        always(training)


@pytest.mark.slow
def test_on_ranks_each_draw_has_tokens_of_its_own(torchrun, tmp_path):
    cell = cells.parse("fsdp2-bf16-adamw-eager-own-even-real-plain").recipe
    assert_matches_reference(gaps.gather(torchrun, with_fault, by_chance, cell, tmp_path))
    with pytest.raises(Mismatch, match=f"scale of {LAYER} .* over 3 sets of tokens"):
        assert_matches_reference(gaps.gather(torchrun, with_fault, always, cell, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["tp", "fsdp2-context"])
def test_five_percent_still_shows_in_the_noisiest_cells(torchrun, tmp_path, parallelism):
    cell = cells.parse(f"{parallelism}-float8-adamw-eager-own-even-real-plain").recipe
    runs = gaps.gather(torchrun, with_fault, five_percent_too_large, cell, tmp_path)
    with pytest.raises(Mismatch, match=f"the gradient (scale )?of {LAYER} "):
        assert_matches_reference(runs)
