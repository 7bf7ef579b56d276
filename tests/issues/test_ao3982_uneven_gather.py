"""FSDP2's float8 all-gather crashes on a weight whose rows the ranks do not divide.

https://github.com/pytorch/ao/issues/3982, also pytorch/ao#1938

torchao does not pad the short shard. NCCL fails later, in `setStorage`; gloo aborts a rank at the
message of the wrong size.

Workaround: turn `enable_fsdp_float8_all_gather` off, or use a number of ranks that divides the
rows.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training

bug = partial(
    pytest.mark.known_bug,
    "pytorch/ao#3982",
    seen_on="cpu",
    needs="fsdp2 float8 gather uneven",
    upstream=("open", "2026-12-26", "a fix is proposed"),
)
BUG = bug(
    when="torch>=2.6",
    match=r"(?s)setStorage: .* out of bounds|SIGABRT.*(op\.nbytes|size mismatch)",
    in_logs={"match": "out of bounds for storage of size [1-9]", "where": "_fsdp_", "sure": False},
)
# Before FSDP2 left the padding to torchao, it refused.
EARLIER = bug(when="torch>=2.4,<2.6", match="extensions require even sharding")


def train(precision):
    return Training.of(models.linears(32, 32), parallel.fsdp2, precision).run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-float8-gather-eager", marks=[BUG, EARLIER]),
        pytest.param(FLOAT8, id="fsdp2-float8-eager"),
    ],
)
def test_three_ranks(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=3))
