"""The upstream bugs that the grid meets, each on the fewest ingredients that show it.

An ingredient is a value's id, or several of which any will do. docs/grid.md says how to add a rule.
"""

import math

from fixtures import bugs
from fixtures.grid.cells import (
    CHECKPOINTED,
    COMPILED_MODEL,
    FLOAT8,
    FLOAT8_MIXED,
    FSDP1,
    FSDP2,
    FSDP2_PIPELINE,
    GATHERED,
    LOW_BIT,
    PIPELINE,
    TP,
    all_but,
)
from fixtures.grid.rules import rule

BY_BLOCK = "compile-block compile-break"
IN_BF16 = f"bf16 {FLOAT8} mxfp8"

GRADIENT = {"step": 1, "kind": "gradient"}
EMBEDDING = r"model\.embed_tokens\.weight"
PARTIAL_NORM = (
    bugs.bug(
        "pytorch/pytorch#159856",
        needs="tp sp clip",
        upstream=("closed", "2026-12-26", "a pull request"),
    ),
    *("tp-sp", "tied fp32", "clip", "real"),
)
FOUR_BIT = "unreported/adamw4bit-dynamic-shape"
SYMBOLIC_SHAPE = {
    "when": "torchao>=0.12",
    "needs": "adamw4bit compile step",
    "upstream": ("unreported", "2026-12-26"),
    "in_logs": {"where": "torchao/optim|_new_buffer"},
    # Before torch 2.13, an assertion about the symbol comes first, at first without a message.
    "match": r"Expect size to be a plain tuple of ints|vr must not be None for symbol"
    r"|AssertionError:\s+from user code:\s+File \S+ line \d+, in \w*_new_buffer",
    "about": "Compiling AdamW4bit's step fails when two quantized parameters differ in shape."
    "\n\nWorkaround: leave the step uncompiled.",
}
# A kernel is given a null pointer. CUDA's words for that come later, and have not been seen.
NULL_POINTER = bugs.bug(
    "unreported/dtensor-local-type-guard",
    when="torch>=2.12",
    match=r"(?s)was killed by SIGSEGV.*in single_param_adam"
    "|CUDA.*an illegal memory access was encountered",
    about="torchao's optimizer segfaults when only some FSDP2 weights are gathered in float8."
    "\n\nWorkaround: turn `enable_fsdp_float8_all_gather` off.",
    needs="fsdp2 float8 sr|adamw8bit|adamw4bit|adamwfp8 gather",
    provided="if a plain weight has the shape of a float8 one",
    upstream=("unreported", "2026-12-26"),
    in_logs={
        "match": "Segmentation fault|SIGSEGV",
        "where": "^single_param_adam$",
        "hints": False,
    },
)
# DDP's split of the graph has to fall inside a float8 layer, so sizes decide which cells meet it.
SPLIT_IN_FLOAT8 = bugs.bug(
    "pytorch/ao#2586",
    when="torchao>=0.11,<0.13",
    match="AttributeError: 'bool' object has no attribute 'op'",
    where="backends/distributed",
    needs="ddp float8 compile model",
    upstream=("open", "2026-12-26"),
)
AS_REPORTED = {"when": "torchao>=0.9,<0.13", "match": r"RuntimeError: val\b"}
IN_OLDER_WORDS = {"when": "torchao>=0.7,<0.9", "match": r"attempting to run aten\.mul\.Tensor"}
EVALUATED_FIRST = (
    bugs.bug(
        "pytorch/pytorch#162822",
        about="A pipeline cannot train if its schedule's first call was `eval`."
        "\n\nWorkaround: take a training step first.",
        needs="pipeline",
        provided="if it evaluates before it trains",
        upstream=("fixed", "2026-12-29"),
        in_logs={
            "match": "has gradients None and is expecting|KeyError: 0",
            "where": "pipelining",
            "sure": False,
            "hints": False,
        },
    ),
    *(PIPELINE, "evaluate"),
)
STALE_STEP = bugs.bug(
    "unreported/precomputed-scale-guard",
    when="torch>=2.7,<2.12",
    where="_aot_autograd/runtime_wrappers",
    about="A compiled optimizer step fails the second time, once float8 scales are precomputed."
    "\n\nWorkaround: leave the step uncompiled.",
    needs="fsdp2 float8 gather compile step",
    provided="with precomputed scales",
    upstream=("unreported", "2026-12-27"),
    in_logs=(),
)


def divided_again(stages):
    """Each of three rounds divides what is there by its micro-batches, one for each stage."""
    factor = (1 + 1 / stages + 1 / stages**2) / 3
    return round(0.775 * factor, 2), round(1.285 * factor, 2)


RULES = (
    # The embedding's all-reduce is still pending as it enters the first compiled block, which then
    # drops its gradient: silently, or so that DTensor's backward trips over the gap.
    rule(
        bugs.PENDING_INPUT,
        *(TP, BY_BLOCK, "real"),
        mismatch=GRADIENT | {"tensor": EMBEDDING, "count": 1},
        match="'Tensor' object has no attribute '_local_tensor'",
    ),
    rule(
        bugs.PENDING_INPUT,
        *(TP, BY_BLOCK, "real"),
        mismatch=GRADIENT | {"tensor": EMBEDDING, "problem": "missing", "count": 1},
    ),
    # Under `nosync`, the gradients have been accumulated in fp32 by the time they are summed.
    rule(
        bugs.NARROW_TP_REDUCTION,
        *("fsdp2-tp", f"mixed {FLOAT8_MIXED}", "real threads64", all_but("nosync")),
    ),
    # A tied embedding's gradient is added to the head's, which is sharded as it should be.
    rule(
        "pytorch/pytorch#136237",
        *("fsdp2-tp", all_but("tied"), "real threads64"),
        when="torch>=2.5,<2.6",
        mismatch=GRADIENT | {"tensor": EMBEDDING, "size": (1, 1.5), "factor": (-0.1, 0.5)},
        about="Under FSDP2 with TP, a sharded embedding silently gets the gradient of other rows: "
        "FSDP2 takes the whole gradient for this rank's shard.",
        needs="fsdp2 tp",
        provided="with a sharded embedding",
        upstream=("fixed", "2026-12-29", "a pull request"),
    ),
    rule(bugs.SCALE_OVER_REPLICAS, "fsdp2-hsdp", GATHERED),
    rule(bugs.UNSHARDED_AMAX, TP, "float8-rowwise"),
    rule(
        "unreported/compiled-fsdp1-names",
        *("fsdp1", "compile-whole", CHECKPOINTED),
        when="torch>=2.5,<2.7",
        match=r"(?s)loading state_dict for OptimizedModule.*Missing key.*_orig_mod\.",
        where="^set_state_dict$",
        about="`set_state_dict` cannot load a checkpoint into a compiled FSDP1 model."
        "\n\nWorkaround: load it before compiling.",
        needs="fsdp1 compile whole resume",
        upstream=("unreported", "2026-12-29"),
        in_logs={"sure": False},
    ),
    rule(bugs.SHARDED_BF16_STATE, f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "real threads64"),
    # In a simulated job, only these shards are large enough to be quantized.
    rule(bugs.SHARDED_BF16_STATE, "tp tp-sp", IN_BF16, LOW_BIT, "first512 last512"),
    rule(bugs.ROUNDING_WITH_PLAIN_NUMBERS, f"{FSDP2} {TP}", "sr"),
    rule(bugs.ROUNDING_AS_INTEGERS, f"{FSDP2} {TP}", "sr"),
    rule(
        "pytorch/ao#1185",
        *(FSDP1, LOW_BIT, CHECKPOINTED),
        when="torchao>=0.7",
        match=r"OptimState\w+ dispatch: .* unimplemented .*op='aten\.cat'",
        where="fsdp/_optim_utils",
        about="FSDP1 cannot gather the state of a low-bit optimizer, so it cannot be saved."
        "\n\nWorkaround: use FSDP2.",
        needs="fsdp1 adamw8bit|adamw4bit|adamwfp8 save",
        upstream=("open", "2026-12-26"),
    ),
    # Without sequence parallelism, the norms' weights stay plain tensors among DTensors.
    rule(bugs.CLIPPING_PLAIN_AND_SHARDED, "tp", "clip"),
    # With sequence parallelism, the norms' gradients are partial sums as they are clipped.
    rule(
        "pytorch/pytorch#163374",
        *("tp-sp", "clip", "real"),
        when="torch>=2.5,<2.12",
        mismatch=GRADIENT | {"tensor": r".*layernorm\.weight", "factor": (10, math.inf)},
        about="Clipping silently leaves out the gradients of sequence-parallel norms: an in-place "
        "operation on a partial sum changes a copy.",
        needs="tp sp clip",
        upstream=("unknown", "2026-12-26", "the thread was not found"),
    ),
    # The norm comes out too large by the root of the number of ranks if all of it is partial, and
    # by very little if only the norms' gradients are.
    rule(
        *PARTIAL_NORM,
        when="torch>=2.5,<2.10",
        mismatch=GRADIENT
        | {"tensor": EMBEDDING, "factor": lambda n: (0.99 / n**0.5, 1.12 / n**0.5)},
        about="Clipping silently shrinks gradients too far under sequence parallelism: the norm of "
        "a partial sum is taken as the sum of its parts' norms.",
    ),
    rule(
        *PARTIAL_NORM,
        when="torch>=2.5,<2.10",
        mismatch=GRADIENT | {"tensor": EMBEDDING, "factor": (0.995, 1.005)},
    ),
    # The embedding's gradient is whole and its state sharded, so Adam's `lerp` redistributes.
    rule(
        "pytorch/pytorch#153603",
        *("tp tp-sp", LOW_BIT, "own llama", "real"),
        when="torch>=2.5,<2.9",
        mismatch={"step": 1, "kind": "low-bit update", "tensor": EMBEDDING, "factor": (0.7, 0.79)},
        about="torchao's optimizers silently take too small a step for an embedding under TP: "
        "DTensor reuses the scalar of an earlier call, and so Adam's first beta for its second.",
        needs="tp adamw8bit|adamw4bit|adamwfp8",
        provided="with a sharded embedding",
        upstream=("closed", "2026-12-26"),
    ),
    rule(bugs.LOADED_STATE_DTYPE, f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "resume reshard"),
    rule(
        "unreported/low-bit-full-state",
        *(f"{FSDP2} {TP}", LOW_BIT, "fullstate"),
        when="torchao>=0.7",
        match=r"OptimState\w+ dispatch: .* unimplemented .*op='aten\.split'",
        where="^distribute_tensor$",
        about="The full state dict of a low-bit optimizer can be saved, but not loaded into a "
        "sharded model.\n\nWorkaround: keep it sharded, with torch.distributed.checkpoint.",
        needs="fsdp2|tp adamw8bit|adamw4bit|adamwfp8 fullstate",
        upstream=("unreported", "2026-12-27"),
    ),
    rule(
        bugs.UNKNOWN_WRAPPER,
        *(f"{FSDP2} {TP}", LOW_BIT, "fullstate"),
        needs="fsdp2|tp adamw8bit|adamw4bit|adamwfp8 fullstate",
    ),
    rule(
        bugs.UNKNOWN_WRAPPER_IN_FLOAT8,
        *("tp-sp fsdp2-tp", f"float8 float8-gather {FLOAT8_MIXED}", "eager compile-step", "real"),
    ),
    rule(bugs.WEIGHTS_ONLY_LOAD, GATHERED, "resume reshard"),
    rule(bugs.LAST_STEP_DROPPED, "trainer"),
    # A pipeline alone has a stage on each rank. Under FSDP2 it has two, on any number of ranks.
    rule(
        *(bugs.DIVIDED_AGAIN, "pipeline-gpipe pipeline-1f1b", "accumulate"),
        mismatch=GRADIENT | {"factor": divided_again},
    ),
    rule(
        *(bugs.DIVIDED_AGAIN, FSDP2_PIPELINE, "accumulate"),
        mismatch=GRADIENT | {"factor": divided_again(2)},
    ),
    rule(
        *EVALUATED_FIRST,
        when="torch>=2.9,<2.10",
        match="^KeyError: 0|chunk_id before chunks have been configured",  # by stage
        where="^(get_bwd_recv_ops|backward_one_chunk)$",
    ),
    # Its fix left the buffers that receive a stage's input without gradients.
    rule(*EVALUATED_FIRST, when="torch>=2.10,<2.12", match="has gradients None and is expecting"),
    rule(
        "pytorch/pytorch#155205",
        *("fsdp2-experts", COMPILED_MODEL),
        when="torch>=2.7,<2.9",
        match=r"(?s)all_to_all_single.*isIntList\(\) INTERNAL ASSERT FAILED",
        about="Compiling fails in an all-to-all whose sizes come from the data, as those of "
        "experts do.\n\nWorkaround: leave the exchange of tokens uncompiled.",
        needs="moe compile",
        provided="with experts spread over ranks",
        upstream=("closed", "2026-12-27"),
    ),
    rule(SPLIT_IN_FLOAT8, "float8", "compile-whole", "llama", "trainer"),
    rule(
        *(SPLIT_IN_FLOAT8, "float8-mixed", "compile-whole", "lora", "trainer"),
        when="torchao>=0.10,<0.13",
    ),
    rule(SPLIT_IN_FLOAT8, "float8-mixed", "compile-whole", "llama", "trainer", **IN_OLDER_WORDS),
    rule(SPLIT_IN_FLOAT8, "ddp", FLOAT8_MIXED, COMPILED_MODEL, "own tied", "reshard"),
    rule(SPLIT_IN_FLOAT8, "ddp", FLOAT8_MIXED, COMPILED_MODEL, "lora", "reshard", **AS_REPORTED),
    rule(
        *(STALE_STEP, "float8-mixed-precomputed", "adamw adamw-foreach", "compile-step", "real"),
        match=r"too many values to unpack \(expected \d\d|The size of tensor a .* must match",
    ),
    # Here the step is compiled again, and tracing trips over the real scale.
    rule(
        *(STALE_STEP, "float8-mixed-precomputed", "adamw adamw-foreach", "compile-step", "real"),
        when="torch>=2.6,<2.7",
        match=r"convert all Tensors to FakeTensors.*_local_scalar_dense",
        where="^__tensor_flatten__$",
    ),
    rule(
        *(STALE_STEP, "float8-mixed-precomputed", "muon", "compile-step", "real"),
        match=r"output with shape \[\] doesn't match the broadcast shape",
    ),
    rule(bugs.UNPADDED_GATHER, GATHERED, "ragged"),
    rule(bugs.REFUSED_GATHER, GATHERED, "ragged fewrows"),
    rule(bugs.EMPTY_GATHER, GATHERED, "fewrows"),
    rule(bugs.TWO_BASES_ON_EVEN, FSDP2, "compile-step"),
    rule(bugs.TWO_BASES_ON_UNEVEN, FSDP2, "compile-step", "uneven fewrows", "real"),
    rule(bugs.TENSOR_RATE, f"{LOW_BIT} sr", CHECKPOINTED),
    rule(
        "unreported/from-local-keyword",
        *(f"{FSDP2} {TP}", f"{LOW_BIT} sr", "compile-step"),
        when="torch>=2.5,<2.12",
        match=r"TensorVariable\(\) is not a constant",
        where="^handle_from_local$",
        about="Compiling the step of one of torchao's optimizers fails on DTensor parameters."
        "\n\nWorkaround: leave the step uncompiled.",
        needs="fsdp2|tp adamw8bit|adamw4bit|adamwfp8|sr compile step",
        upstream=("unreported", "2026-12-26"),
    ),
    rule(
        "pytorch/pytorch#150490",
        *("fsdp2-tp", "uneven ragged fewrows"),
        when="torch>=2.5,<2.8",
        match=r"FSDP\+TP sharding does not support uneven sharding",
        about="FSDP2 with TP refuses a weight whose rows the ranks do not divide."
        "\n\nWorkaround: pad the weight, such as a vocabulary, to a multiple of all ranks.",
        needs="fsdp2 tp uneven",
        upstream=("closed", "2026-12-26", "a pull request"),
    ),
    rule(
        "pytorch/pytorch#163843",
        *("fsdp2-tp", "ragged fewrows"),
        when="torch>=2.8,<2.10",
        mismatch={"kind": "wrapped value", "tensor": r"bottleneck\.mlp\.up_proj\.weight"},
        match=r'(?s)While copying the parameter named "bottleneck\.mlp\.up_proj.*size of tensor a',
        about="Under FSDP2 with TP, the rows of an uneven weight are silently gathered out of "
        "order, and whole weights cannot be loaded.\n\nWorkaround: pad the weight.",
        needs="fsdp2 tp uneven",
        upstream=("fixed", "2026-12-29", "a pull request"),
        in_logs=(),
    ),
    rule(
        "unreported/strided-shard-padding",
        *("fsdp2-tp", "ragged fewrows", "meta fullstate"),
        when="torch>=2.10",
        match="^AssertionError",
        where="^_shard_tensor$",
        about="Under FSDP2 with TP, whole weights cannot be loaded into a layer whose rows the "
        "ranks do not divide.\n\nWorkaround: load a sharded checkpoint.",
        needs="fsdp2 tp uneven fullstate",
        upstream=("unreported", "2026-12-27"),
    ),
    rule(
        "pytorch/torchtitan#534",
        *("fsdp2-tp", "compile-whole"),
        when="torch>=2.5",
        match=r"(?s)Mixing fake modes NYI.*While executing %embedding"
        "|redistribute_fn_with_prim_types.*MaskPartial",
        about="Compiling a whole model under FSDP2 with TP fails in the sharded embedding.",
        needs="fsdp2 tp compile whole",
        upstream=("open", "2026-12-26"),
    ),
    rule(NULL_POINTER, "float8-gather", "sr", "even onerow", "real"),
    rule(
        NULL_POINTER,
        "float8-mixed-gather float8-mixed-precomputed",
        LOW_BIT,
        "even onerow",
        "own llama tied moe",
        "real",
    ),
    rule(
        "unreported/low-bit-state-dtype",
        *(f"{FSDP2} {TP}", IN_BF16, LOW_BIT, "compile-step", "real"),
        when="torchao>=0.17",
        match=r"lerp.*OptimState.*expected dtype torch\.bfloat16 for `end`, but got .*float32",
        about="Compiling a low-bit optimizer's step fails on sharded bf16 parameters."
        "\n\nWorkaround: keep the parameters in fp32.",
        needs="fsdp2|tp bf16 adamw8bit|adamw4bit|adamwfp8 compile step",
        upstream=("unreported", "2026-12-26"),
        in_logs={"sure": False},  # ao#3314 has these words too
    ),
    # Attention counts as a random operation, even without dropout.
    rule(
        "unreported/recomputed-random-mesh",
        *(TP, "compile-whole compile-block", "recompute", "real"),
        when="torch>=2.12,<2.14",
        match="expected all tensors_saved_with_vc_check to be Tensors",
        about="A compiled block with activation checkpointing fails under TP, if it has attention "
        "or dropout. With dropout, torch 2.14 to 2.16 fail too."
        "\n\nWorkaround: compile the block first, and checkpoint the compiled block.",
        needs="tp compile model recompute",
        upstream=("unreported", "2026-12-29"),
    ),
    rule(
        "unreported/low-bit-unbound-size",
        *(TP, "adamw8bit adamwfp8", "compile-step", "inductor", "real"),
        when="torch>=2.12,<2.14",
        match=r"NameError: name 's\d+' is not defined",
        where="^_new_buffer$",
        about="A low-bit optimizer's step fails under Inductor when two sharded parameters differ "
        "in shape.\n\nWorkaround: leave the step uncompiled.",
        needs="tp adamw8bit|adamwfp8 compile step inductor",
        upstream=("unreported", "2026-12-29"),
    ),
    # Either way, the shards that are quantized come in two shapes.
    rule(FOUR_BIT, "adamw4bit", "compile-step", f"fsdp1 {TP}", "real", **SYMBOLIC_SHAPE),
    rule(FOUR_BIT, "adamw4bit", "compile-step", "uneven", "real", **SYMBOLIC_SHAPE),
)
