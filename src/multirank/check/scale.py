"""Does the size of the gradient depend on the number of ranks?

A loss is a weighted sum of terms. The ranks read each term's weight from the gradients that pass
through it, and so does the witness: the same script, run on one rank.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from multirank.oracle.gaps import Gap

Key = tuple[str, int]


@dataclass(frozen=True)
class Term:
    """Where a backward pass first meets something that is not linear, such as a log-softmax."""

    key: Key
    """That operation, and which of its kind: the same on other ranks, and in other passes."""
    total: float
    """The sum of its elements' weights: 1 for a plain mean."""
    count: float
    """Of the elements that have a weight. Class weights make some count for more than one."""
    rows: int
    is_even: bool
    """Whether they all have the same."""
    is_averaged: bool
    line: str
    mark: float = 0.0
    """Equal on ranks that compute it from the same numbers."""
    gain: float | None = None
    """If it rests on a collective: what backward multiplies this rank's own part by, there."""
    lost: str = ""
    """The line of a collective below it that passes no gradient to other ranks."""


@dataclass
class Weighed:
    """The loss of one step."""

    optimizer: str
    step: int
    terms: list[list[Term]]
    """For each rank with data of its own."""
    names: list[str] = field(default_factory=list)
    factor: float | None = 1.0
    """The step's gradient, as a multiple of the mean over those ranks; None if it is none."""
    hook_gain: float = 1.0
    edited_at: str | None = None
    """The line at which the script changes gradients by its own code."""
    rates: list[float] = field(default_factory=list)

    def is_shared(self, key: Key) -> bool:
        """Whether all ranks compute this one term, from data that they have gathered."""
        firsts = [next((t for t in own if t.key == key), None) for own in self.terms]
        marks = [t.mark for t in firsts if t and t.gain is not None and t.mark]
        return len(marks) == len(firsts) > 1 and all(_near(m, marks[0], 1e-4) for m in marks)

    def totals(self) -> dict[Key, float]:
        """Each term's weight in the mean over ranks."""
        found: dict[Key, float] = collections.defaultdict(float)
        terms, ranks = [term for own in self.terms for term in own], len(self.terms)
        shared = {key for key in {term.key for term in terms} if self.is_shared(key)}
        for term in terms:
            share = (term.gain or 1) / ranks if term.key in shared else 1
            found[term.key] += term.total * share / ranks
        return dict(found)

    def count(self, key: Key) -> float:
        counts = [term.count for own in self.terms for term in own if term.key == key]
        return sum(counts) / (len(self.terms) if self.is_shared(key) else 1)

    def is_opaque(self, key: Key) -> bool:
        terms = [term for own in self.terms for term in own if term.key == key]
        return all(term.count == 1 and not term.is_averaged for term in terms)

    def heaviest(self) -> Key | None:
        totals = self.totals()
        return max(totals, key=lambda key: abs(totals[key]), default=None)

    def as_a_plain_sum(self) -> Weighed | None:
        """The witness's loss, where no constant at all is in this one that could differ there."""
        terms = [term for own in self.terms for term in own]
        is_sum = all(t.rows > 1 and not t.is_averaged and t.total == t.count > 1 for t in terms)
        is_known = terms and is_sum and self.edited_at is None
        return Weighed(self.optimizer, self.step, self.terms[:1]) if is_known else None

    def is_plain_mean(self) -> bool:
        key, factor = self.heaviest(), (self.factor or 0) * self.hook_gain
        return key is not None and _near(abs(self.totals()[key]) * factor, 1)


def _near(one: float, other: float, tolerance: float = 0.012) -> bool:
    return math.isclose(one, other, rel_tol=tolerance)  # a bf16 loss rounds each weight


def power_of(ratio: float, ranks: int) -> float | None:
    """The power of the number of ranks that this is, if it is one."""
    powers = (ranks**power for power in (0, 1, -1, 2, -2, 0.5, -0.5))
    return next((power for power in powers if _near(ratio, power)), None)


def more_data(ranks: Weighed, alone: Weighed, key: Key) -> list[float]:
    """By how much the witness's term would grow with all the data: 1 for a mean.

    A sum that is divided by some constant may be meant as either, and gets both.
    """
    terms = [term for term in alone.terms[0] if term.key == key]
    first, growth = terms[0], ranks.count(key) / alone.count(key)
    divisor = first.count / abs(first.total) / len(terms)
    by_batch = (first.count, first.rows, alone.count(key) / len(terms))
    if first.is_averaged or not first.is_even or any(_near(divisor, size) for size in by_batch):
        return [1.0]
    return [growth] if divisor < 1.01 and first.rows > 1 else [1.0, growth]


@dataclass
class Verdict:
    gaps: list[Gap] = field(default_factory=list)
    not_compared: set[str] = field(default_factory=set)


def judge(steps: Sequence[Weighed], witness: Sequence[Weighed]) -> Verdict:
    """A weight can depend on the data, so only a ratio that all steps agree on counts."""
    verdict, alone = Verdict(), {(one.optimizer, one.step): one for one in witness}
    for optimizer in dict.fromkeys(one.optimizer for one in steps):
        pairs = [(s, alone[optimizer, s.step]) for s in steps if (optimizer, s.step) in alone]
        pairs = [pair for pair in pairs if pair[0].optimizer == optimizer]
        ratios = [_ratios(*pair) for pair in pairs]
        if not any(ratios):
            verdict.not_compared.add("the size of the loss, whose terms could not be read")
            continue
        first, off, unsteady = pairs[0][0], {}, set()
        for key in {key for found in ratios for key in found}:
            values = {found.get(key) for found in ratios}
            if len(values) > 1 or None in values:
                unsteady.add(key)
            elif (value := values.pop()) != 1 and value is not None:
                off[key] = value
        if unsteady:
            names = ", ".join(sorted({_spoken(key) for key in unsteady}))
            verdict.not_compared.add(
                f"the weight of {names} in the loss, which varies or is hidden"
            )
        if off:
            verdict.gaps += _gaps(first, off, is_whole=off.keys() >= ratios[0].keys() - unsteady)
    return verdict


def _ratios(ranks: Weighed, alone: Weighed) -> dict[Key, float | None]:
    """For each term, its weight on the ranks over that on one process; None if that is odd."""
    found, expected, count = ranks.totals(), alone.totals(), len(ranks.terms)
    kinds = [collections.Counter(n for n, _ in {t.key for t in own}) for own in ranks.terms]
    uneven = {name for kind in kinds for name in kind if any(k[name] != kind[name] for k in kinds)}
    factor = (ranks.factor or 1) * ranks.hook_gain / alone.hook_gain
    heaviest = ranks.heaviest()
    is_edited = ranks.edited_at is not None
    if is_edited and heaviest in expected:  # the witness has compared what becomes of this term
        factor = expected[heaviest] / found[heaviest]
    ratios: dict[Key, float | None] = {}
    for name in uneven:
        sums = [sum(v for (n, _), v in each.items() if n == name) for each in (found, expected)]
        ratio = sums[0] * factor / sums[1] if sums[1] else math.inf
        ratios[name, -1] = 1.0 if _near(ratio, 1, 1e-6) else math.inf
    for key in (key for key in found if key[0] not in uneven):
        # A function of the script's own may hide a sum, which summing over ranks would suit.
        if key not in expected or (ranks.is_opaque(key) and (ranks.factor or 1) > 1):
            ratios[key] = None
            continue
        growths = [1.0] if is_edited else more_data(ranks, alone, key)
        powers = [power_of(found[key] * factor / expected[key] / g, count) for g in growths]
        ratios[key] = 1.0 if 1 in powers else powers[0]
    return ratios


def _gaps(step: Weighed, off: dict[Key, float], is_whole: bool) -> Iterator[Gap]:
    totals, ranks = step.totals(), len(step.terms)
    key = max(off, key=lambda key: abs(totals.get(key, 0)))
    term = next(term for own in step.terms for term in own if term.key[0] == key[0])
    ratio, line, size = off[key], term.line, abs(off[key] - 1)
    text = f"{'every gradient' if is_whole else f'the gradient from {_spoken(key)} in the loss'} "
    text += f"is {ratio:.3g} times what one process with all the data gives it."
    if math.isinf(ratio):
        text, size = f"some ranks add {_spoken(key)} to their loss, and others do not.", 0.5
        reason = f"the ranks are averaged, so one rank's term counts 1/{ranks} as much"
    elif step.is_shared(key) and ratio < 1:
        line = term.lost or line
        reason = (
            "every rank computes one loss from gathered data, with no autograd in that "
            "collective, and the ranks' parts of its gradient are then averaged"
        )
    elif (step.factor or 1) > 1 and ratio > 1:
        reason = f"on {ranks} ranks, gradients are summed, not averaged"
    elif step.hook_gain != 1 and _near(step.hook_gain, ratio):
        reason = "a hook scales gradients by the number of ranks"
    elif ratio < 1 and not term.is_averaged and abs(term.total) >= term.count > 1:
        reason = "the loss is a sum over the batch, and the ranks are averaged"
    else:
        how = "divided" if ratio < 1 else "multiplied"
        reason = f"the loss is {how} by the number of ranks, and the wrapper averages already"
    gap = Gap(step.step, "gradient", "the loss", size, allowed=0.012, cause="loss-scale")
    gap = replace(gap, text=text, reason=reason, line=line)
    if is_whole and math.isfinite(ratio):
        yield from (replace(gap, name=name, factor=ratio) for name in step.names)
    else:
        yield gap


def _spoken(key: Key) -> str:
    return f"a {key[0]} term"


def within_a_step(step: Weighed) -> Iterator[Gap]:
    """What needs no witness: a collective that drops gradients, and a mean of means."""
    groups: dict[tuple[Key, str], list[Term]] = {}
    for term in (term for own in step.terms for term in own):
        groups.setdefault((term.key, term.line), []).append(term)
    heaviest = step.heaviest()
    for (key, line), alike in groups.items():
        if len(alike) < 2 or step.is_shared(key):
            continue
        if all(term.lost for term in alike) and len(step.terms) > 1:
            yield Gap(
                step.step,
                "gradient",
                "the loss",
                0.5,
                allowed=0,
                cause="collective-without-autograd",
                text="each rank's loss rests on the outputs of other ranks, and sends them no "
                "gradient. On one process they would get one.",
                reason="use the collectives of torch.distributed.nn.functional",
                line=alike[0].lost,
            )
        if all(term.is_even for term in alike) and (key == heaviest or key[0] == "log_softmax"):
            yield _weighting(step.step, alike, line)


def _weighting(step: int, alike: list[Term], line: str) -> Gap:
    fewest, most = min(term.count for term in alike), max(term.count for term in alike)
    weights = [abs(term.total) / term.count for term in alike]
    is_mean_of_means = all(_near(term.total, alike[0].total, 0.008) for term in alike)
    if not is_mean_of_means or max(weights) <= 1.008 * min(weights):
        return Gap(step, "weighting", "the loss", 0)
    return Gap(
        step,
        "weighting",
        "the loss",
        most / fewest - 1,
        factor=most / fewest,
        text=f"batches of {fewest:.5g} and {most:.5g} targets count the same, where one process "
        "would give each target the same weight.",
        reason="a mean of means: each rank or micro-batch averages over its own targets. "
        "Sum the loss, and divide by the number of targets in the whole step",
        line=line,
    )
