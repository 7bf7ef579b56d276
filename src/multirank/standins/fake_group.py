"""The fake process group finishes a collective without handing back its tensor."""

# No `from __future__ import annotations`: DDP compares a hook's annotations with real types.
from typing import Any

import torch
import torch.distributed as dist

from multirank.standins import active


def for_ddp(model: Any) -> None:
    """DDP reads each reduced bucket from a future, so give it one that holds the bucket."""
    if dist.get_backend() == "fake":
        active.note("DDP's all-reduce in a simulated job")
        model.register_comm_hook(None, _as_it_is)


def _as_it_is(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
