"""https://github.com/pytorch/ao/issues/2074

There, 16160 rows over a shard group of 64 leave 253 on most ranks, and 253 x 64 is the 16192 of
the reported message. Stock torchao never gets that far: it has the bugs marked below, on even and
uneven shards alike. The message comes from a workaround for them, shown in the last test.
"""

import sys

import pytest

from fixtures import available, bugs, models, simulation
from fixtures.gaps import assert_matches_reference
from fixtures.plans import optimizers, parallel, precisions
from fixtures.reference import Reference
from fixtures.training import Training
from multirank import RankError
from multirank.bugs.marker import Bug, expect

pytestmark = pytest.mark.acceptance

# No release gives the reported message by itself, so it has no range, and no test expects it.
BUG = Bug(
    "pytorch/ao#2074",
    about="AdamWFp8 with bf16 stochastic rounding fails under FSDP2, as reported on 512 GPUs.",
    workaround="choose a shard group that divides every weight's rows, or turn stochastic rounding "
    "off.",
    needs="fsdp2 sr uneven",
    upstream=("open", "2026-12-26"),
    in_logs={"match": r"(?s)copy_\(\*\(DTensor.*bfloat16.*attempting to expand a dimension"},
)
ROUNDING = [bugs.ROUNDING_AS_INTEGERS, bugs.ROUNDING_WITH_PLAIN_NUMBERS]
STATE = bugs.SHARDED_BF16_STATE
BOTH = [*ROUNDING, STATE]
REPORTED = optimizers.ADAMW_FP8.rounding_stochastically()


def train(rows, optimizer, wrap=parallel.fsdp2):
    # Older releases lack the option that is varied, and bf16 parameters for AdamWFp8 with it.
    available.need_argument(available.need("AdamWFp8"), "bf16_stochastic_round")
    model = precisions.BF16.apply(models.linears(256, rows))
    reference = Reference(model, precisions.BF16)
    return Training(wrap(model), reference, optimizer, sharded=wrap is parallel.fsdp2).run()


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param((127, REPORTED), id="fsdp2-eager-adamwfp8-sr-uneven", marks=expect(*BOTH)),
        pytest.param((128, REPORTED), id="fsdp2-eager-adamwfp8-sr-even", marks=expect(*BOTH)),
        pytest.param(
            (127, optimizers.ADAMW_FP8), id="fsdp2-eager-adamwfp8-uneven", marks=expect(STATE)
        ),
        pytest.param(
            (127, optimizers.STOCHASTIC), id="fsdp2-eager-sr-uneven", marks=expect(*ROUNDING)
        ),
        pytest.param((127, optimizers.ADAMW), id="fsdp2-eager-adamw-uneven"),
        pytest.param((127, REPORTED, parallel.ddp), id="ddp-eager-adamwfp8-sr"),
    ],
)
def test_two_ranks(torchrun, recipe):
    assert_matches_reference(torchrun(train, *recipe))


def train_at_full_size(optimizer, replicas, shards):
    available.need_argument(available.need("AdamWFp8"), "bf16_stochastic_round")
    mesh = parallel.mesh(replicate=replicas, shard=shards, rest=8)
    over = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
    model = parallel.fsdp2(precisions.BF16.apply(models.linears(7168, 16160)), over=over)
    return simulation.train(model, optimizer, 16160, length=1)


@pytest.mark.parametrize(
    ("replicas", "shards", "rows"),
    [
        pytest.param(1, 64, 253, id="fsdp2-eager-512", marks=expect(*BOTH)),
        # The reporter's two ways round it, both of which make the shards even.
        pytest.param(1, 32, 505, id="fsdp2-eager-256", marks=expect(*BOTH)),
        pytest.param(2, 32, 505, id="fsdp2-hsdp-eager-512", marks=expect(*BOTH)),
    ],
)
def test_full_size(torchrun, replicas, shards, rows):
    size = replicas * shards * 8
    shapes = torchrun.simulate(
        train_at_full_size, REPORTED, replicas, shards, world_size=size, rank=4
    )
    assert shapes == {"layers.0.weight": (rows, 7168)}


def train_with_our_workaround(shards):
    """Not torchao's code: rounds the local tensor, and lets `from_local` guess the whole shape."""
    adam = sys.modules[available.need("_AdamW").__module__]
    stock, dtensor = adam._fp32_to_bf16_sr, available.need("DTensor")
    adam._fp32_to_bf16_sr = lambda x: dtensor.from_local(
        stock(x.to_local()), x.device_mesh, x.placements, run_check=False
    )
    return train_at_full_size(optimizers.STOCHASTIC, 1, shards)  # AdamWFp8 could meet STATE first


@pytest.mark.parametrize("shards", [pytest.param(64, id="fsdp2-eager-512")])
def test_our_workaround_gives_the_reported_message(torchrun, shards):
    # torch 2.9 drops that message, and shows the wrongly guessed shape in its own.
    message = r"attempting to expand a dimension of length 16192|Spec\(S\(0\) on \(16192, 7168\)"
    with pytest.raises(RankError, match=message):
        torchrun.simulate(train_with_our_workaround, shards, world_size=512, rank=4)
