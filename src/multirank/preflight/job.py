"""A user's job: its config, its recipe, and how it lays out its ranks."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multirank.base.errors import BadInput
from multirank.recipe import GRIDS_OWN, KINDS, LOW_BIT, Recipe

_FROM_THE_CONFIG = ("llama", "tied", "moe", *KINDS["shape"])
# What is added to a recipe that has the first, in this order.
_DEFAULTS = {
    "!ddp !fsdp1 !fsdp2 context": "fsdp2",
    "!ddp !fsdp1 !fsdp2 !tp experts": "fsdp2",
    "!ddp !fsdp1 !fsdp2 !tp !pipeline": "ddp",
    "pipeline !1f1b": "gpipe",
    "!mixed !bf16": "fp32",
    f"!{LOW_BIT.replace('|', ' !')} !muon !adafactor !sr": "adamw",
    "!compile": "eager",
    "compile": "compile",
    "model !whole": "block",
    "compile !inductor": "aot",
}


@dataclass(frozen=True)
class TrainingJob:
    recipe: Recipe
    shards: int
    """Ranks over which FSDP splits each weight; 1 without FSDP."""
    tp: int
    replicas: int
    stages: int = 1
    ep: int | None = None
    """Of the ranks for shards and TP, how many hold different experts. None is as many as can."""

    @property
    def ranks(self) -> int:
        return self.shards * self.tp * self.replicas * self.stages

    def __str__(self) -> str:
        names = ("shards", "TP", "replicas", "stages")
        counts = zip((self.shards, self.tp, self.replicas, self.stages), names, strict=True)
        layout = " x ".join(f"{count} {name}" for count, name in counts if count > 1)
        layout += f", experts over {self.ep}" if self.ep else ""
        return f"{self.recipe} on {self.ranks} ranks ({layout})"


def lay_out(
    text: str,
    size: int,
    tp: int | None = None,
    replicas: int | None = None,
    stages: int | None = None,
    ep: int | None = None,
    selective: bool = False,
) -> TrainingJob:
    """Raises BadInput, with the cause."""
    counts = {"world-size": (size, 2), "tp": (tp, 1), "replicas": (replicas, 1)}
    counts |= {"stages": (stages, 1), "ep": (ep, 1)}
    for option, (count, least) in counts.items():
        if count is not None and count < least:
            raise BadInput(f"--{option} must be {least} or more, not {count}")
    implied = {"tp": (tp or 1) > 1, "pipeline": (stages or 1) > 1, "experts": (ep or 1) > 1}
    implied |= {"recompute": selective, "selective": selective}
    recipe = _recipe(text, [word for word in implied if implied[word]], replicas or 1)
    name = "-".join(word for word in recipe.given if word in KINDS["parallelism"])
    if recipe.has("tp !ddp !fsdp1 !fsdp2 !pipeline"):
        tp = tp or size
    if recipe.has("pipeline") and stages is None:
        is_alone = recipe.has("!fsdp1 !fsdp2") and (replicas or recipe.has("!ddp"))
        stages = max(size // ((tp or 1) * (replicas or 1)), 2) if is_alone else 2
    tp, stages = tp or 1, stages or 1
    replicas = replicas or (max(size // (tp * stages), 1) if recipe.has("ddp") else 1)
    needed = {"tp": ("tp", tp), "hsdp": ("replicas", replicas), "pipeline": ("stages", stages)}
    for word, (option, count) in (needed | {"experts": ("ep", ep or 2)}).items():
        if recipe.has(word) and count < 2:
            raise BadInput(f"{name} needs --{option}, of 2 or more")
    others = f"{tp} TP x {replicas} replicas" + f" x {stages} stages" * (stages > 1)
    shards, left = divmod(size, tp * replicas * stages)
    if left:
        raise BadInput(f"--world-size {size} does not divide by {others}")
    if recipe.has("fsdp1|fsdp2") != (shards > 1):
        problem = "no ranks" if shards == 1 else f"{shards} times as many ranks, and no FSDP,"
        raise BadInput(f"{name} with {others} leaves {problem} to shard over")
    ep = ep if recipe.has("experts") else None
    if ep and (ep % tp or shards * tp % ep):
        raise BadInput(f"--ep {ep} must be a multiple of {tp} TP, and divide {shards * tp} ranks")
    return TrainingJob(recipe, shards, tp, replicas, stages, ep)


def _recipe(text: str, implied: list[str], replicas: int) -> Recipe:
    try:
        recipe = Recipe.parse(text).without(*GRIDS_OWN, *_FROM_THE_CONFIG)
    except ValueError as error:
        raise BadInput(str(error)) from None
    recipe = recipe.plus(*implied)
    if replicas > 1 and recipe.has("fsdp2 !tp"):
        recipe = recipe.plus("fsdp2", "hsdp")
    for wanted, word in _DEFAULTS.items():
        recipe = recipe.plus(word) if recipe.has(wanted) else recipe
    if why := next(recipe.objections(), None):
        raise BadInput(f"the recipe {text} cannot be: {why}")
    return recipe


def read_config(given: str) -> dict[str, Any] | str:
    """What a config.json holds, or else a model's name."""
    path = Path(given) / "config.json" if Path(given).is_dir() else Path(given)
    if not (Path(given).exists() or given.endswith(".json") or given.startswith((".", "/"))):
        return given
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} is no config of transformers: it has no model_type")
    return config
