"""The bodies under PyTorch's own two harnesses, set up as PyTorch's tests set them up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.testing._internal import common_distributed

from benchmark import bodies
from benchmark.plan import CASES, RANKS


class TestPerTest(common_distributed.MultiProcessTestCase):
    world_size = RANKS

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def run_body(self, body: str) -> None:
        store = dist.FileStore(self.file_name, RANKS)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=RANKS)
        getattr(bodies, body)()
        dist.barrier()
        dist.destroy_process_group()


class TestContinuous(common_distributed.MultiProcContinuousTest):
    world_size = RANKS

    device_type = "cpu"

    @classmethod
    def backend_str(cls, *_: object) -> str:
        return "gloo"

    def run_body(self, body: str) -> None:
        getattr(bodies, body)()


def _test(body: str) -> Callable[[Any], None]:
    return lambda self: self.run_body(body)


for _body, _number in CASES:
    setattr(TestPerTest, f"test_{_body}_{_number:03}", _test(_body))
    setattr(TestContinuous, f"test_{_body}_{_number:03}", _test(_body))
