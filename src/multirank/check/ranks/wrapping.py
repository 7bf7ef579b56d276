"""What happens as a model is wrapped: its size is weighed, and its weights must stay the same."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import psutil
import torch
from torch import nn

from multirank.check.ranks.peers import Peers
from multirank.oracle import compare, layouts
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Held, Piece
from multirank.oracle.mismatch import NotChecked

# For each element, on each rank: fp32 copies of the weights before and after wrapping, before and
# after the step and in the reference; of five gradients; and of the optimizer's two moments.
_BYTES_IF_TRAINED = 48
_BYTES_IF_FROZEN = 20

Key = tuple[int, str]


@dataclass
class Wrapping:
    began_on_meta: bool = False
    _places: dict[int, tuple[nn.Parameter, set[Key]]] = field(default_factory=dict)
    """Where each parameter was before it was wrapped. More than one place is a tie."""
    _sizes: dict[Key, tuple[int, bool]] = field(default_factory=dict)
    _changes: dict[Key, list[tuple[Piece, Piece]]] = field(default_factory=dict)
    """Each parameter before and after each time that it was wrapped."""
    _free: int = field(default_factory=lambda: psutil.virtual_memory().available)

    def weigh(self, held: Iterable[Held]) -> None:
        """Refuses a model as soon as the parts seen so far leave no room for a reference."""
        self._sizes |= {_key(one): (one.elements, one.trainable) for one in held}
        sizes = self._sizes.values()
        needed = sum(
            n * (_BYTES_IF_TRAINED if trained else _BYTES_IF_FROZEN) for n, trained in sizes
        )
        needed *= int(os.environ["LOCAL_WORLD_SIZE"])
        if needed > self._free:
            elements = sum(count for count, _ in sizes)
            raise NotChecked(
                f"the model is too large: for {elements / 1e6:,.0f} million parameters or more, "
                f"a reference on each rank takes {needed / 1e9:,.0f} GB, and "
                f"{self._free / 1e9:,.0f} GB are free. Shrink it to under "
                f"{elements * self._free / needed / 1e6:,.0f} million with the script's own "
                "options (two layers, a smaller width or vocabulary), or use fewer ranks"
            )

    def begin(self, module: nn.Module) -> dict[Key, tuple[Held, Piece]]:
        held = layouts.held(module)
        self.weigh(held)
        for one in held:
            self.began_on_meta |= one.parameter.is_meta
            if not hasattr(one.parameter, "_param_infos"):  # FSDP1's one for many
                self._places.setdefault(id(one.parameter), (one.parameter, set()))[1].update(
                    _keys(one)
                )
        return {_key(one): (one, one.weight()) for one in held if not one.parameter.is_meta}

    def end(
        self, wrapped: nn.Module, begun: dict[Key, tuple[Held, Piece]], is_in_place: bool
    ) -> None:
        for one in layouts.held(wrapped):
            was, before = begun.get(_key(one), (None, None))
            if was and before and not (is_in_place and was.parameter is one.parameter):
                self._changes.setdefault(_key(one), []).append((before, one.weight()))

    def gaps(self, held: list[Held], weights: dict[str, Piece], peers: Peers) -> Iterator[Gap]:
        """Once, at the first step. `weights` are those that the first forward pass used."""
        yield from self._broken_ties(held)
        changes = {o.name: self._changes.get(_key(o), []) for o in held if o.name in weights}
        self._changes = {}
        counts = peers.gather({name: len(pairs) for name, pairs in changes.items()})
        # With a start on the meta device, one rank may have had weights and the others none.
        changes = {
            n: pairs for n, pairs in changes.items() if all(c[n] == len(pairs) for c in counts)
        }
        pieces = (piece for pairs in changes.values() for pair in pairs for piece in pair)
        layouts.wholes(weights | {str(number): piece for number, piece in enumerate(pieces)})
        sizes = {
            n: [compare.distance(b.whole, a.whole) for a, b in pairs]
            for n, pairs in changes.items()
        }
        changed = set().union(*peers.gather({name for name in sizes if any(sizes[name])}))
        for name, pairs in ((name, pairs) for name, pairs in changes.items() if pairs):
            size, wrapped, used = 0.0, pairs[-1][1].whole, weights[name].whole
            if name in changed:
                size = max(_changed(before.whole, after.whole, peers) for before, after in pairs)
            # A script may load or initialise weights after wrapping, but not shuffle them.
            if not size and _is_shuffled(used, wrapped):
                size = compare.distance(used, wrapped)
            yield Gap(1, "wrapped value", name, size)

    def _broken_ties(self, held: list[Held]) -> Iterator[Gap]:
        names = {key: one.name for one in held for key in _keys(one)}
        ties, self._places = self._places.values(), {}
        for _, keys in ties:
            if len(apart := sorted({names[key] for key in keys if key in names})) > 1:
                text = f"`{apart[1]}` was tied to `{apart[0]}`, and no longer is."
                reason = (
                    "wrapping or to_empty() gave each of two tied weights its own copy: tie again"
                )
                yield Gap(1, "wrapped value", apart[1], 1, reason=reason, text=text)


def _changed(before: torch.Tensor, after: torch.Tensor, peers: Peers) -> float:
    """A wrapper may take each element from any rank, as when DDP broadcasts from the first."""
    is_kept = (after == before) | (after.isnan() & before.isnan())
    is_kept = peers.add_up(is_kept.int()).bool()
    return 0.0 if is_kept.all() else compare.distance(after, after.where(is_kept, before))


def _key(one: Held) -> Key:
    return _keys(one)[0]


def _keys(one: Held) -> list[Key]:
    return [(id(module), attribute) for module, attribute in one.places]


def _is_shuffled(found: torch.Tensor, given: torch.Tensor) -> bool:
    if found.shape != given.shape or torch.equal(found, given) or found.max() != given.max():
        return False
    values = [tensor.flatten().double().sort().values for tensor in (found, given)]
    return torch.equal(*values) and len(values[0].unique_consecutive()) > 2
