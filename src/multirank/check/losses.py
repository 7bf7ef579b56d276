"""How the loss weighs its tokens, read from the gradients that pass through it.

A replay takes the loss as it is, so it cannot see that ranks or micro-batches with unequal numbers
of tokens were each averaged alone. One process would give every token the same weight.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from multirank.check.backward import Node
from multirank.oracle import layouts
from multirank.oracle.gaps import Gap

_OF_CLASSES = re.compile(r"NllLoss(2D)?Backward")
_OF_NUMBERS = re.compile(r"((?!Nll)\w+Loss|BinaryCrossEntropy\w*)Backward")
_MEAN, _SUM = 1, 2
_BARE = {"MeanBackward0": _MEAN, "SumBackward0": _SUM}


@dataclass(frozen=True)
class Term:
    """One loss function in one backward pass."""

    place: tuple[int, str]
    """Its number and name in that pass: the same on other ranks, and in other micro-batches."""
    site: str
    """The line that started the pass, which tells two losses with a pass each apart."""
    tokens: int
    total: float
    """The sum of its tokens' weights: 1 for a plain mean."""


def tap(graph: Sequence[Node], terms: list[Term], site: str) -> list[Any]:
    """Returns the handles of its hooks."""
    losses = [node for node in graph if _OF_CLASSES.match(node.name()) or _reduction(node)]
    return [
        node.register_hook(
            functools.partial(_note, terms, (number, node.name()), site, _reduction(node))
        )
        for number, node in enumerate(losses)
    ]


def _reduction(node: Node) -> int:
    """As torch numbers them; 0 for a node that makes no one number of many."""
    if _OF_NUMBERS.match(node.name()):
        return getattr(node, "_saved_reduction", 0)
    return _BARE.get(node.name(), 0)


@torch._dynamo.disable
def _note(
    terms: list[Term], place: tuple[int, str], site: str, reduction: int, inputs: Any, outputs: Any
) -> None:
    if inputs[0] is None or layouts.is_dtensor(inputs[0]):
        return
    if reduction:
        count = inputs[0].numel()
        terms.append(
            Term(place, site, count, float(outputs[0]) * (count if reduction == _SUM else 1))
        )
        return
    weights = -inputs[0].sum(min(1, inputs[0].dim() - 1)).double()
    weights = weights[weights != 0]
    if len(weights) and weights.min() == weights.max():  # or they are unequal by design
        terms.append(Term(place, site, len(weights), float(weights.sum())))


def weighting(step: int, terms: Sequence[Term]) -> Iterator[Gap]:
    """`terms` are those of all ranks."""
    for alike in _grouped(terms, lambda term: (term.place, term.site)):
        if alike[0].place[1] in _BARE or len(alike) < 2:  # a bare mean may be over anything
            continue
        fewest, most = min(t.tokens for t in alike), max(t.tokens for t in alike)
        # A bf16 loss rounds each weight, so totals are equal only within that.
        is_mean_of_means = all(math.isclose(t.total, alike[0].total, rel_tol=0.008) for t in alike)
        weights = [abs(term.total) / term.tokens for term in alike]
        if not is_mean_of_means or max(weights) <= 1.008 * min(weights):
            yield Gap(step, "weighting", "the loss", 0)
            continue
        yield Gap(
            step,
            "weighting",
            "the loss",
            most / fewest - 1,
            f" (batches of {fewest} and {most} targets count the same)",
            most / fewest,
            reason="a mean of means: each rank or micro-batch averages over its own targets. "
            "Sum the loss, and divide by the number of targets in the whole step",
        )


def are_shares(terms: Sequence[Term], scale: float) -> bool:
    """Whether the ranks' losses add up to that of one process, so that gradients may be summed."""
    is_sum_over_tokens = bool(terms) and all(
        _OF_CLASSES.match(t.place[1]) and math.isclose(t.total, t.tokens * scale, rel_tol=0.01)
        for t in terms
    )
    return (is_sum_over_tokens and terms[0].tokens > 1) or are_divided(terms, scale)


def are_divided(terms: Sequence[Term], scale: float) -> bool:
    """Whether the main loss is one mean over all ranks together. Others must be small beside it."""
    totals = [sum(t.total for t in alike) / scale for alike in _grouped(terms, lambda t: t.place)]
    return math.isclose(max(totals, default=0), 1, rel_tol=0.01) and sum(totals) < 1.5


def are_undivided(own_terms: Sequence[Term], scale: float) -> bool:
    """Whether this rank adds up several micro-batches, each a plain mean."""
    return any(
        len(alike) > 1 and all(math.isclose(term.total, scale, rel_tol=0.01) for term in alike)
        for alike in _grouped(own_terms, lambda term: (term.place, term.site))
    )


def _grouped(terms: Sequence[Term], key: Callable[[Term], Hashable]) -> list[list[Term]]:
    groups: dict[Hashable, list[Term]] = {}
    for term in terms:
        groups.setdefault(key(term), []).append(term)
    return list(groups.values())
