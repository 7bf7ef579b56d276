"""`multirank preflight`: what real sizes mean at a width, and the small job that stands for it."""

import json

import pytest

from fixtures import available
from fixtures.preflight import small, traits
from multirank import cli
from multirank.base.errors import BadInput
from multirank.base.installed import version
from multirank.bugs import entries
from multirank.preflight import job

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def parse(recipe, world_size=512, tp=None, replicas=None):
    return job.lay_out(recipe, world_size, tp, replicas)


def sized(recipe, *layout, **changes):
    config = available.need("AutoConfig", "transformers").for_model(
        **LLAMA_70B | {"num_hidden_layers": 2} | changes
    )
    return traits.Sized(config, parse(recipe, *layout))


def test_the_ranks_that_are_left_are_the_shards():
    assert str(parse("adamw8bit fsdp2", 512, 8, 2)) == (
        "fsdp2-tp-fp32-adamw8bit-eager on 512 ranks (32 shards x 8 TP x 2 replicas)"
    )
    assert parse("hsdp-float8-gather", 64, None, 8).shards == 8
    assert parse("bf16", 64).replicas == 64


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["fsdp2-flaot8"], "'flaot8' is no ingredient. Did you mean flat or float8?"),
        (["fsdp2-ddp"], "both ddp and fsdp2"),
        (["ddp-float8-gather"], "a feature of FSDP2"),
        (["fsdp2", 100, 8], "100 does not divide by 8 TP"),
        (["fsdp2-tp"], "needs --tp"),
        (["fsdp2", 8, 8], "leaves no ranks to shard over"),
        (["deepspeed zero3"], "does not cover DeepSpeed"),
        ([""], "the recipe is empty"),
    ],
)
def test_a_bad_recipe_gets_a_sentence(words, cause):
    with pytest.raises(BadInput, match=cause):
        parse(*words)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot be read"), ("{", "is not JSON"), ("[]", "no model_type")]
)
def test_a_bad_config_gets_a_sentence(tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    assert cli.main(["preflight", str(tmp_path), "fsdp2", "--world-size=8"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "ranks", "expected"),
    [
        ("fsdp2", 256, set()),
        ("fsdp2-adamw8bit", 512, {traits.UNEVEN, traits.EMPTY, traits.QUANTIZED}),
        ("fsdp2-float8-gather", 24, {traits.UNEVEN, traits.UNEVEN_FLOAT8}),
        ("fsdp2", 2048, {traits.UNEVEN, traits.EMPTY}),
    ],
)
def test_the_small_job_has_the_traits_of_the_real_one(recipe, ranks, expected):
    real = sized(recipe, ranks)
    assert real.traits == small.like(real).traits == expected


def test_sizes_that_cannot_work_are_refused():
    assert "num_key_value_heads=8 over 16" in next(sized("fsdp2-tp", 512, 16).refusals())
    (refusal,) = sized("fsdp2-tp-float8", 512, 8, intermediate_size=28688).refusals()
    assert "float8 needs sizes that divide by 16, and TP leaves 3586 x 8192" in refusal
    assert list(sized("fsdp2-tp-float8", 512, 8).refusals()) == []


def test_state_that_is_too_small_to_be_quantized_gets_advice():
    assert "is not quantized" in " ".join(sized("fsdp2-adamw8bit", 512, hidden_size=1024).advice())


@pytest.fixture
def preflight(tmp_path, capsys):
    def run(*words, **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | changes))
        status = cli.main(["preflight", str(tmp_path), *words, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_a_sound_job_passes_and_is_told_what_was_not_shown(preflight):
    status, answer = preflight("fsdp2-mixed", "--world-size=512")
    assert (status, answer["result"]) == (0, "nothing found"), answer["text"]
    assert "70.6 billion" in answer["job"]
    assert "uneven shards" in answer["reasons"][0]
    assert answer["not_shown"]


@pytest.mark.slow
def test_the_job_of_a_founding_report_meets_the_bug_of_this_release(preflight):
    status, answer = preflight("fsdp2-bf16-adamwfp8", "--world-size=512")
    has_it = bool(list(entries.load()["pytorch/ao#4216"].triggers_on(version)))
    assert status == has_it, answer["text"]
    assert [bug["id"] for bug in answer["met"]] == ["pytorch/ao#4216"] * has_it


@pytest.mark.slow
def test_a_model_that_the_plan_does_not_fit_is_not_checked(preflight):
    status, answer = preflight("fsdp2", "--world-size=64", "--tp=2", model_type="phi3")
    assert (status, answer["result"]) == (3, "not checked")


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("tp-fsdp2", "fsdp2-tp"),
        ("fsdp2-float8-tp", "fsdp2-tp-float8"),
        ("fsdp2-mixed-float8", "fsdp2 tp float8 mixed"),
        ("ZeRO-3, FP8, AC", "fsdp2-tp-float8-recompute"),
    ],
)
def test_order_and_spelling_do_not_matter(text, same):
    assert parse(text, 512, 8) == parse(same, 512, 8)


@pytest.mark.parametrize("text", ["fsdp2 ep", "fsdp2 cp", "fsdp1 lora", "ddp trainer clip"])
def test_a_limit_of_ours_is_not_checked_and_no_fault_of_the_recipe(preflight, text):
    status, answer = preflight(text, "--world-size=64")
    assert (status, answer["result"]) == (3, "not checked")


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", ["fsdp2 accumulate clip recompute resume", "fsdp2 offload adamw8bit", "fsdp2 pp mixed"]
)
def test_words_that_share_an_axis_of_the_grid_combine(preflight, text):
    status, answer = preflight(text, "--world-size=64")
    assert (status, answer["result"]) == (0, "nothing found"), answer["text"]
