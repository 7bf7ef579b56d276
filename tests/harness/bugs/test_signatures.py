"""`known_bug` on what a mismatch found, and all that released tests rest on."""

import math
import pickle

import pytest

from fixtures.gaps import Gap, Measured, assert_matches_reference
from multirank import Mismatch, RankError
from multirank.base.failure import Failure
from multirank.bugs import marker

SUMMED = {"step": 1, "kind": "gradient", "factor": lambda ranks: (ranks - 0.1, ranks + 0.1)}


def mismatch(*gaps, ranks=2):
    with pytest.raises(Mismatch) as raised:
        assert_matches_reference([Measured("fp32", 3, list(gaps))] * ranks)
    return raised.value


def times(factor, name="a.weight", step=1):
    return Gap(step, "gradient", name, abs(factor - 1), f" (it is {factor:.2f} times)", factor)


def fits(error, **signature):
    return marker.parse(["a/b#1"], {"when": "torch>=2", **signature}).fits(
        Failure.from_exception(error)
    )


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_factor_can_follow_the_ranks(ranks):
    assert fits(mismatch(times(ranks), ranks=ranks), mismatch=SUMMED)
    assert not fits(mismatch(times(3), ranks=ranks), mismatch=SUMMED)


def test_each_field_narrows():
    wanted = {"step": 1, "kind": "gradient", "tensor": r"a\.weight", "count": 1}
    assert fits(mismatch(times(2), times(2, "b.weight", step=2)), mismatch=wanted)
    for other in (
        [times(math.nan)],
        [times(math.inf)],
        [times(2, step=2)],
        [times(2, "a.weight2")],
        [times(2), times(2, "b.weight")],
        [Gap(1, "update", "a.weight", 1)],
        [Gap(1, "gradient", "a.weight", math.inf, problem="missing")],
    ):
        assert not fits(mismatch(*other), mismatch=wanted)


def test_words_alone_fit_no_signature_on_data():
    assert not fits(AssertionError(str(mismatch(times(2)))), mismatch=SUMMED)


def test_findings_survive_a_pickle_and_a_rank(warm):
    error = mismatch(times(2))
    assert pickle.loads(pickle.dumps(error)).findings == error.findings
    with pytest.raises(RankError) as raised:
        warm(assert_matches_reference, [Measured("fp32", 3, [times(2)])] * 2)
    assert fits(raised.value, mismatch=SUMMED)


@pytest.mark.parametrize(
    ("signature", "cause"),
    [
        ("gradient", "must be a dict"),
        ({"kind": "gradient"}, "would hide the next bug"),
        ({"kind": "gradients", "step": 1}, "kind must be one of"),
        ({"kind": "gradient", "name": "a"}, "must be a dict of kind and any of step, tensor"),
        ({"kind": "gradient", "factor": 2}, "factor must be a pair"),
        ({"kind": "gradient", "size": (2, 1)}, "the lower first"),
        ({"kind": "gradient", "tensor": "("}, "a regular expression"),
        ({"kind": "gradient", "step": "1"}, "step must be a whole number"),
    ],
)
def test_a_malformed_signature_is_refused(signature, cause):
    with pytest.raises(ValueError, match=cause):
        marker.parse(["a/b#1"], {"when": "torch>=2", "mismatch": signature})


def test_match_is_tried_on_the_first_line():
    sentence = (
        r"^multirank\.Mismatch: step 1: the gradient of a\.weight is off by 1 on rank 0, "
        r"where 0\.0001 is allowed \(it is 2\.00 times\); 1 off in this step$"
    )
    assert fits(mismatch(times(2)), match=sentence)
