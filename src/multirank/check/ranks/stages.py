"""Joins the stages of a pipeline, each of which is replayed alone.

A stage must get what the one before it returned, and send back the gradient that its replay gives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from multirank.check.ranks.forward import Forward
from multirank.check.ranks.peers import Peers
from multirank.oracle import compare, reference
from multirank.oracle.gaps import Gap


@dataclass
class Links:
    gaps: list[Gap] = field(default_factory=list)
    sent_back: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)
    """By the number of a forward pass and of its input: what reached the stage before."""


def join(step: int, passes: Sequence[Forward], peers: Peers) -> Links:
    """All ranks call it together. A tensor is known on both sides by its digest."""
    links, mine = Links(), dict[tuple[int, bytes], list[torch.Tensor]]()
    if not peers.stages:
        return links
    last = max(max(stages) for stages in peers.gather_everywhere(peers.stages))
    for forward in passes:
        for path, gradient in forward.received if forward.stage not in (None, last) else ():
            key = forward.stage or 0, compare.digest(forward.outputs[path].whole)
            mine.setdefault(key, []).append(reference.widened(gradient.whole))
    returned = {
        key: found for theirs in peers.gather_everywhere(mine) for key, found in theirs.items()
    }
    for number, forward in enumerate(passes):
        if not forward.stage:
            continue
        keys = [(forward.stage - 1, digest) for digest in forward.input_digests()]
        found = {place: returned[key] for place, key in enumerate(keys) if key in returned}
        links.sent_back |= {(number, at): g[0] for at, g in found.items() if len(g) == 1}
        text = f"stage {forward.stage} is given nothing that the stage before it returned."
        reason = "a tensor was changed, or went astray, between two stages of the pipeline"
        name, size = f"stage {forward.stage}", float(not found)
        links.gaps.append(
            Gap(step, "input", name, size, reason=reason, cause="pipeline", text=text)
        )
    return links
