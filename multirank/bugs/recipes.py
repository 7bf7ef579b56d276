"""The words for a job's ingredients: those of the grid's values, split at their dashes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    otherwise: str = ""
    """How to say that a bug needs this, to someone who did not name it. A word without such a
    phrase is a parallelism, a precision, an optimizer or compiling, which nobody leaves unsaid."""
    implies: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    """Words beside which it implies nothing."""


PARALLELISMS = ("ddp", "fsdp1", "fsdp2", "tp", "pipeline")
_COMPILED_MODEL = ("compile", "model")
WORDS: dict[str, Word] = {
    **dict.fromkeys(PARALLELISMS, Word()),
    "hsdp": Word(implies=("fsdp2",)),
    "sp": Word("with sequence parallelism", ("tp",)),
    "flat": Word("without `use_orig_params`", ("fsdp1",)),
    "gpipe": Word("with the GPipe schedule", ("pipeline",)),
    "1f1b": Word("with the 1F1B schedule", ("pipeline",)),
    "experts": Word("with experts spread over ranks", ("moe",)),
    "context": Word("with context parallelism"),
    **dict.fromkeys(("fp32", "mixed", "bf16"), Word()),
    "mxfp8": Word(implies=("bf16",), unless=("fp32", "mixed")),
    "precomputed": Word("with precomputed float8 scales", ("gather", "float8")),
    "float8": Word(implies=("bf16",), unless=("fp32", "mixed")),
    "gather": Word("with the float8 all-gather", ("float8",)),
    "rowwise": Word("with a float8 scale for each row", ("float8",)),
    **dict.fromkeys(("adamw", "adamw8bit", "adamw4bit", "adamwfp8", "muon", "offload"), Word()),
    "foreach": Word("with the foreach optimizer", ("adamw",)),
    "fused": Word("with the fused optimizer", ("adamw",)),
    "sr": Word(implies=("bf16",)),
    "eager": Word(),
    "compile": Word(implies=("model",), unless=("step",)),
    "model": Word("when the model is compiled", ("compile",)),
    "whole": Word("when the model is compiled as a whole", _COMPILED_MODEL),
    "block": Word("when each block is compiled", _COMPILED_MODEL),
    "break": Word("with a graph break in a block", (*_COMPILED_MODEL, "block")),
    "step": Word("when the optimizer's step is compiled", ("compile",)),
    "aot": Word("with the backend aot_eager", ("compile",)),
    "inductor": Word("with Inductor", ("compile",)),
    "llama": Word("with transformers' Llama"),
    "tied": Word("with tied weights"),
    "moe": Word("with a mixture of experts"),
    "lora": Word("with LoRA"),
    "trainer": Word("with transformers' Trainer"),
    "even": Word("on even shards"),
    "uneven": Word("on uneven shards"),
    "onerow": Word("with a weight of one row"),
    "ragged": Word("on uneven shards of a converted layer", ("uneven",)),
    "fewrows": Word("with a layer of fewer rows than ranks", ("ragged", "uneven")),
    "meta": Word("when you start on the meta device"),
    "evaluate": Word("when you evaluate between steps"),
    "fullstate": Word("with a full state dict", ("resume", "save")),
    "reshard": Word("when you resume on another number of ranks", ("resume", "save")),
    "accumulate": Word("when you accumulate gradients"),
    "nosync": Word("when you accumulate without syncing", ("accumulate",)),
    "recompute": Word("with activation checkpointing"),
    "clip": Word("when you clip gradients"),
    "save": Word("when you save a checkpoint"),
    "resume": Word("when you resume", ("save",)),
    # So that the name of a cell is a recipe too.
    **dict.fromkeys(("own", "real", "first512", "last512", "threads64", "plain"), Word()),
}

Needs = tuple[tuple[str, ...], ...]
"""Every one of these ingredients, each a choice of words."""


def parse(text: str) -> list[str]:
    """The words of a user's recipe. Raises ValueError, with the cause."""
    words = [word for word in re.split(r"[\s,-]+", text.lower()) if word]
    if not words:
        raise ValueError("the recipe is empty: give words such as 'fsdp2 float8 compile'")
    return [_known(word) for word in dict.fromkeys(words)]


def parse_needs(text: str) -> Needs:
    """Reads `"fsdp2|tp bf16 resume"`. Raises ValueError, with the cause."""
    return tuple(tuple(map(_known, either.split("|"))) for either in text.split())


def complete(words: Iterable[str]) -> set[str]:
    """With all that they imply."""
    given = set(words)
    found = set(given)
    for _ in range(2):  # as in gather, float8, bf16
        for word in [WORDS[name] for name in found if name in WORDS]:
            if given.isdisjoint(word.unless):
                found.update(word.implies)
    return found


def _known(word: str) -> str:
    if word in WORDS:
        return word
    close = difflib.get_close_matches(word, WORDS, cutoff=0.7)
    guess = f" Did you mean {' or '.join(sorted(close))}?" if close else ""
    raise ValueError(f"{word!r} is no ingredient.{guess} The words are: {' '.join(WORDS)}")
