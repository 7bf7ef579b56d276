"""What only a GPU would meet, shown without one: by meta kernels, Triton's tables or flags."""

import sys
import types

import pytest
import torch

from fixtures import available
from fixtures.grid import build, cells, layout
from multirank import suite
from multirank.base import current
from multirank.standins import numerics, streams

PAIRS = cells.read(suite.root() / "tests" / "combinations" / "pairs.txt")


@pytest.mark.parametrize("nproc", [2, 3])
def test_the_rings_halves_fill_the_sums_of_cudas_attention_in_fp32(warm, nproc):
    def body(cell):
        half = layout.of(cell).length // nproc // 2
        x = torch.empty(1, 1, half, 32, device="meta")
        _, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)
        return sums.size(2) - half

    shape = "ragged" if nproc == 3 else "even"
    cell = cells.parse(f"fsdp2-context-fp32-adamw-eager-own-{shape}-real-plain").recipe
    assert warm(body, cell, nproc=nproc) == [0] * nproc


def test_an_a100_skips_the_casts_to_float8_that_would_reach_triton(warm):
    def is_skipped(cell):
        try:
            build.Builder(cell.recipe)
        except pytest.skip.Exception as skip:
            return "this device has no float8" in str(skip)
        return False

    def body(compiled):
        target = available.need("GPUTarget", "triton.backends.compiler")("cuda", 80, 32)
        active = types.SimpleNamespace(get_current_target=lambda: target)
        sys.modules["triton.runtime"].driver = types.SimpleNamespace(active=active)
        current.enter("cuda:0")
        return [cell.name for cell in compiled if not is_skipped(cell)]

    compiled = [cell for cell in PAIRS if cell.has("float8|mxfp8 inductor model")]
    assert compiled
    assert warm(body, compiled, nproc=1) == [[]]


def test_tf32_can_be_read_whichever_switch_turned_it_on(warm):
    def body():
        backends = torch.backends
        numerics.pin()
        backends.fp32_precision = "tf32"  # as transformers does
        found = [numerics.may_use_tf32(), backends.cudnn.allow_tf32]
        if hasattr(backends.cudnn, "conv"):
            backends.cudnn.conv.fp32_precision = "tf32"
        else:
            backends.cudnn.allow_tf32 = True
        return [*found, numerics.may_use_tf32()]

    assert warm(body, nproc=1) == [[False, False, True]]


def train_with(kind, before_step=lambda optimizer: None):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = kind(model.parameters(), lr=0.1)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(5):
        model(torch.randn(2, 4)).square().mean().backward()
        before_step(optimizer)
        optimizer.step()
        optimizer.zero_grad()


def test_check_compares_a_step_that_dynamo_left_capturable(warm):
    def as_dynamo_leaves_it(optimizer):
        def only_for_the_real_step(*_):
            group["capturable"] = False

        group = optimizer.param_groups[0]
        group["capturable"] = True
        optimizer.register_step_pre_hook(only_for_the_real_step)

    checked = warm.check(train_with, torch.optim.AdamW, as_dynamo_leaves_it)
    assert "update" in [row.kind for row in checked.compared]


def test_check_counts_its_steps_though_the_references_step_raised(warm):
    class OfOneKind(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})
            self.own = id(self)

        def step(self):
            assert self.own == id(self), "a copy"

    checked = warm.check(train_with, OfOneKind)
    assert checked.steps == 3
    assert any("does not run on plain copies" in line for line in checked.not_compared)


@pytest.mark.slow
def test_inductor_needs_no_driver_for_a_constant_that_only_passes_for_pinned(warm):
    def body():
        streams.for_offload()
        return torch.compile(lambda: torch.tensor(list(range(16))))().sum().item()

    assert warm(body, nproc=1) == [120]
