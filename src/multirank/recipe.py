"""A job's ingredients, in the one vocabulary of the grid, the bugs, preflight, -k and the page.

To add an ingredient, give it a line in `WORDS`.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    otherwise: str = ""
    """How to say that a bug needs this, to someone who did not name it. A word without such a
    phrase is a parallelism, a precision, an optimizer or compiling, which nobody leaves unsaid."""
    implies: str = ""
    unless: str = ""
    """Words beside which it implies nothing."""
    beside: str = ""
    """A word without which it implies nothing."""
    spellings: str = ""
    """What else people write for it, without any separator."""
    marker: str = ""
    """Given for a word that selects tests, with -k or -m: what it means."""
    about: str = ""
    """What it means, where neither `marker` nor `otherwise` says."""

    @property
    def meaning(self) -> str:
        return self.about or self.marker or self.otherwise


# By kind, in the order in which a recipe is written.
KINDS: dict[str, dict[str, Word]] = {
    "parallelism": {
        "ddp": Word(
            spellings="dp dataparallel distributeddataparallel", marker="DistributedDataParallel"
        ),
        "fsdp1": Word(spellings="fullyshardeddataparallel", marker="FullyShardedDataParallel"),
        "flat": Word("without `use_orig_params`", "fsdp1"),
        "fsdp2": Word(spellings="fullyshard zero3", marker="fully_shard, HSDP included"),
        "hsdp": Word(
            implies="fsdp2",
            spellings="hybridshard",
            marker="fully_shard on a mesh that also replicates",
        ),
        # Under FSDP2, as in torchtitan, sequence parallelism comes with it.
        "tp": Word(
            implies="sp",
            beside="fsdp2",
            unless="nosp",
            spellings="tensorparallel tensorparallelism",
            marker="tensor parallelism",
        ),
        "sp": Word(
            "with sequence parallelism", "tp", spellings="sequenceparallel sequenceparallelism"
        ),
        "nosp": Word("without sequence parallelism", "tp"),
        "pipeline": Word(
            spellings="pp pipelining pipelineparallel pipelineparallelism",
            marker="pipeline parallelism",
        ),
        "gpipe": Word("with the GPipe schedule", "pipeline"),
        "1f1b": Word("with the 1F1B schedule", "pipeline"),
        "experts": Word(
            "with experts spread over ranks", "moe", spellings="ep expertparallel expertparallelism"
        ),
        "context": Word(
            "with context parallelism",
            spellings="cp contextparallel contextparallelism ringattention",
        ),
    },
    "layout": {
        "dtensors": Word("when DTensors pass from layer to layer", "tp", spellings="dtensor"),
        "alltoall": Word("when a column layer's output is resharded", "tp"),
        "lossparallel": Word("when the loss is split by class", "tp"),
    },
    "precision": {
        "float8": Word(
            implies="bf16",
            unless="fp32 mixed",
            spellings="fp8 tensorwise",
            marker="torchao's float8 training",
        ),
        "mxfp8": Word(
            implies="bf16", unless="fp32 mixed", about="float8 with a scale for each block of 32"
        ),
        "fp32": Word(spellings="float32", about="fp32 weights and arithmetic"),
        "mixed": Word(
            spellings="amp autocast mixedprecision", about="fp32 weights that compute in bf16"
        ),
        "bf16": Word(spellings="bfloat16", about="bf16 weights and arithmetic"),
        "gather": Word("with the float8 all-gather", "float8", spellings="allgather"),
        "precomputed": Word("with precomputed float8 scales", "gather", spellings="precompute"),
        "rowwise": Word("with a float8 scale for each row", "float8"),
    },
    "optimizer": {
        "adamw": Word(spellings="adam", about="torch's AdamW"),
        "foreach": Word("with the foreach optimizer", "adamw"),
        "fused": Word("with the fused optimizer", "adamw"),
        "adamw8bit": Word(spellings="adam8bit 8bitadam 8bitadamw", about="torchao's AdamW8bit"),
        "adamw4bit": Word(spellings="adam4bit 4bitadam 4bitadamw", about="torchao's AdamW4bit"),
        "adamwfp8": Word(spellings="adamfp8", about="torchao's AdamWFp8"),
        "muon": Word(marker="torch's Muon optimizer"),
        "adafactor": Word(about="torch's Adafactor"),
        "sr": Word(
            implies="bf16",
            spellings="stochasticrounding",
            about="torchao's stochastic rounding to bf16",
        ),
    },
    "offloading": {
        "offload": Word(
            spellings="cpuoffload offloading cpuoffloading", about="FSDP's offload to the CPU"
        ),
    },
    "compile": {
        "eager": Word(
            spellings="nocompile",
            about="without torch.compile",
            marker="neither the model nor the optimizer is given to torch.compile by the test",
        ),
        "compile": Word(
            implies="model",
            unless="step",
            spellings="compiled torchcompile",
            marker="torch.compile",
        ),
        "model": Word("when the model is compiled", "compile"),
        "whole": Word("when the model is compiled as a whole", "model"),
        "block": Word("when each block is compiled", "model", spellings="regional"),
        "break": Word("with a graph break in a block", "block", spellings="graphbreak"),
        "step": Word("when the optimizer's step is compiled", "compile"),
    },
    "backend": {
        "aot": Word("with the backend aot_eager", "compile"),
        "inductor": Word("with Inductor", "compile"),
    },
    "model": {
        "own": Word(),
        "llama": Word("with transformers' Llama"),
        "tied": Word("with tied weights", spellings="tiedweights tiedembeddings"),
        "moe": Word(
            "with a mixture of experts", spellings="mixtureofexperts", marker="a mixture of experts"
        ),
        "lora": Word("with LoRA", spellings="peft", marker="LoRA, through peft"),
    },
    "part": {
        "dropout": Word("with dropout"),
        "frozen": Word("with frozen weights", spellings="freeze"),
        "skipped": Word("with a layer that some ranks skip", spellings="unusedparameters"),
    },
    "shape": {
        "even": Word("on even shards"),
        "uneven": Word("on uneven shards"),
        "onerow": Word("with a weight of one row"),
        "ragged": Word("on uneven shards of a converted layer", "uneven"),
        "fewrows": Word("with a layer of fewer rows than ranks", "ragged"),
    },
    "batches": {
        "varying": Word("when the batches' length changes", spellings="variablelength"),
        "dynamic": Word("with `dynamic=True`", "compile", spellings="dynamicshapes"),
    },
    "scale": dict.fromkeys(("real", "first512", "last512", "threads64"), Word()),
    "loop": {
        "plain": Word(),
        "trainer": Word(
            "with transformers' Trainer", spellings="hftrainer", marker="transformers' Trainer"
        ),
        "meta": Word("when you start on the meta device", spellings="metadevice"),
        "accumulate": Word(
            "when you accumulate gradients",
            spellings="accum accumulation gradaccum gradaccumulation gradientaccumulation",
        ),
        "nosync": Word("when you accumulate without syncing", "accumulate"),
        "recompute": Word(
            "with activation checkpointing",
            spellings="ac fullac recomputation activationcheckpointing gradientcheckpointing",
        ),
        "selective": Word(
            "with selective activation checkpointing", "recompute", spellings="sac selectiveac"
        ),
        "clip": Word(
            "when you clip gradients", spellings="clipping gradclip gradientclipping clipgradnorm"
        ),
        "evaluate": Word("when you evaluate between steps", spellings="eval evaluation"),
        "save": Word("when you save a checkpoint", spellings="dcp"),
        "resume": Word("when you resume", "save"),
        "fullstate": Word("with a full state dict", "resume", spellings="fullstatedict"),
        "broadcast": Word("when rank 0 alone reads a full state dict", "fullstate"),
        "reshard": Word("when you resume on another number of ranks", "resume"),
        "asyncsave": Word("when you save in the background", "resume"),
        "torchsave": Word("when each rank saves its own state with `torch.save`", "resume"),
    },
}
WORDS = {name: word for words in KINDS.values() for name, word in words.items()}
PARALLELISMS = ("ddp", "fsdp1", "fsdp2", "tp", "pipeline")
MARKERS = {name: word.marker for name, word in WORDS.items() if word.marker}
GRIDS_OWN = ("own", "plain", *KINDS["scale"])
"""These say nothing of a job. With them, the name of a cell is a recipe too."""

LOW_BIT = "adamw8bit|adamw4bit|adamwfp8"
SIMULATED = "first512|last512"

_SPELT = {way: name for name, word in WORDS.items() for way in (name, *word.spellings.split())}
_NOT_COVERED = {
    way: name
    for name, ways in {
        "DeepSpeed": "deepspeed",
        "ZeRO below stage 3": "zero1 zero2",
        "Megatron": "megatron megatronlm megatroncore nemo",
        "Transformer Engine": "te transformerengine",
        "bitsandbytes": "bitsandbytes bnb qlora",
        "fp16": "fp16 float16 half",
        "async TP": "asynctp asynctensorparallel",
        "XLA": "xla tpu jax",
        **{name: name.lower() for name in ("Apex", "ColossalAI", "FairScale", "Horovod", "Liger")},
        **{name: name.lower() for name in ("Lightning", "Unsloth", "SGD", "Lion")},
    }.items()
    for way in ways.split()
}

_ONE_OF = (
    "ddp fsdp1 fsdp2",
    "sp nosp",
    "gpipe 1f1b",
    "float8 mxfp8",
    "foreach fused adamw8bit adamw4bit adamwfp8 muon adafactor",
    "eager compile",
    "whole block",
    "aot inductor",
)
# What has no meaning, or what upstream documents as unsupported. Never what merely fails.
UNSUPPORTED: dict[str, str] = {
    "gather !fsdp2": "the float8 all-gather is a feature of FSDP2",
    "gather rowwise": "torchao gathers in float8 only with one scale for each tensor",
    "sr fp32|mixed": "torchao rounds stochastically only where parameters are bf16",
    "sr muon|adafactor|foreach|fused": "only torchao's optimizers round stochastically",
    "nosync !ddp !fsdp1 !fsdp2": "without data parallelism there is no reduction to put off",
    "nosync pipeline": "a pipeline's schedule decides when to reduce",
    "offload !fsdp1 !fsdp2": "torchao's CPU offload is for one GPU; larger jobs take FSDP's",
    "offload fsdp1 accumulate !nosync": "FSDP1 documents that with CPU offload it cannot "
    "accumulate outside no_sync",
    "flat model": "torch documents that compiling needs use_orig_params",
    "flat lora|frozen": "a flat parameter is frozen or trained as a whole",
    "fused step": "torch keeps its fused kernels out of dynamo, by design",
    "muon|adafactor fsdp1": "Muon and Adafactor need matrices, and FSDP1 shows them slices",
    "varying pipeline": "torch documents that a pipeline's stages take tensors of fixed shapes",
    "broadcast pipeline": "rank 0 holds only its own stage",
}

Needs = tuple[tuple[str, ...], ...]
"""Every one of these ingredients, each a choice of words. `!word` is its absence."""


@dataclass(frozen=True)
class Recipe:
    given: tuple[str, ...]
    """In the order of `WORDS`."""

    @classmethod
    def of(cls, *words: str) -> Recipe:
        chosen = set(map(_known, words))
        if "mixed" in chosen:  # which is both, as in Lightning's bf16-mixed
            chosen -= {"bf16", "fp32"}
        return cls(tuple(word for word in WORDS if word in chosen))

    @classmethod
    def parse(cls, text: str) -> Recipe:
        """In any order, letter case and spelling. Raises ValueError, with the cause."""
        if not (parts := re.findall(r"[^\W_]+", text.lower())):
            raise ValueError("the recipe is empty: give words such as 'fsdp2 float8 compile'")
        return cls.of(*_spelt(parts))

    def __str__(self) -> str:
        return "-".join(self.given)

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """With all that they imply. page/recipe.js has the same rule."""
        found, count = set(self.given), 0
        while count < (count := len(found)):
            for word in [WORDS[name] for name in found]:
                is_off = not set(self.given).isdisjoint(word.unless.split())
                if not is_off and found.issuperset(word.beside.split()):
                    found.update(word.implies.split())
        return frozenset(found)

    def has(self, wanted: str) -> bool:
        """As in `has("fsdp2|tp bf16 !tied")`."""
        return all(any(map(self._holds, either)) for either in needs(wanted))

    def _holds(self, term: str) -> bool:
        return term[1:] not in self.words if term[0] == "!" else term in self.words

    def plus(self, *words: str) -> Recipe:
        return Recipe.of(*self.given, *words)

    def without(self, *words: str) -> Recipe:
        return Recipe.of(*(word for word in self.given if word not in words))

    def objections(self) -> Iterator[str]:
        """Why no job can have all of it."""
        for choice in _ONE_OF:
            if len(both := [word for word in choice.split() if word in self.words]) > 1:
                yield f"it has both {both[0]} and {both[1]}"
        if {"fp32", "bf16"} <= set(self.given):
            yield "it has both fp32 and bf16: for fp32 weights that compute in bf16, say mixed"
        yield from (why for wanted, why in UNSUPPORTED.items() if self.has(wanted))


@functools.cache
def needs(text: str) -> Needs:
    """Reads `"fsdp2|tp bf16 !tied"`. Raises ValueError, with the cause."""
    return tuple(
        tuple("!" * (term[:1] == "!") + _known(term.removeprefix("!")) for term in one.split("|"))
        for one in text.split()
    )


def _spelt(parts: Sequence[str]) -> list[str]:
    """Joins parts, as in `tensor parallel`, only where they are no words by themselves."""
    found: dict[int, list[str]] = {0: []}
    for end in range(1, len(parts) + 1):
        for start in reversed(range(max(end - 4, 0), end)):
            word = "".join(parts[start:end])
            if start in found and (word in _SPELT or word in _NOT_COVERED):
                found.setdefault(end, [*found[start], word])
    return found.get(len(parts)) or [*found[max(found)], parts[max(found)]]


def _known(word: str) -> str:
    if word in _SPELT:
        return _SPELT[word]
    if word == "fsdp":
        raise ValueError(
            "say which FSDP, as their bugs differ: fsdp2 is fully_shard, which torchtitan uses, "
            "and fsdp1 is the class FullyShardedDataParallel"
        )
    if word in _NOT_COVERED:
        raise ValueError(
            f"multirank does not cover {_NOT_COVERED[word]}: it has no test of it, so it would "
            "know none of its bugs. Leave that word out to ask about the rest"
        )
    close = {_SPELT[way] for way in difflib.get_close_matches(word, _SPELT, cutoff=0.7)}
    guess = f" Did you mean {' or '.join(sorted(close))}?" if close else ""
    offered = (name for name in WORDS if name not in GRIDS_OWN)
    raise ValueError(f"{word!r} is no ingredient.{guess} The words are: {' '.join(offered)}")
