"""Turns what a step produced, and what it should have, into gaps."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from multirank.oracle import tolerances
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Tensors

_ENOUGH_FOR_A_SCALE = 4096
_SMALLEST_TO_JUDGE_ROUNDING = 2.0**-7
_NARROW = (torch.bfloat16, torch.float16)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference, as a part of the norm of what was expected."""
    if torch.equal(found, expected):
        return 0.0
    expected = expected.double()
    return float((found - expected).norm()) / (float(expected.norm()) or 1e-30)


def scale(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The `k` that best fits `found = k * expected`. Noise cancels here; a wrong factor doesn't."""
    found, expected = found.double().flatten(), expected.double().flatten()
    return float(found @ expected) / (float(expected @ expected) or 1e-60)


def _balanced(found: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each row and column the same weight, for a ratio of the norms.

    `scale` suits a gradient in float8 badly. The reference is as noisy as the run, which pulls a
    projection below 1; and a few large rows decide it, so that their rounding does not cancel.
    """
    found, expected = (t.double().reshape(len(t), -1) for t in (found, expected))
    squares = found.square() + expected.square()
    weights = 1 / (squares.sum(1, keepdim=True) * squares.sum(0, keepdim=True)).sqrt()
    weights = weights.nan_to_num(posinf=0)  # such as the rows of tokens that were not in the batch
    return found * weights, expected * weights


@dataclass(frozen=True)
class Moved:
    """How far a nudge of the weights moved a tensor."""

    distance: float = 0.0
    as_factor: float = 0.0
    """The part of that which looked like a wrong factor. It is large in a tensor of low rank."""

    @classmethod
    def between(cls, nudged: torch.Tensor, expected: torch.Tensor) -> Moved:
        fit = _fit(nudged, expected)
        as_factor = abs(fit.factor - 1) / fit.rest if fit and fit.rest else 0.0
        return cls(distance(nudged, expected), as_factor)

    @property
    def is_one_number(self) -> bool:
        """It moves only as a whole, so its factor is no steadier than its distance."""
        return self.as_factor > 10

    def __or__(self, other: Moved) -> Moved:
        return Moved(max(self.distance, other.distance), max(self.as_factor, other.as_factor))


def no_gradient(step: int, name: str, kind: str = "gradient") -> Gap:
    return Gap(step, kind, name, math.inf, " (it has none)", problem="missing")


def gradients(
    step: int,
    found: Tensors,
    expected: Tensors,
    precision: str = "",
    measured: Mapping[str, Moved] | None = None,
    kind: str = "gradient",
) -> Iterator[Gap]:
    """Without `precision`, the run's precision, the gaps get the usual tolerances."""
    for name in sorted(found.keys() - expected.keys()):
        yield Gap(step, kind, name, math.inf, " (it should have none)", problem="unexpected")
    for name, wanted in expected.items():
        if name not in found:
            yield no_gradient(step, name, kind)
            continue
        size, elements = distance(found[name], wanted), wanted.numel()
        if precision and size <= tolerances.FLOOR[precision]:
            yield Gap(step, kind, name, size, allowed=tolerances.FLOOR[precision])
            continue
        moved, allowed = (measured or {}).get(name, Moved()), None
        if precision:
            allowed = tolerances.from_noise(kind, precision, moved.distance, elements, size)
        yield _with_factor(step, kind, name, size, scale(found[name], wanted), allowed)
        has_scale = kind == "gradient" and (precision or elements >= _ENOUGH_FOR_A_SCALE)
        if has_scale and not moved.is_one_number and (fit := _fit(found[name], wanted)):
            if precision:
                allowed = tolerances.for_scale(
                    precision, fit.error, fit.rest, moved.as_factor, elements
                )
            yield _with_factor(
                step, f"{kind} scale", name, abs(fit.factor - 1), fit.factor, allowed
            )


class _Fit(NamedTuple):
    factor: float
    rest: float
    """The distance that is left when the factor is taken out."""
    error: float
    """The factor's standard error, if what is left is independent from element to element."""


def _fit(found: torch.Tensor, expected: torch.Tensor) -> _Fit | None:
    if expected.numel() < 4 or not (expected.any() and found.any()):
        return None
    if expected.numel() >= _ENOUGH_FOR_A_SCALE and 1 < len(expected) < expected.numel():
        found, expected = _balanced(found, expected)
    found, expected = found.double().flatten(), expected.double().flatten()
    factor = float(found.norm() / expected.norm())
    unit, rest = expected / expected.norm(), (found / factor - expected) / expected.norm()
    # An element that outweighs the others pulls the fit to itself, which the divisor undoes.
    error = float((unit * rest / (1 - unit.square())).norm())
    return _Fit(factor, float(rest.norm()), error) if math.isfinite(error) else None


def updates(
    step: int, kind: str, before: Tensors, found: Tensors, expected: Tensors
) -> Iterator[Gap]:
    """The weights' own dtype sets the tolerance, whatever the gradients were computed in."""
    for name, start in before.items():
        precision = precision_of(start.dtype)
        allowed = tolerances.usual(kind, precision)
        if torch.equal(found[name], expected[name]):
            yield Gap(step, kind, name, 0, allowed=allowed)
            continue
        moved, wanted = found[name].double() - start, expected[name].double() - start
        # Two right ways to compute a step can round a weight to neighbouring numbers.
        slack = _spacing(expected[name], start.dtype) * (2 if precision == "fp32" else 1)
        beyond_slack = moved - (moved - wanted).clamp(-slack, slack)
        factor = scale(moved, wanted)
        yield _with_factor(step, kind, name, distance(beyond_slack, wanted), factor, allowed)
        if wanted.numel() >= _ENOUGH_FOR_A_SCALE and wanted.any():
            allowed = tolerances.usual(f"{kind} scale", precision)
            yield _with_factor(step, f"{kind} scale", name, abs(factor - 1), factor, allowed)


def precision_of(dtype: torch.dtype) -> str:
    return "bf16" if dtype in _NARROW else "fp32"


def _with_factor(
    step: int, kind: str, name: str, size: float, factor: float, allowed: float | None
) -> Gap:
    detail = f" (it is {factor:.2f} times the reference)"
    return Gap(step, kind, name, size, detail, factor, allowed=allowed)


def unchanged(step: int, kind: str, found: Tensors, expected: Tensors) -> Iterator[Gap]:
    for name, value in expected.items():
        if name not in found or found[name].shape != value.shape:
            detail = " (it is missing or misshapen)"
            yield Gap(step, kind, name, math.inf, detail, problem="missing")
        else:
            yield Gap(step, kind, name, distance(found[name], value))


def resumed(step: int, loaded: Tensors, saved: Tensors) -> Iterator[Gap]:
    return unchanged(step, "resumed value", loaded, saved)


def reductions(
    step: int, found: Tensors, expected: Tensors, in_bf16: Container[str] = ()
) -> Iterator[Gap]:
    """For gradients that were to be added in fp32: such a sum has digits that bf16 cannot hold.

    `in_bf16` are those computed in bf16. An exact sum of a few such numbers may well fit fp16.
    """
    for name, wanted in expected.items():
        if name not in found:
            continue
        got, wanted = found[name].flatten()[:4096], wanted.flatten()[:4096]
        for dtype in (torch.bfloat16,) if name in in_bf16 else _NARROW:
            all_fit = torch.equal(got.to(dtype).to(got.dtype), got) and got.any()
            # Enough that the run's own roundings cannot have made them all fit by chance.
            if all_fit and int((wanted.to(dtype) != wanted).sum()) >= 16:
                yield narrowed(step, name, dtype)
                break
        else:
            yield Gap(step, "reduction", name, 0)


def narrowed(step: int, name: str, dtype: torch.dtype) -> Gap:
    return Gap(step, "reduction", name, torch.finfo(dtype).eps / 2, f" (it was done in {dtype})")


def nearest_allowed(found: Tensors, exact: Tensors) -> Tensors:
    """For stochastic rounding: of the two bf16 neighbours of each value, the nearer to `found`."""
    allowed = {}
    for name, value in exact.items():
        inner, outer = _neighbours(value)
        got = found[name].float()
        allowed[name] = torch.where((got - inner).abs() <= (got - outer).abs(), inner, outer)
    return allowed


def rounding(step: int, found: Tensors, exact: Tensors) -> Iterator[Gap]:
    """The bias of stochastic rounding, in standard deviations.

    A value 30% of the way between two bf16 numbers must round up 30% of the time. The two halves
    are judged apart, as rounding to nearest is unbiased over both together.
    """
    got, value = (torch.cat([t[name].float().flatten() for name in exact]) for t in (found, exact))
    inner, outer = _neighbours(value)
    chance = (value - inner) / (outer - inner)
    went_out = ((got - outer).abs() < (got - inner).abs()).float()
    large = value.abs() >= _SMALLEST_TO_JUDGE_ROUNDING
    for half, chosen in (("lower", large & (chance < 0.5)), ("upper", large & (chance >= 0.5))):
        deviation = float((chance * (1 - chance))[chosen].sum().sqrt()) or 1.0
        bias = abs(float((went_out - chance)[chosen].sum())) / deviation
        yield Gap(step, "rounding", f"values in the {half} half between two bf16 numbers", bias)


def digest(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().cpu().reshape(-1).contiguous()
    return hashlib.sha1(flat.view(torch.uint8).numpy()).digest() if len(flat) else b""


def replicas(step: int, weights: Tensors, group: Any = None) -> Iterator[Gap]:
    """Every rank's view of the whole weights must be that of rank 0, bit for bit."""
    digests = {name: digest(weight) for name, weight in weights.items()}
    everyones: list[object] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, digests, group)
    if all(theirs == digests for theirs in everyones):
        return
    first = [weights]
    dist.broadcast_object_list(first, dist.get_global_rank(group, 0) if group else 0, group)
    for name, weight in weights.items():
        yield Gap(step, "replica", name, distance(weight, first[0][name]), " (from that of rank 0)")


def _neighbours(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    inner = value.float().contiguous().view(torch.int32) & -0x10000
    return inner.view(torch.float32), (inner + 0x10000).view(torch.float32)


def _spacing(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From each value to the next number of this dtype."""
    return value.double().abs().log2().floor().exp2() * torch.finfo(dtype).eps
