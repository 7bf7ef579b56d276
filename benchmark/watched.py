"""What does a step cost under `check`, against the same step unwatched?"""

from __future__ import annotations

import itertools
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from fixtures import models
from fixtures.plans import parallel, precisions, tensor_parallel
from multirank.plugin.fixture import Torchrun

_STEPS = 6
_TOKENS = (8, 128)
_RECIPES = ("ddp fp32", "fsdp1 fp32", "fsdp2 fp32", "fsdp2 mixed", "tp fp32")


def train(recipe: str, clock: Path) -> None:
    """Writes the time as each step begins, since a watched run never returns."""
    plan, precision = recipe.split()[0], getattr(precisions, recipe.split()[1].upper())
    model = models.transformer(256, 1024, layers=4)
    if plan == "ddp":
        model = parallel.ddp(model)
    else:
        model = getattr(parallel, plan, tensor_parallel.apply)(model, precision)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.Generator().manual_seed(0 if plan == "tp" else dist.get_rank())
    for _ in range(_STEPS + 1):
        if dist.get_rank() == 1:  # which the run on one rank has not
            with clock.open("a") as file:
                print(time.perf_counter(), file=file)
        tokens, targets = torch.randint(1024, (2, *_TOKENS), generator=data)
        functional.cross_entropy(model(tokens).flatten(0, 1).float(), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def _seconds(clock: Path) -> list[float]:
    times = [float(line) for line in clock.read_text().split()]
    clock.unlink()
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def test_watched(torchrun: Torchrun, tmp_path: Path) -> None:
    clock = tmp_path / "clock"
    print("\n| recipe | unwatched | watched | ratio | ratio of the first step |")
    print("| --- | --- | --- | --- | --- |")
    for recipe in _RECIPES:
        torchrun(train, recipe, clock)
        plain = _seconds(clock)
        torchrun.check(train, recipe, clock, steps=_STEPS + 1, watch=0, write_in_place=True)
        watched = _seconds(clock)
        before, after = statistics.median(plain), statistics.median(watched)
        first = watched[0] / plain[0]
        print(f"| {recipe} | {before:.2f} s | {after:.2f} s | {after / before:.1f} | {first:.1f} |")
