"""The upstream bugs that single architectures have. docs/architectures.md says how to add one."""

from functools import partial

from fixtures import bugs

UNREPORTED = ("unreported", "2026-12-27")
GRADIENT = {"step": 1, "kind": "gradient"}


def of_a_plan(name, about, models):
    """A fault in loading these models with their own plan for tensor parallelism."""
    return partial(
        bugs.bug,
        f"unreported/{name}",
        about=about,
        needs="tp",
        provided=f"with transformers' own plan for {models}",
        upstream=UNREPORTED,
    )


unreduced = partial(
    of_a_plan,
    "plan-unreduced-gradient",
    "A parameter that all ranks hold, but apply to their own shard, silently gets a part of its "
    "gradient.\n\nWorkaround: add up that gradient over the ranks yourself.",
)
fused = partial(
    of_a_plan,
    "plan-fused-weights",
    "A fused weight is sharded before it is split, so a model loads wrong weights or fails to load."
    "\n\nWorkaround: load the model whole, then apply the plan.",
)
misfit = partial(
    of_a_plan,
    "plan-wrong-shapes",
    "A model's own plan leaves tensors of shapes that its forward pass does not expect.",
)
HOOKS = of_a_plan(
    "plan-replicated-modules",
    "A module that a plan leaves out can take and return only one tensor, so routers fail.",
    "Aria, DeepSeek-V3, dots1 or MiniMax",
)
TIED = of_a_plan(
    "plan-tied-output",
    "A model with tied embeddings fails in its output layer."
    "\n\nWorkaround: save the model with a separate output weight.",
    "a model with tied embeddings",
)
BIAS = of_a_plan(
    "plan-renamed-bias",
    "The first forward pass silently renames the bias of a row-wise layer, or drops it from the "
    "state dict.",
    "a model with biases",
)
TP, EXPERTS, FLOAT8 = "tp-eager", "tp-experts-eager", "fsdp2-float8-eager"

# Model types, recipes, and the marker.
BUGS = (
    (
        "apertus apertus1p5_text",
        TP,
        unreduced("Apertus")(
            when="transformers>=5.27", mismatch=GRADIENT | {"tensor": r".*\.act_fn\.alpha_[pn]"}
        ),
    ),
    (
        "exaone4 gemma3 gemma3_text qwen3 qwen3_moe qwen3_next",
        TP,
        unreduced("Qwen3, Gemma 3 or EXAONE 4")(
            when="transformers>=4.51,<5",
            mismatch=GRADIENT | {"tensor": r".*\.[qk]_norm\.weight"},
        ),
    ),
    # All heads share the rotary part of the key, and the error spreads to every layer below it.
    (
        "longcat_flash",
        TP,
        unreduced("LongCat-Flash")(
            when="transformers>=4.57,<5",
            mismatch=GRADIENT | {"tensor": r"model\.embed_tokens\.weight", "size": (0.001, 0.02)},
        ),
    ),
    (
        "minimax",
        TP,
        of_a_plan(
            "plan-trained-buffers",
            "Loading a model with a plan silently turns its saved buffers into trained parameters.",
            "a model that saves buffers, such as MiniMax",
        )(
            when="transformers>=4.57,<5",
            mismatch=GRADIENT | {"tensor": r".*_decay", "problem": "unexpected"},
        ),
    ),
    (
        "gemma3n_text",
        TP,
        of_a_plan(
            "plan-sparsity-by-shard",
            "Gemma 3n silently computes another function, as each rank sparsifies its own shard."
            "\n\nWorkaround: leave the MLPs of the sparse layers out of the plan.",
            "Gemma 3n",
        )(when="transformers>=4.57", mismatch={"step": 1, "kind": "loss"}),
    ),
    (
        "hrm_text",
        TP,
        fused("HRM")(
            when="transformers>=5.27",
            mismatch={"kind": "wrapped value", "tensor": r".*\.(q|k|v|gate|up)_proj\.weight"},
        ),
    ),
    (
        "param2moe sarvam_moe",
        f"{TP} {EXPERTS}",
        fused("Param2 or Sarvam")(
            when="transformers>=5.27",
            match="issues during automatic conversion of the weights",
            in_logs={"match": "split_with_sizes expects split_sizes to sum", "sure": False},
        ),
    ),
    (
        "llama4 llama4_text",
        TP,
        of_a_plan(
            "plan-llama4-in-place",
            "Llama 4 cannot be trained, as it adds in place to the output of its shared expert.",
            "Llama 4",
        )(
            when="transformers>=5.27",
            match=r"Output 0 of _ToTorchTensor\w* is a view and is being modified inplace",
            where="modeling_llama4",
        ),
    ),
    (
        "doge",
        TP,
        misfit("Doge")(
            when="transformers>=5.27",
            match=r"The size of tensor a \(\d+\) must match the size of tensor b",
            where="modeling_doge",
            in_logs=(),
        ),
    ),
    (
        "doge",
        TP,
        misfit("Doge")(
            when="transformers>=4.57,<5",
            match=r"aten\.mul\.Tensor:? got mixed torch\.Tensor and DTensor",
            where="modeling_doge",
            in_logs=(),
        ),
    ),
    (
        "deepseek_v2",
        TP,
        misfit("DeepSeek-V2")(
            when="transformers>=4.57,<5",
            match=r"The size of tensor a \(\d+\) must match the size of tensor b",
            where="modeling_deepseek_v2",
            in_logs=(),
        ),
    ),
    (
        "qwen2_moe",
        TP,
        misfit("Qwen2-MoE")(
            when="transformers>=4.51,<5",
            match=r"shape '\[.*\]' is invalid for input of size",
            where="modeling_qwen2_moe",
            in_logs=(),
        ),
    ),
    (
        "starcoder2",
        TP,
        misfit("StarCoder2")(
            when="transformers>=4.51,<4.57",
            match="a and b must have same reduction dim",
            where="modeling_starcoder2",
            in_logs=(),
        ),
    ),
    (
        "deepseek_v3 dots1",
        TP,
        HOOKS(
            when="transformers>=4.53,<4.57",
            match="'tuple' object has no attribute 'to_local'",
            where="^_prepare_output_fn$",
        ),
    ),
    (
        "aria_text",
        TP,
        HOOKS(
            when="transformers>=4.53,<4.57",
            match="missing 1 required positional argument: 'tokens_per_expert'",
            in_logs=(),
        ),
    ),
    (
        "minimax",
        TP,
        HOOKS(
            when="transformers>=4.53,<4.57",
            match="IndexError: tuple index out of range",
            where="^_prepare_input_fn$",
            in_logs=(),
        ),
    ),
    (
        "cohere cohere2 gemma gemma2 gemma3 gemma3_text smollm3",
        TP,
        TIED(
            when="transformers>=4.53,<4.57",
            match=r"aten\.mm\.default:? got mixed torch\.Tensor and DTensor",
            in_logs=(),
        ),
    ),
    (
        "gpt_neox phi",
        TP,
        BIAS(
            when="transformers>=4.51,<4.57",
            mismatch=GRADIENT | {"tensor": r".*\._bias", "problem": "unexpected"},
        ),
    ),
    (
        "gpt_neox phi starcoder2",
        TP,
        BIAS(
            when="transformers>=4.57,<5",
            mismatch=GRADIENT | {"tensor": r".*\.(dense|o_proj)\.bias", "problem": "missing"},
        ),
    ),
    (
        "gemma3_text",
        "ddp-eager",
        bugs.bug(
            "huggingface/transformers#48162",
            when="transformers>=5.5,<5.17",
            mismatch=GRADIENT | {"tensor": r"model\.embed_tokens\.weight", "size": (0.05, 0.2)},
            about="Under DDP, some ranks silently get Gemma 3's two rotary buffers swapped, as "
            "each makes them in the order of a set.\n\nWorkaround: set `PYTHONHASHSEED=0`.",
            needs="ddp",
            provided="with a model that has two kinds of attention, such as Gemma 3",
            upstream=("fixed", "2026-12-29", "a pull request"),
        ),
    ),
    (
        "deepseek_v3 mixtral qwen3_moe",
        FLOAT8,
        bugs.bug(
            "unreported/float8-stacked-experts",
            when="transformers>=5.5",
            mismatch={
                "kind": "feature",
                "tensor": "the experts in .* were not converted to float8",
            },
            about="Converting a mixture of experts to float8 silently passes over the experts.",
            needs="float8 moe",
            provided="with a model of transformers",
            upstream=UNREPORTED,
        ),
    ),
)


def marks_of(model_type, recipe):
    return [
        mark
        for types, recipes, mark in BUGS
        if model_type in types.split() and recipe in recipes.split()
    ]
