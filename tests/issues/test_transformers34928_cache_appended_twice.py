"""https://github.com/huggingface/transformers/issues/34928

Recomputing a block appends to the cache again, so the keys come out twice as long. accelerate's
FSDP plugin wraps the blocks in this way.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import loops, parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

REPORT = Bug(
    "huggingface/transformers#34928",
    about="PyTorch's activation checkpointing fails on a transformers model that has its key-value "
    "cache on.",
    workaround="set `use_cache=False`.",
    needs="recompute",
    provided="with a transformers model whose key-value cache is on",
    upstream=("closed", "2026-12-26"),
    match="CheckpointError: .* Recomputed values .* have different metadata",
    # The same batch with another length, unless the message was cut before it says.
    in_logs={
        "match": r"Recomputed values .*? have different metadata(?!.*recomputed metadata)"
        r"|saved metadata: \{'shape': torch\.Size\(\[(\d+, )(\d+, \d[^)]*\))[^}]*\} "
        r"recomputed metadata: \{'shape': torch\.Size\(\[\1(?!\2)",
        "sure": False,
    },
    seen_on="cpu",
)
BUG = [REPORT.but(when="transformers>=4.36,<4.43"), REPORT.but(when="transformers>=4.45,<5.14")]


def train(use_cache):
    def wrap(model):
        loops.checkpoint_activations(model)
        return parallel.fsdp1(model)

    model = models.llama(layers=1)
    model.config.use_cache = use_cache
    return Training.of(model, wrap).run()


@pytest.mark.parametrize(
    "use_cache",
    [
        pytest.param(True, id="fsdp1-eager-cache", marks=expect(*BUG)),
        pytest.param(False, id="fsdp1-eager"),
    ],
)
def test_recomputed_blocks(torchrun, use_cache):
    assert_matches_reference(torchrun(train, use_cache, nproc=torchrun.nproc))
