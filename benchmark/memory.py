"""Holds `preflight`'s memory estimates against the H100 runs that torchtitan has published.

    python -m benchmark.memory [ROW...]

The figures are those of its benchmarks/llama3_h100_202412_torchtitan.md: the most that CUDA's
allocator had reserved on any rank. Rows with context parallelism, async TP alone or an interleaved
schedule are left out, as preflight has none of those.
"""

from __future__ import annotations

import sys
from typing import Any

from multirank import suite
from multirank.preflight import fit, job, trial


def llama(hidden: int, inner: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": hidden // 128, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 128256, "max_position_embeddings": 131072}
    return {"model_type": "llama", **sizes}


MODELS = {
    "8B": llama(4096, 14336, 32),
    "70B": llama(8192, 28672, 80),
    "405B": llama(16384, 53248, 126),
}
_EAGER, _COMPILED = "fsdp2-mixed", "fsdp2-mixed-compile"
_FLOAT8 = f"{_COMPILED}-float8-precomputed"
_SELECTIVE: dict[str, Any] = {"selective": True}
# torchtitan's table, the model, recipe, ranks and their layout, batch, length, and its GiB.
ROWS: list[tuple[int, str, str, int, dict[str, Any], int, int, float]] = [
    (1, "8B", _EAGER, 8, _SELECTIVE, 2, 8192, 82.4),
    (3, "8B", _EAGER, 128, _SELECTIVE, 2, 8192, 67.0),
    (1, "8B", _COMPILED, 8, _SELECTIVE, 2, 8192, 77.0),
    (3, "8B", _COMPILED, 128, _SELECTIVE, 2, 8192, 62.0),
    (1, "8B", _FLOAT8, 8, _SELECTIVE, 2, 8192, 76.8),
    (3, "8B", _FLOAT8, 128, _SELECTIVE, 2, 8192, 61.8),
    (2, "8B", f"{_FLOAT8}-recompute", 8, {}, 1, 32768, 83.9),
    (4, "70B", f"{_FLOAT8}-recompute", 256, {"tp": 8}, 16, 8192, 71.9),
    (5, "405B", f"{_FLOAT8}-recompute-1f1b", 512, {"tp": 8, "stages": 8}, 32, 8192, 82.5),
    (6, "405B", f"{_FLOAT8}-recompute-1f1b", 512, {"tp": 8, "stages": 8}, 8, 32768, 75.3),
]


def estimate(
    config: dict[str, Any], recipe: str, ranks: int, batch: int, length: int, **layout: Any
) -> float:
    asked = job.lay_out(recipe, ranks, **layout)
    plan = suite.load(suite.PREFLIGHT).plan(config, asked, fit.Load(batch, length))
    plan.train = None
    if not (tried := trial.of(plan)).peaks:
        sys.exit(f"no estimate: {plan.refusals or tried.cannot_check or plan.cannot_check}")
    return max(peak.total for peak in tried.peaks)


def main() -> None:
    print("| table | job | published | estimate | error |\n" + "| --- " * 5 + "|")
    for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(ROWS)):
        table, model, recipe, ranks, layout, batch, length, published = ROWS[number]
        asked = job.lay_out(recipe, ranks, **layout)
        found = estimate(MODELS[model], recipe, ranks, batch, length, **layout)
        figures = f"{published} | {found:.1f} | {found / published - 1:+.0%}"
        print(f"| {table} | {model}, {asked}, {batch} x {length} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
