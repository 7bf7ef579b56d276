"""A user's job: its recipe, how it lays out its ranks, and what is worked out of it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from multirank.base.errors import BadInput
from multirank.bugs.marker import Bug
from multirank.launch.driver.caller import Caller
from multirank.recipe import GRIDS_OWN, KINDS, LOW_BIT, Recipe

_FROM_THE_CONFIG = ("llama", "tied", "moe", *KINDS["shape"])
# What is added to a recipe that has the first, in this order.
_DEFAULTS = {
    "!ddp !fsdp1 !fsdp2 experts|context": "fsdp2",
    "!ddp !fsdp1 !fsdp2 !tp !pipeline": "ddp",
    "pipeline !1f1b": "gpipe",
    "!mixed !bf16": "fp32",
    f"!{LOW_BIT.replace('|', ' !')} !muon !sr": "adamw",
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

    @property
    def ranks(self) -> int:
        return self.shards * self.tp * self.replicas * self.stages

    def __str__(self) -> str:
        names = ("shards", "TP", "replicas", "stages")
        counts = zip((self.shards, self.tp, self.replicas, self.stages), names, strict=True)
        layout = " x ".join(f"{count} {name}" for count, name in counts if count > 1)
        return f"{self.recipe} on {self.ranks} ranks ({layout})"


@dataclass
class Plan:
    """What is worked out before any rank starts."""

    job: str
    recipe: Recipe
    """The job's, with what its config and its sizes add."""
    refusals: list[str]
    """Why the real sizes cannot work."""
    advice: list[str]
    cannot_check: str = ""
    train: Callable[[Caller, Path], None] | None = None
    """Trains the small job that stands for the real one, and raises if that goes wrong."""
    small: str = ""
    """That job, in words."""
    bugs: list[Bug] = field(default_factory=list)
    """Those that the small job is expected to meet."""
    unmatched: list[str] = field(default_factory=list)
    """What the real job has and the small one lacks, so that its passing would say too little."""
    not_shown: list[str] = field(default_factory=list)


def lay_out(
    text: str, size: int, tp: int | None = None, replicas: int | None = None
) -> TrainingJob:
    """Raises BadInput, with the cause."""
    counts = {"world-size": (size, 2), "tp": (tp, 1), "replicas": (replicas, 1)}
    for option, (count, least) in counts.items():
        if count is not None and count < least:
            raise BadInput(f"--{option} must be {least} or more, not {count}")
    recipe = _recipe(text, tp or 1, replicas or 1)
    name = "-".join(word for word in recipe.given if word in KINDS["parallelism"])
    if recipe.has("tp !ddp !fsdp1 !fsdp2 !pipeline"):
        tp = tp or size
    if recipe.has("tp") and (tp or 1) < 2:
        raise BadInput(f"{name} needs --tp, of 2 or more")
    tp = tp or 1
    replicas = replicas or (max(size // tp, 1) if recipe.has("ddp !pipeline") else 1)
    if recipe.has("hsdp") and replicas < 2:
        raise BadInput(f"{name} needs --replicas, of 2 or more")
    rest, left = divmod(size, tp * replicas)
    if left:
        raise BadInput(f"--world-size {size} does not divide by {tp} TP x {replicas} replicas")
    if recipe.has("fsdp1|fsdp2|pipeline") != (rest > 1):
        problem = "no ranks" if rest == 1 else f"{rest} times as many ranks, and no FSDP,"
        raise BadInput(f"{name} with {tp} TP x {replicas} replicas leaves {problem} to shard over")
    shards = rest if recipe.has("fsdp1|fsdp2") else 1
    return TrainingJob(recipe, shards, tp, replicas, rest // shards)


def _recipe(text: str, tp: int, replicas: int) -> Recipe:
    try:
        recipe = Recipe.parse(text).without(*GRIDS_OWN, *_FROM_THE_CONFIG)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if tp > 1:
        recipe = recipe.plus("tp")
    elif replicas > 1 and recipe.has("fsdp2"):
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
