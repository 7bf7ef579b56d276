"""The one vocabulary of ingredients."""

import pytest

from fixtures.grid.axes import AXES
from multirank.recipe import KINDS, WORDS, Recipe


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("FP8 + EP, pp/cp  AC zero3", "fsdp2-pipeline-experts-context-float8-recompute"),
        ("torch.compile, Tensor Parallel, fully_shard", "fsdp2-tp-compile"),
        ("FSDP-2 AdamW-8bit no_sync cpu_offload", "fsdp2-adamw8bit-offload-nosync"),
        ("adamw-fp8", "float8-adamw"),
        ("bf16-mixed", "mixed"),
        ("gradient checkpointing gradient accumulation", "accumulate-recompute"),
    ],
)
def test_peoples_own_spellings(text, meant):
    assert str(Recipe.parse(text)) == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fsdp", "say which FSDP"),
        ("ddp complie", "'complie' is no ingredient. Did you mean compile?"),
        ("DeepSpeed bf16", "does not cover DeepSpeed"),
        ("zero-2", "does not cover ZeRO below stage 3"),
        ("Async-TP", "does not cover async TP"),
        (" - ", "the recipe is empty"),
    ],
)
def test_an_unknown_word_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        Recipe.parse(text)


def test_tp_brings_sequence_parallelism_under_fsdp2_unless_that_is_turned_off():
    found = [Recipe.parse(text).has("sp") for text in ("tp", "tp hsdp", "fsdp2 tp nosp")]
    assert found == [False, True, False]


def test_words_imply_others_and_a_question_may_choose_or_deny():
    job = Recipe.parse("hsdp precomputed break")
    assert job.has("fsdp2|tp float8 gather bf16 compile model block !step")
    assert not job.has("fsdp2 !hsdp")
    assert not Recipe.parse("float8 mixed compile step").has("bf16|model")


def test_each_spelling_means_one_word():
    ways = [way for name, word in WORDS.items() for way in (name, *word.spellings.split())]
    assert len(ways) == len(set(ways))


def test_each_value_of_the_grid_is_words_of_its_own_kind():
    for axis, values in AXES.items():
        given = {word for value in values if value.words for word in Recipe.parse(value.id).given}
        assert given <= KINDS[axis].keys()
