"""`check` is proven by planting faults in a script that otherwise passes."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import training_script
from torch.distributed import fsdp
from training_script import main

from multirank import Mismatch

PRECISIONS = ["", "mixed", "bf16", "float8"]
NORM = "blocks.1.norm.weight"


def caught(torchrun, target, *args, **options):
    with pytest.raises(Mismatch) as raised:
        torchrun.check(target, *args, **options)
    return raised.value


MISTAKES = [
    ("ddp round-ddp", 1, "gradient", "bypassed the DDP wrapper"),
    ("ddp summed", 1, "gradient", "on 2 ranks, gradients are summed, not averaged"),
    ("ddp summed clip", 1, "gradient", "summed, not averaged"),
    ("ddp summed two-halves", 1, "gradient", "summed, not averaged"),
    ("ddp first-clips", 1, "replica", "updated differently"),
    ("tp sp tied", 1, "wrapped value", "two tied weights"),
    ("ddp same-data", 1, "input", "same data"),
    ("ddp no-zero", 2, "gradient", "no zero_grad()"),
    ("ddp zero-late", 1, "gradient", "zero_grad() ran between"),
    ("ddp accumulate zero-each", 2, "gradient", "zero_grad() ran between"),
    ("ddp accumulate no-sync never-sync", 1, "gradient", "never reduced"),
    ("ddp temperature", 1, "gradient", "never reduced"),
    ("ddp padded", 1, "weighting", "a mean of means"),
    ("ddp left-out", 1, "optimizer entry", "left out"),
    ("ddp dropout forgets-masks", 1, "gradient", "backward computes something else"),
    ("ddp fp16 clip still-scaled", 2, "clipped gradient", "still scaled"),
    ("ddp autocast narrowed", 1, "reduction", "narrower type"),
    ("no-wrapper", 1, "gradient", "no wrapper was seen"),
    ("fsdp1 clip local-norm", 1, "clipped gradient", "one rank's shard"),
    ("fsdp1 flat early-optimizer", 1, "optimizer entry", "built before sharding"),
    ("fsdp2 early-optimizer", 1, "optimizer entry", "built before sharding"),
    ("fsdp2 own-rates", 1, "update", "stepped on one rank only"),
    ("tp plain-norm", 1, "gradient", "never reduced"),
    ("tp own-seeds", 1, "replica", "different seeds"),
    ("tp data-by-rank", 1, "input", "must be given the same data"),
]


@pytest.mark.parametrize(
    ("words", "step", "kind", "reason"),
    [
        pytest.param(*row, marks=[pytest.mark.slow] * bool(at % 3))
        for at, row in enumerate(MISTAKES)
    ],
)
def test_a_mistake_of_the_script_is_caught_and_explained(on_cpu, words, step, kind, reason):
    mismatch = caught(on_cpu, main, words)
    assert (mismatch.findings[0].step, mismatch.findings[0].kind) == (step, kind)
    assert reason in mismatch.reason


@pytest.mark.slow
def test_a_mismatch_has_all_that_is_off_as_data(on_cpu):
    mismatch = caught(on_cpu, main, "ddp summed", nproc=3)
    gradients = [finding for finding in mismatch.findings if finding.kind == "gradient"]
    assert len(gradients) == 16
    assert [finding.factor for finding in gradients] == pytest.approx([3] * len(gradients))
    assert (mismatch.ranks, mismatch.module) == (3, "")


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, marks=[pytest.mark.slow] * ("float8" not in words))
        for words in (*(f"fsdp2 {p}" for p in PRECISIONS), "tp autocast")
    ],
)
def test_five_percent_in_a_small_tensor(on_cpu, words):
    mismatch = caught(on_cpu, main, f"{words} five-percent")
    assert {finding.tensor for finding in mismatch.findings} == {NORM}
    assert mismatch.findings[0].factor == pytest.approx(1.05, abs=0.015)
    assert mismatch.module == "blocks.1.norm"


def scrambled(words):
    """In the middle of `fully_shard`, each rank takes the other's rows."""
    chunk = torch.chunk

    def reversed_chunks(*args, **kwargs):
        return chunk(*args, **kwargs)[::-1]

    with mock.patch.object(torch, "chunk", reversed_chunks):
        run = training_script.Run(set(words.split()), 0)
    run.step()


def overwritten(words):
    main(f"{words} overwritten")


def decay_dropped(words):
    """As a kernel might that only sharded tensors take."""
    home = sys.modules["torch.optim.adam"]
    step = home._single_tensor_adam

    def without_decay(parameters, *args, weight_decay, **kwargs):
        is_sharded = hasattr(parameters[0], "placements")
        return step(parameters, *args, weight_decay=0 if is_sharded else weight_decay, **kwargs)

    home._single_tensor_adam = without_decay
    main(words)


@pytest.mark.parametrize(
    "precision", [pytest.param(p, marks=[pytest.mark.slow] * (p != "bf16")) for p in PRECISIONS]
)
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (scrambled, "wrapped value"),
        (overwritten, "value before the step"),
        (decay_dropped, "update"),
    ],
)
def test_a_fault_in_the_weights_at_every_precision(on_cpu, fault, kind, precision):
    assert caught(on_cpu, fault, f"fsdp2 {precision}").findings[0].kind == kind


def one_rank_dropped():
    run = training_script.Run({"fsdp2"}, 0)
    gradient = torch.zeros_like if dist.get_rank() else torch.clone

    def only_when_sharded(module, inputs, output):
        if isinstance(run.inner, fsdp.FSDPModule):
            output.register_hook(gradient)

    run.inner.blocks[0].down.register_forward_hook(only_when_sharded)
    run.step()


def test_the_module_nearest_to_the_cause_is_named(on_cpu):
    assert caught(on_cpu, one_rank_dropped).module == "blocks.0.down"
