"""Sound runs pass `check`, and the result says what was really there."""

import pytest
from training_script import main

QUICK = [
    "ddp",
    "ddp autocast dropout tied groups schedule accumulate no-sync clip evaluate",
    "ddp fp16 clip sgd",
    "ddp batchnorm kept-loss l2 in-place find-unused warm-up",
    "ddp padded by-token closure",
    "fsdp1 mixed dropout recompute clip",
    "fsdp1 flat accumulate no-sync evaluate",
    "fsdp2 mixed meta frozen clip-with-norm accumulate no-sync",
    "fsdp2 float8 gather",
    "tp sp autocast dropout",
    "ddp aot_eager dropout",
]
SLOW = [
    "by-hand own-clip",
    "ddp bf16 reentrant dropout evaluate with-gradients",
    "ddp bf16 stochastic 8bit",
    "ddp compile-loss",
    "ddp compile-step",
    "ddp compress",
    "ddp probe first-clips to-log",
    "ddp fp16 fused",
    "ddp inductor dropout autocast",
    "ddp own-seeds zero",
    "ddp padded by-token summed",
    "fsdp1 accumulate mixed",
    "fsdp1 tied frozen aot_eager",
    "fsdp2 8bit",
    "fsdp2 normalized",
    "fsdp2 compile-blocks recompute mixed dropout",
    "fsdp2 inductor",
    "fsdp2 own-seeds tied fused evaluate with-gradients",
    "fsdp2 tp sp",
    "hsdp clip",
    "tp",
    "tp bf16",
    "tp float8",
]
WRAPPERS = {"ddp", "fsdp1", "fsdp2", "hsdp", "tp"}


def check(torchrun, words, seed=0):
    wrappers = WRAPPERS.intersection(words.split())
    nproc = 4 if "hsdp" in wrappers or len(wrappers) == 2 else 2
    checked = torchrun.check(main, words, seed, nproc=nproc)
    assert (checked.steps, checked.ranks) == (3, nproc)
    assert {name.lower() for name in checked.wrappers} == wrappers
    return checked


@pytest.mark.parametrize(
    "words", [*QUICK, *(pytest.param(w, marks=pytest.mark.slow) for w in SLOW)]
)
def test_a_sound_run_passes(on_cpu, words):
    checked = check(on_cpu, words)
    kinds = {row.kind: row.tensors for row in checked.compared}
    assert kinds["output"] and kinds["gradient"] >= 8
    assert ("update" in kinds or "low-bit update" in kinds) == ("zero" not in words.split())
    is_compiled = any(w in words for w in ("aot_eager", "inductor", "compile-b", "compile-l"))
    assert ("compile" in checked.features) == is_compiled


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("words", [*QUICK[:10], "tp", "tp bf16", "tp float8"])
def test_no_seed_raises_a_false_alarm(on_cpu, words, seed):
    check(on_cpu, words, seed)


def test_a_float8_gather_is_replayed_from_the_master_weights(on_cpu):
    """By way of bf16, some weights would round to another float8 number, which is all noise."""
    checked = check(on_cpu, "fsdp2 float8 gather masters mixed")
    gaps = {row.kind: row.gap for row in checked.compared}
    assert gaps["output"] == gaps["gradient"] == 0


def test_a_pass_says_what_it_left_out(on_cpu, monkeypatch):
    monkeypatch.setenv("STEPS", "2")
    checked = on_cpu.check(main, "tp dropout")
    assert checked.steps == 2
    assert "steps after 2: the run ended there" in checked.not_compared
    assert "dropout, which the check switches off under TP" in str(checked)


def test_the_stand_ins_are_named_where_gloo_needs_them(on_cpu):
    def is_summed():
        from multirank.standins import gloo

        return gloo._scattered_ones() != 1

    standins = check(on_cpu, "fsdp2").standins
    assert ("an averaging reduce-scatter" in standins) == on_cpu(is_summed)[0]
