"""Reads the terms of a loss, and their weights, from the gradients that pass through it.

From the loss down, sums, means and constant factors are followed. A term begins where they end.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from multirank.check.ranks import backward
from multirank.check.ranks.backward import Node
from multirank.check.ranks.collectives import Exchange
from multirank.check.scale import Term
from multirank.oracle import layouts

_LINEAR = re.compile(
    r"(Sum|Nansum|Mean|Add|Sub|Rsub|Neg|Mul|Div|View|UnsafeView|Reshape\w*|Squeeze|Unsqueeze|T"
    r"|Transpose|Permute|Expand|Clone|Alias|ToCopy|Select|Slice|Index|IndexSelect|MaskedSelect"
    r"|Gather|Cat|Stack|Unbind|Split\w*|Diagonal|Trace|Where|MaskedFill|NllLoss(2D)?)Backward\d*"
)
_FACTORS = ("MulBackward", "DivBackward")
_OF_TARGETS = re.compile(r"LogSoftmax|(?!Nll)\w+Loss|BinaryCrossEntropy")
_MEAN, _SUM = 1, 2


@dataclass
class _Flow:
    """What has reached a node."""

    total: float = 0.0
    count: int = 0
    length: int = 0
    is_even: bool = True
    is_averaged: bool = False
    is_past_a_term: bool = False
    mark: float = 0.0
    divisor: float = 0.0
    """Of a mean over targets: the sum of their classes' weights."""


class Tap:
    """Made before a backward pass, and read after it. It adds nothing to the graph."""

    def __init__(
        self,
        roots: Sequence[tuple[Node, torch.Tensor]],
        graph: Sequence[Node],
        exchanges: Sequence[Exchange],
        is_in_a_model: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        self._is_in_a_model, self._exchanges = is_in_a_model, exchanges
        self._flows: dict[Node, _Flow] = collections.defaultdict(_Flow)
        self._gains: dict[Node, float] = {}
        self._sliced: dict[Node, str] = {}
        own = [node for node in graph if backward.leaf(node) is None and not is_in_a_model(node)]
        by_number = {exchange.after: exchange for exchange in exchanges}
        collectives = {n: by_number[n._sequence_nr()] for n in own if _is_collective(n, by_number)}
        self._followed: set[Node] = set()
        behind_a_term: set[Node] = set()
        ends = {node for node, _ in roots}
        for node in reversed(own):
            below = {following for following, _ in node.next_functions if following is not None}
            if node not in behind_a_term and (node in collectives or _is_linear(node)):
                self._followed.add(node)
                ends |= below
            else:
                behind_a_term |= below
        self.handles = [_hook(node, self._pass_on) for node in self._followed]
        self.handles += [_hook(node, self._end) for node in ends.intersection(own) - self._followed]
        self.handles += [_hook(n, functools.partial(self._gain, e)) for n, e in collectives.items()]
        for node, gradient in roots:
            self._arrive(node, gradient, _Flow())

    def terms(self, rows: int, line: str) -> list[Term]:
        found, seen = [], collections.Counter[str]()
        for node in sorted(self._flows, key=lambda node: node._sequence_nr()):
            if flow := self._flows[node] if self._flows[node].total else None:
                name = self._name(node)
                is_by_row = flow.length == rows or _OF_TARGETS.match(node.name())
                is_even = flow.is_even or bool(flow.divisor)
                count = flow.divisor or flow.count
                how = count, rows if is_by_row else 0, is_even, flow.is_averaged
                found.append(
                    Term((name, seen[name]), flow.total, *how, line, flow.mark, *self._below(node))
                )
                seen[name] += 1
        return found

    def _name(self, node: Node) -> str:
        if backward.leaf(node) is not None or self._is_in_a_model(node):
            return "parameter" if backward.leaf(node) is not None else "model's output"
        words = re.findall("[A-Z][a-z0-9]*", re.sub(r"Backward\d*", "", node.name()))
        return "_".join(words).lower()

    def _pass_on(self, node: Node, inputs: Any, outputs: Any) -> None:
        flow, name = self._flows[node], node.name()
        given = next((gradient for gradient in inputs if gradient is not None), None)
        is_factor = name.startswith(_FACTORS) and not flow.is_past_a_term
        if is_factor and given is not None and _varies(name, given, outputs[0]):
            self._add(flow, outputs[0], None)
            flow.mark, flow.is_past_a_term = _mark(given), True
        onward = _Flow(is_even=flow.is_even, is_past_a_term=flow.is_past_a_term)
        onward.divisor = _divisor(node) or flow.divisor
        onward.is_averaged = flow.is_averaged or _reduction(node) == _MEAN
        onward.is_even &= name != "MeanBackward1"  # one process might pad, and weigh rows alike
        for (following, _), gradient in zip(node.next_functions, inputs, strict=False):
            if following is not None and gradient is not None:
                self._arrive(following, gradient, onward)

    def _arrive(self, node: Node, gradient: torch.Tensor, way: _Flow) -> None:
        flow = self._flows[node]
        flow.is_even &= way.is_even
        flow.is_averaged |= way.is_averaged
        flow.divisor = way.divisor or flow.divisor
        flow.is_past_a_term |= way.is_past_a_term
        is_a_models_loss = self._is_in_a_model(node) and gradient.numel() == 1  # its replay's
        if not (node in self._followed or way.is_past_a_term or is_a_models_loss):
            self._add(flow, gradient, node._saved_dim if "LogSoftmax" in node.name() else None)

    def _add(self, flow: _Flow, gradient: torch.Tensor, classes: int | None) -> None:
        if (weights := _plain(gradient)) is None:
            return
        flow.length = len(weights) if weights.dim() else 0
        if classes is not None:  # which torch gives as an unsigned number
            weights = weights.sum(classes - 2**64 * (classes >= 2**63), dtype=torch.float32)
        weights = weights[weights != 0].double().cpu()
        if len(weights):
            flow.total += float(weights.abs().sum())
            flow.count = max(flow.count, len(weights))
            flow.is_even &= float(weights.max() - weights.min()) <= 1e-5 * abs(float(weights[0]))

    def _end(self, node: Node, inputs: Any, _: Any) -> None:
        flow = self._flows[node]
        if (given := next((g for g in inputs if g is not None), None)) is None:
            return
        flow.mark = _mark(given)
        if reduction := _reduction(node):
            flow.count = given.numel()
            flow.total *= flow.count if reduction == _SUM else 1
            flow.is_averaged |= reduction == _MEAN

    def _gain(self, exchange: Exchange, node: Node, inputs: Any, outputs: Any) -> None:
        given = next((gradient for gradient in inputs if gradient is not None), None)
        own = outputs[exchange.index if len(outputs) == exchange.size else 0]
        if given is None or own is None:
            return
        if own.numel() == exchange.size * given.numel():
            own = own.reshape(exchange.size, -1)[exchange.index]
        if own.numel() == given.numel() and own.any():
            self._gains[node] = float(given.double().norm() / own.double().norm())
            if exchange.name == "all_gather" and torch.equal(given.flatten(), own.flatten()):
                self._sliced[node] = exchange.line

    def _below(self, term: Node) -> tuple[float | None, str]:
        """The gain of the collectives that a term rests on, and one that loses gradients."""
        if not self._exchanges or backward.leaf(term) is not None:
            return None, ""
        below = [node for node in backward.reached([term]) if backward.leaf(node) is None]
        numbers = {node._sequence_nr() for node in below if node is not term}
        span = range(min(numbers, default=0), term._sequence_nr() if numbers else 0)
        if not (between := [one for one in self._exchanges if one.after in span and one.size > 1]):
            return None, ""
        lost = [self._sliced[node] for node in below if node in self._sliced]
        for one in between:
            is_patched = any(_has_only_its_own_part(node, one) for node in below)
            lost += [one.line] * (
                one.of_node in numbers if one.name == "all_reduce" else is_patched
            )
        gains = [self._gains[node] for node in below if node in self._gains]
        return max(gains, default=1.0), next(iter(lost), "")


def _hook(node: Node, function: Callable[..., None]) -> Any:
    return node.register_hook(torch._dynamo.disable(functools.partial(function, node)))


def _is_linear(node: Node) -> bool:
    live = [following is not None for following, _ in node.next_functions]
    if node.name().startswith(_FACTORS):
        return sum(live) == 1 and (live[0] or node.name().startswith("Mul"))
    return bool(_LINEAR.fullmatch(node.name()))


def _is_collective(node: Node, exchanges: dict[int, Exchange]) -> bool:
    is_custom = hasattr(node, "_forward_cls") or re.search("(?i)all_?(gather|reduce)", node.name())
    return bool(is_custom) and node._sequence_nr() in exchanges


def _has_only_its_own_part(node: Node, gather: Exchange) -> bool:
    """As after `parts[rank] = mine`, which gives a gather's result the one gradient."""
    live = [following is not None for following, _ in node.next_functions]
    is_joined = node.name().startswith(("CatB", "StackB")) and node._sequence_nr() > gather.after
    return is_joined and live == [index == gather.index for index in range(gather.size)]


def _reduction(node: Node) -> int:
    """As torch numbers them; 0 for a node that makes no one number of many."""
    return _MEAN if node.name().startswith("MeanB") else getattr(node, "_saved_reduction", 0)


def _divisor(node: Node) -> float:
    with contextlib.suppress(RuntimeError):  # a checkpoint gives what was saved only once
        if node.name().startswith("NllLoss") and _reduction(node) == _MEAN:
            return float(layouts.local(node._saved_total_weight))
    return 0.0


def _varies(name: str, given: torch.Tensor, got: torch.Tensor) -> bool:
    """Whether a factor is more than a constant or a mask, as an advantage or a row's length is."""
    if given.shape != got.shape or (name.startswith("Div") and got.dim() > 0 and got.numel() == 1):
        return True
    if got.numel() == 1 or layouts.is_dtensor(got):
        return False
    factors = (given.float() / got.float())[(got != 0) & (given != 0)]
    return len(factors) > 0 and float(factors.max() - factors.min()) > 0.01 * abs(float(factors[0]))


def _plain(gradient: torch.Tensor) -> torch.Tensor | None:
    """None where this rank has only a part of it."""
    if layouts.is_dtensor(gradient):
        is_whole = all(placement.is_replicate() for placement in gradient.placements)
        return layouts.local(gradient) if is_whole else None
    return gradient.detach()


def _mark(gradient: torch.Tensor) -> float:
    if (whole := _plain(gradient)) is None or whole.is_sparse:
        return 0.0
    some = whole.flatten()[:: max(1, whole.numel() // 4096) | 1].double().cpu()
    return float(some.abs() @ torch.arange(len(some), dtype=torch.float64, device="cpu").cos())
