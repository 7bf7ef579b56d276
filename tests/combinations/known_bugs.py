"""The upstream bugs that the grid meets, each on the fewest ingredients that show it.

An ingredient is a value's id, or several of which any will do. docs/grid.md says how to add a rule.
"""

from fixtures.grid.cells import FLOAT8, FSDP2, LOW_BIT, TP
from fixtures.grid.rules import rule

BY_BLOCK = "compile-block compile-break"
IN_BF16 = f"bf16 {FLOAT8}"

STATE_DTYPE = {
    "when": "torchao>=0.17",
    "match": r"OptimState\w+ dispatch: .* unimplemented .*op='aten\.view', overload='dtype'",
}
TWO_BASES = {"match": "AssertionError: 2 != 1", "where": "symbolic_shapes"}
FOUR_BIT = "unreported/adamw4bit-dynamic-shape"
SYMBOLIC_SHAPE = {
    "when": "torch>=2.9",
    # Before torch 2.13, an assertion about the symbol comes first, at first without a message.
    "match": r"Expect size to be a plain tuple of ints|vr must not be None for symbol"
    r"|AssertionError:\s+from user code:\s+File \S+ line \d+, in \w*_new_buffer",
    "about": "Compiling AdamW4bit's step fails when two quantized parameters differ in shape."
    "\n\nWorkaround: leave the step uncompiled.",
}

RULES = (
    # The embedding's all-reduce is still pending as it enters the first compiled block, which then
    # drops its gradient: silently, or so that DTensor's backward trips over the gap.
    rule(
        "pytorch/pytorch#191113",
        *(TP, BY_BLOCK, "real"),
        match=r"Mismatch: step 1: the gradient of model\.embed_tokens\.weight .*; 1 off in"
        "|'Tensor' object has no attribute '_local_tensor'",
        when="torch>=2.12",
    ),
    rule("pytorch/ao#4216", f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "real", **STATE_DTYPE),
    # In a simulated job, only these shards are large enough to be quantized.
    rule("pytorch/ao#4216", "tp tp-sp", IN_BF16, LOW_BIT, "first512 last512", **STATE_DTYPE),
    rule(
        "pytorch/ao#2296",
        *(f"{FSDP2} {TP}", "sr"),
        when=["torch>=2.7", "torchao>=0.7,<0.16"],
        match=r"aten\.lt\.Tensor:? got mixed torch\.Tensor and DTensor",
    ),
    rule(
        "pytorch/ao#1505",
        *(f"{FSDP2} {TP}", "sr"),
        when=["torch>=2.5,<2.7", "torchao>=0.7,<0.16"],
        match=r"aten\.view\.dtype does not have a sharding strategy",
    ),
    rule(
        "pytorch/ao#1185",
        *("fsdp1", LOW_BIT, "resume"),
        when="torchao>=0.7",
        match=r"OptimState\w+ dispatch: .* unimplemented .*op='aten\.cat'",
        where="fsdp/_optim_utils",
        about="FSDP1 cannot gather the state of a low-bit optimizer, so it cannot be saved."
        "\n\nWorkaround: use FSDP2.",
    ),
    # Without sequence parallelism, the norms' weights stay plain tensors among DTensors.
    rule(
        "meta-pytorch/torchtune#2420",
        *("tp", "clip"),
        when="torch>=2.5",
        match=r"got mixed torch\.Tensor and DTensor",
        where="clip_grad",
    ),
    # With sequence parallelism, the norms' gradients are partial sums as they are clipped.
    rule(
        "pytorch/pytorch#163374",
        *("tp-sp", "clip", "real"),
        when="torch>=2.5,<2.12",
        match=r"step 1: the gradient of .*layernorm\.weight .* \(it is \d\d+\.\d+ times",
        about="Clipping silently leaves out the gradients of sequence-parallel norms: an in-place "
        "operation on a partial sum changes a copy.",
    ),
    rule(
        "pytorch/pytorch#159856",
        *("tp-sp", "tied fp32", "clip", "real"),
        when="torch>=2.5,<2.10",
        match=r"step 1: the gradient of model\.embed_tokens\.weight .* \(it is (0\.7\d|1\.00) ",
        about="Clipping silently shrinks gradients too far under sequence parallelism: the norm of "
        "a partial sum is taken as the sum of its parts' norms.",
    ),
    # The embedding's gradient is whole and its state sharded, so Adam's `lerp` redistributes.
    rule(
        "pytorch/pytorch#153603",
        *("tp tp-sp", LOW_BIT, "own llama", "real"),
        when="torch>=2.5,<2.9",
        match=r"step 1: the low-bit update of model\.embed_tokens\.weight .* \(it is 0\.7\d times",
        about="torchao's optimizers silently take too small a step for an embedding under TP: "
        "DTensor reuses the scalar of an earlier call, and so Adam's first beta for its second.",
    ),
    rule(
        "pytorch/ao#3314",
        *(f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "resume"),
        when=["torch>=2.6", "torchao<0.17"],
        match=r"(?s)lerp.*expected dtype torch\.bfloat16 for `end`"
        r"|Sharding propagation failed for Op\(op=aten\.lerp",
    ),
    rule(
        "pytorch/torchtitan#1414",
        *("float8-gather", "resume"),
        when="torchao>=0.5,<0.13",
        match="(?s)Weights only load failed.*WeightWithDynamicFloat8CastTensor",
    ),
    rule("pytorch/ao#652", FSDP2, "compile-step", "real", when="torch>=2.5,<2.6", **TWO_BASES),
    rule(
        "pytorch/ao#652",
        *(FSDP2, "compile-step", "uneven", "real"),
        when="torch>=2.5,<2.10",
        **TWO_BASES,
    ),
    rule(
        "pytorch/pytorch#139575",
        *(LOW_BIT, "resume"),
        when="torch>=2.5,<2.6",
        match="lr was changed to a non-Tensor object",
        where="_init_optim_state",
    ),
    rule(
        "unreported/from-local-keyword",
        *(f"{FSDP2} {TP}", f"{LOW_BIT} sr", "compile-step"),
        when="torch>=2.6,<2.12",
        match=r"TensorVariable\(\) is not a constant",
        where="^handle_from_local$",
        about="Compiling the step of one of torchao's optimizers fails on DTensor parameters."
        "\n\nWorkaround: leave the step uncompiled.",
    ),
    rule(
        "pytorch/pytorch#150490",
        *("fsdp2-tp", "uneven"),
        when="torch>=2.5,<2.8",
        match=r"FSDP\+TP sharding does not support uneven sharding",
        about="FSDP2 with TP refuses a weight whose rows the ranks do not divide."
        "\n\nWorkaround: pad the weight, such as a vocabulary, to a multiple of all ranks.",
    ),
    rule(
        "pytorch/torchtitan#534",
        *("fsdp2-tp", "compile-whole"),
        when="torch>=2.5",
        match=r"(?s)Mixing fake modes NYI.*While executing %embedding"
        "|redistribute_fn_with_prim_types.*MaskPartial",
        about="Compiling a whole model under FSDP2 with TP fails in the sharded embedding.",
    ),
    rule(
        "unreported/dtensor-local-type-guard",
        *("float8-gather", "sr", "even onerow", "real"),
        when="torch>=2.12",
        match="was killed by SIGSEGV",
        where="^single_param_adam$",
        about="torchao's optimizer segfaults when only some FSDP2 weights are gathered in float8."
        "\n\nWorkaround: turn `enable_fsdp_float8_all_gather` off.",
    ),
    rule(
        "unreported/low-bit-state-dtype",
        *(f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "compile-step", "real"),
        when="torchao>=0.17",
        match=r"lerp.*OptimState.*expected dtype torch\.bfloat16 for `end`, but got .*float32",
        about="Compiling a low-bit optimizer's step fails on sharded bf16 parameters."
        "\n\nWorkaround: keep the parameters in fp32.",
    ),
    # Either way, the shards that are quantized come in two shapes.
    rule(FOUR_BIT, "adamw4bit", "compile-step", f"fsdp1 {TP}", "real", **SYMBOLIC_SHAPE),
    rule(FOUR_BIT, "adamw4bit", "compile-step", "uneven", "real", **SYMBOLIC_SHAPE),
)
