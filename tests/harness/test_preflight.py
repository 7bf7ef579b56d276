"""`multirank preflight`: what real sizes mean at a width, and the small job that stands for it."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from fixtures import available, bugs
from fixtures.models import pretrained
from fixtures.preflight import planning, small, traits
from multirank import cli
from multirank.base.errors import BadInput
from multirank.base.failure import Failure
from multirank.base.installed import version
from multirank.bugs import entries
from multirank.bugs.marker import expect
from multirank.preflight import job, trial
from multirank.recipe import Recipe

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TWO_LAYERS = LLAMA_70B | {"num_hidden_layers": 2}
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 2}


def parse(recipe, world_size=512, *layout, **more):
    return job.lay_out(recipe, world_size, *layout, **more)


def planned(config, *words, **layout):
    available.need("AutoConfig", "transformers")
    return planning.plan(config, parse(*words, **layout))


def need_a_plan_for_experts():
    available.need("AutoConfig", "transformers")
    available.need_argument(
        available.need("DistributedConfig", "transformers.distributed"), "ep_size"
    )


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
        (["fsdp2", 64, None, None, 5], "64 does not divide by 1 TP x 1 replicas x 5 stages"),
        (["pipeline", 64, None, None, 4], "16 times as many ranks, and no FSDP"),
        (["fsdp2", 64, 8, None, None, 4], "--ep 4 must be a multiple of 8 TP"),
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
    def run(*words, config=TWO_LAYERS, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        status = cli.main(["preflight", str(tmp_path), *words, "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_a_sound_job_passes_and_is_told_what_was_not_shown(preflight):
    status, answer = preflight("fsdp2-mixed", "--world-size=512", config=LLAMA_70B)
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


def test_a_model_that_no_plan_fits_is_not_checked():
    plan = planned({"model_type": "gpt2", "n_layer": 2}, "fsdp2", 64, 2)
    assert (plan.refusals, plan.train) == ([], None)
    assert "gpt2 has no plan for TP" in plan.cannot_check[0]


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


def test_a_pipeline_has_stages():
    assert str(parse("pp", 64)).endswith("(64 stages)")
    assert str(parse("fsdp2 pp", 64)).endswith("(32 shards x 2 stages)")
    assert parse("fsdp2", 64, stages=4) == parse("fsdp2 gpipe", 64, stages=4)
    assert parse("fsdp2", 64, 2, stages=4).shards == 8


@pytest.mark.parametrize(
    ("changes", "recipe", "cause"),
    [
        ({"num_key_value_heads": 5}, "fsdp2", "=64 is no multiple of num_key_value_heads=5"),
        ({}, "pp", "2 layers are too few for 64 stages"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "fsdp2", "as gptq"),
        ({"quantization_config": {"load_in_4bit": True}}, "ddp", "as bitsandbytes"),
    ],
)
def test_a_config_that_cannot_train_would_fail(preflight, changes, recipe, cause):
    status, answer = preflight(recipe, "--world-size=64", **changes)
    assert (status, answer["result"]) == (1, "would fail")
    assert cause in answer["reasons"][0]


def test_quantization_that_may_train_is_not_checked(preflight):
    status, answer = preflight("ddp", "--world-size=8", quantization_config={"quant_method": "new"})
    assert status == 3
    assert "does not apply quantization_config" in answer["reasons"][0]


@pytest.mark.slow
def test_real_sizes_that_no_rule_foresees_fail_on_fake_tensors():
    (refusal,) = planned(MIXTRAL | {"num_experts_per_tok": 9}, "fsdp2", 8).refusals
    assert "at its real sizes, the model fails even on one process" in refusal


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "does not load bert as a causal language model"),
        ({"model_type": "t5"}, "does not load t5 as a causal language model"),
        ({"model_type": "vit"}, "does not load vit as a causal language model"),
        (TWO_LAYERS | {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequence"),
        ({"model_type": "mine", "auto_map": {}}, "runs no code of a model's own"),
        ({"model_type": "next", "transformers_version": "99.0"}, "was saved by 99.0"),
    ],
)
def test_a_model_that_we_cannot_build_gets_one_line(preflight, config, cause):
    status, answer = preflight("fsdp2", "--world-size=8", config=config)
    (line,) = answer["text"].splitlines()
    assert status == 3
    assert cause in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"model_type": "lama"}, "check its spelling"), ({"pad_token_id": 10**6}, "builds no llama")],
)
def test_a_config_that_builds_nothing_is_bad_input(changes, cause):
    with pytest.raises(BadInput, match=cause):
        planned(TWO_LAYERS | changes, "fsdp2")


def test_the_small_model_keeps_settings_and_names_those_that_it_cannot():
    changes = {"use_cache": True, "attention_dropout": 0.1, "num_kv_shared_layers": 1}
    real = sized("fsdp2", 64, 2, **changes)
    like = small.like(real)
    assert (like.config.use_cache, like.config.attention_dropout) == (True, 0.1)
    assert list(small.changes(real.model.config, like)) == [
        "num_kv_shared_layers is 0 in the small model, not 1",
        "it ran with attention_dropout, but was compared without: masks differ by rank",
    ]


@pytest.mark.slow
def test_a_table_for_each_rotary_dimension_survives_shrinking():
    table = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = available.need("Phi3Config", "transformers")(num_hidden_layers=2, rope_scaling=table)
    like = small.like(traits.Sized(config, parse("fsdp2", 8)))
    assert like.config.rope_scaling["long_factor"] == table["long_factor"]


def test_the_largest_awkward_tensor_is_named_first():
    (advice,) = sized("fsdp2", 24, vocab_size=1000, hidden_size=4096).advice()
    assert advice.startswith("24 shards are uneven in model.layers.0.mlp.gate_proj.weight (28672")


def test_a_models_own_plan_decides_what_must_divide():
    phi3 = {"model_type": "phi3", "num_hidden_layers": 2, "num_key_value_heads": 4}
    config = available.need("AutoConfig", "transformers").for_model
    assert list(traits.Sized(config(**phi3), parse("tp", 8)).refusals()) == []  # it gathers heads
    gemma = config("gemma2", num_hidden_layers=2)
    assert "num_key_value_heads=4 over 8" in next(traits.Sized(gemma, parse("tp", 8)).refusals())


def test_experts_are_spread_over_as_many_ranks_as_divide_them():
    need_a_plan_for_experts()
    config = available.need("AutoConfig", "transformers").for_model(**MIXTRAL)
    assert traits.Sized(config, parse("fsdp2 ep", 64)).job.ep == 8
    (refusal,) = traits.Sized(config, parse("fsdp2", 64, ep=16)).refusals()
    assert refusal.startswith("16 ranks do not divide the experts")


@pytest.mark.parametrize(
    ("error", "is_ours"),
    [
        ("torch._inductor.exc.InvalidCxxCompiler: No working C++ compiler found", True),
        ("OSError: [Errno 28] No space left on device", True),
        ("RuntimeError: got mixed torch.Tensor and DTensor", False),
    ],
)
def test_a_fault_of_this_machine_is_not_the_jobs(error, is_ours):
    assert bool(trial.not_the_jobs_fault(Failure([error]))) == is_ours


@pytest.mark.slow
def test_a_machine_without_a_compiler_cannot_check(preflight, monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("a GPU's kernels need no C++ compiler")
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    status, answer = preflight("ddp-adamw8bit", "--world-size=8")
    assert (status, answer["result"]) == (3, "not checked"), answer["text"]
    assert "C++ compiler" in answer["reasons"][0]


@pytest.mark.slow
def test_recomputation_with_the_cache_on_meets_the_bug_of_this_release(preflight):
    report = "huggingface/transformers#34928"
    status, answer = preflight("fsdp2-recompute", "--world-size=8", attention_dropout=0.1)
    has_it = bool(entries.load()[report].triggers_on(version))
    assert status == has_it, answer["text"]
    assert [bug["id"] for bug in answer["met"]] == [report] * has_it


@pytest.mark.slow
def test_mixtral_trains_with_its_own_plan_for_experts(torchrun, tmp_path):
    need_a_plan_for_experts()
    plan = planned(MIXTRAL, "fsdp2-experts", 8)
    assert "split by its own plan" in plan.small
    plan.train(torchrun, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param("gemma3", marks=expect(*bugs.of_model("gemma3", Recipe.of("tp"))))]
)
def test_gemma_3_trains_with_its_own_plan(torchrun, tmp_path, kind):
    available.need("Gemma3Config", "transformers")
    if "tp" not in pretrained.plans(kind):
        pytest.skip("this Gemma 3 has no plan")
    plan = planned({"model_type": kind, "text_config": {"num_hidden_layers": 2}}, "tp", 4)
    assert "split by its own plan" in plan.small
    plan.train(torchrun, tmp_path)


@pytest.mark.slow
def test_sigterm_leaves_no_process_and_no_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TWO_LAYERS))
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "multirank", "preflight", str(tmp_path), "ddp", "--world-size=8"]
    with subprocess.Popen(words, env=os.environ | {"TMPDIR": str(scratch)}) as command:
        while len(started := psutil.Process(command.pid).children(recursive=True)) < 2:
            assert command.poll() is None, "it ended before it had started its ranks"
            time.sleep(0.1)
        command.send_signal(signal.SIGTERM)
    assert command.returncode == 130
    assert psutil.wait_procs(started, timeout=30)[1] == []
    assert [path.name for path in scratch.iterdir() if "torchinductor" not in path.name] == []
