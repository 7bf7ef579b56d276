"""Do the ranks hold one model, beyond the weights that they train?

Buffers and modes may differ where that changes nothing, as batch norm's statistics do in training.
So a difference counts only if the model, given another rank's, computes something else.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from multirank.check.checked import some_of
from multirank.check.ranks.forward import Forward
from multirank.check.ranks.peers import Peers
from multirank.check.ranks.unset import Unset
from multirank.oracle import compare, layouts
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Tensors

_MOST_TRIED = 8
_NO_CHANGE = 1e-6
Frozen = dict[str, tuple[tuple[int, ...], bytes]]
"""Of a network that is used and not trained: each tensor's position, and its digest."""


def frozen(model: nn.Module) -> Frozen:
    pieces = {one.name: one.weight() for one in layouts.held(model)}
    found = {name: (p.position, _digest(p.local)) for name, p in pieces.items()}
    for prefix, module in layouts.modules(model):
        for name, buffer in module._buffers.items():
            if buffer is not None and not _is_batch_norm(module):
                piece = layouts.piece(buffer)
                found[f"{prefix}.{name}".lstrip(".")] = piece.position, _digest(piece.local)
    return found


def of_frozen(step: int, used: dict[str, tuple[str, Frozen]], peers: Peers) -> Iterator[Gap]:
    """`used` has each by its class and the line that called it."""
    first = peers.gather(used)[0]
    for key, (line, mine) in used.items():
        theirs = first.get(key, ("", {}))[1]
        apart = [n for n, (at, _) in mine.items() if theirs.get(n, ((-1,),))[0] == at]
        if apart := [name for name in apart if mine[name] != theirs[name]]:
            text = f"{key}, which is used and not trained, differs between ranks 0 and "
            text += f"{peers.rank}: in {some_of(apart)}."
            reason = "no wrapper broadcasts it. Build it from one seed, or load it on every rank"
            yield Gap(step, "model", apart[0], 1, allowed=0, reason=reason, text=text, line=line)


def of_passes(
    step: int, passes: Sequence[Forward], peers: Peers, twin: int, is_first: bool
) -> Iterator[Gap]:
    """`twin` is the first rank that has the same part of the model as this one."""
    firsts = {forward.held[0].name: forward for forward in passes[::-1]}
    for name in sorted(set.intersection(*peers.gather(set(firsts)))):
        forward, place = firsts[name], peers.ranks.index(twin)
        if not is_first and peers.any(bool(forward.unsynced)):
            yield from _thrown_away(step, forward, peers.rank)
        mine = kept(forward, is_first)
        digests = {name: _digest(value) for name, value in mine.items()}
        theirs = peers.gather(digests)[place]
        own = [name for name in mine if theirs.get(name, digests[name]) != digests[name]]
        if not (apart := list(dict.fromkeys(n for each in peers.gather(own) for n in each))):
            yield from [Gap(step, "model", forward.name, 0, allowed=0)] * (peers.count > 1)
            continue
        values = peers.gather({n: _on_cpu(mine[n]) for n in apart if n in mine})[place]
        plain = _outputs(forward, {})
        size = _change(forward, plain, {name: values[name] for name in own})
        if not peers.any(size > _NO_CHANGE):
            yield Gap(step, "model", forward.name, 0, allowed=0)
            continue
        apart.sort(key=lambda name: name.endswith("training") and not _has_a_mode(forward, name))
        tried = {n: {n: values[n]} if n in own else {} for n in apart[:_MOST_TRIED]}
        causes = [n for n, one in tried.items() if _change(forward, plain, one) > _NO_CHANGE]
        if size > _NO_CHANGE:
            yield _different(step, forward, causes or own, size, (twin, peers.rank), values)


def _thrown_away(step: int, forward: Forward, rank: int) -> Iterator[Gap]:
    if (size := _change(forward, _outputs(forward, {}), forward.unsynced)) > _NO_CHANGE:
        names = list(forward.unsynced)
        text = f"what rank {rank} has learnt in {some_of([f'`{name}`' for name in names])} is "
        text += "thrown away, as DDP gives every rank the buffers of rank 0."
        reason = "the model updates a buffer from its own batch. Reduce that across ranks first"
        gap = Gap(step, "model", names[0], size, allowed=0, reason=reason, text=text)
        yield replace(gap, line=forward.site)


def are_used(passes: Sequence[Forward], names: Collection[str]) -> bool:
    """Whether an output rests on any of these weights."""
    firsts = {forward.held[0].name: forward for forward in passes[::-1]}.values()
    return sum(_change(each, _outputs(each, {}), dict.fromkeys(names)) for each in firsts) > 0


def _different(
    step: int,
    forward: Forward,
    names: list[str],
    size: float,
    ranks: tuple[int, int],
    theirs: Mapping[str, Any],
) -> Gap:
    text = f"ranks {ranks[0]} and {ranks[1]} hold different models: for one input, their outputs "
    text += f"differ by {100 * size:.3g}%. "
    if names[0].endswith("training"):
        text += f"Rank {ranks[bool(theirs[names[0]])]} is in eval mode, and the other trains."
        reason = "model.train() is missing after an evaluation that only some ranks run"
    else:
        text += f"They differ in {some_of([f'`{name}`' for name in names])}."
        reason = "a buffer is random, loaded or updated on each rank alone, and never broadcast"
    return Gap(
        step, "model", names[0], size, allowed=0, reason=reason, text=text, line=forward.site
    )


def never_set(passes: Sequence[Forward], unset: Unset, peers: Peers) -> Iterator[Gap]:
    """Those that the model's outputs rest on. Others may be filled in later."""
    firsts = {forward.held[0].name: forward for forward in passes[::-1]}
    for key in sorted(set.intersection(*peers.gather(set(firsts)))):
        forward, settings = firsts[key], firsts[key].reference.settings()
        own = [
            o.name for o in forward.held if (id(o.places[0][0]), o.places[0][1]) in unset.weights
        ]
        own += [
            n for n, (module, _, name) in settings.items() if (id(module), name) in unset.buffers
        ]
        if not (names := list(dict.fromkeys(n for each in peers.gather(own) for n in each))):
            continue
        plain, used = _outputs(forward, {}), []
        for name in names[:_MOST_TRIED]:
            if name in settings:
                value = settings[name][1][settings[name][2]]
                other = value * math.nan if value.is_floating_point() else torch.ones_like(value)
            is_used = _change(forward, plain, {name: other if name in settings else None}) > 0
            used += [name] * (is_used and name in own)
        if used:
            used += [name for name in names[_MOST_TRIED:] if name in own]
            text = f"{some_of([f'`{name}`' for name in used])}: never initialised, so the model "
            text += "starts from whatever was in memory."
            reason = "after to_empty() or torch.empty(), nothing resets or loads it"
            gap = Gap(1, "initial value", used[0], math.inf, allowed=0, reason=reason, text=text)
            yield replace(gap, line=forward.site)


def kept(forward: Forward, is_first: bool) -> dict[str, Any]:
    """After the first step, a plain attribute may hold what a rank has kept of its own data."""
    return {
        name: home[key]
        for name, (module, home, key) in forward.reference.settings().items()
        if key == "training"
        or (is_first and not (_is_batch_norm(module) and module.training))
        or (key in module._buffers and not _is_batch_norm(module))
    }


def _has_a_mode(forward: Forward, name: str) -> bool:
    module = forward.reference.settings()[name][0]
    return _is_batch_norm(module) or "drop" in type(module).__name__.lower()


def _outputs(forward: Forward, changed: Mapping[str, Any]) -> Tensors:
    """A name that is no setting is a weight's, which becomes NaN."""
    settings = forward.reference.settings()
    before = {name: settings[name][1][settings[name][2]] for name in changed if name in settings}

    def put(values: Mapping[str, Any]) -> None:
        for name, old in before.items():
            new = values[name].to(old.device) if torch.is_tensor(old) else values[name]
            settings[name][1][settings[name][2]] = new

    def spoiled(weights: Tensors) -> Tensors:
        return {name: w * math.nan if name in changed else w for name, w in weights.items()}

    put(changed)
    try:
        with torch.enable_grad(), forward.replayed(spoiled) as (_, outputs):
            return {path: output.detach().float().cpu() for path, output in outputs.items()}
    finally:
        put(before)


def _change(forward: Forward, plain: Tensors, changed: Mapping[str, Any]) -> float:
    settings = forward.reference.settings()
    shapes = {n: getattr(home[key], "shape", None) for n, (_, home, key) in settings.items()}
    fitting = {n: v for n, v in changed.items() if getattr(v, "shape", None) == shapes.get(n)}
    outputs = _outputs(forward, fitting)
    pairs = (
        (outputs[path].nan_to_num(1e9, 1, -1), plain[path].nan_to_num(1e9, 1, -1)) for path in plain
    )
    return max((compare.distance(*pair) for pair in pairs), default=0.0)


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def _on_cpu(value: Any) -> Any:
    return layouts.local(value).cpu() if torch.is_tensor(value) else value


def _digest(value: Any) -> bytes:
    if not torch.is_tensor(value):
        return repr(value).encode()
    value = layouts.local(value)
    return compare.digest(value) if type(value) is torch.Tensor and not value.is_meta else b""
