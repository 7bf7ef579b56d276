"""From a model's name, as people write it, to transformers' names for its architecture.

page/recipe.js looks a name up in the same table, in the same way.
"""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

NOISE = r".*/(?=.)|.*distill|(?<![a-z\d.])(?:\d+x|[ae])?\d+(?:\.\d+)?[bmke](?![a-z])"
"""An owner, a teacher or a size. The 2 of gemma-2b is no version."""
SPARSE = r"(?<![a-z])a\d+(?:\.\d+)?b"
"""Active parameters, as in Qwen3-30B-A3B, mean a mixture of experts."""
_BUILT_AS = {
    **dict.fromkeys(("llama2", "llama3", "codellama", "tinyllama", "smollm", "vicuna"), "llama"),
    **dict.fromkeys(("qwen15", "qwen25", "qwq"), "qwen2"),
    **dict.fromkeys(("deepseekr1", "kimik2"), "deepseek_v3"),
    "phi4": "phi3",
    "pythia": "gpt_neox",
}


def table(architectures: Collection[str]) -> dict[str, list[str]]:
    """By each name without its separators. `gemma3` and `gemma3_text` are one family."""
    found: dict[str, list[str]] = {}
    for name in sorted(architectures):
        found.setdefault(re.sub(r"[\W_]", "", name.removesuffix("_text")), []).append(name)
    others = {name: found.get(built.replace("_", "")) for name, built in _BUILT_AS.items()}
    return found | {name: family for name, family in others.items() if family}


def find(name: str, architectures: Collection[str]) -> list[str]:
    """Raises ValueError, with the cause."""
    known = table(architectures)
    config = os.path.join(name, "config.json") if os.path.isdir(name) else name
    if config.endswith(".json") and os.path.isfile(config):
        name = _type_in(Path(config))
        family = next((family for family in known.values() if name in family), None)
    else:
        family = _by_name(name.lower(), known)
    if family is None:
        close = difflib.get_close_matches(name.lower().rpartition("/")[2], architectures)
        guess = f" Did you mean {' or '.join(close)}?" if close else ""
        raise ValueError(
            f"no stored run has an architecture like {name!r}.{guess} "
            "Give the model_type of its config.json, or leave --model out"
        )
    return family


def _by_name(name: str, known: dict[str, list[str]]) -> list[str] | None:
    """The longest run of its parts that is a family's name."""
    parts = re.findall(r"[a-z]+|\d+", re.sub(NOISE, " ", name))
    runs = ("".join(parts[a:b]) for a in range(len(parts)) for b in range(a + 1, len(parts) + 1))
    key = max((run for run in runs if run in known), key=len, default="")
    return (re.search(SPARSE, name) and known.get(f"{key}moe")) or known.get(key)


def _type_in(config: Path) -> str:
    try:
        return str(json.loads(config.read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{config} is no JSON with a model_type") from None
