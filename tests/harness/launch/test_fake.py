"""The suite on a device that is not the CPU: a tensor on the wrong one fails here, not on a GPU."""

import runpy

import pytest
import second_device
import torch

import multirank
from fixtures import collectives
from fixtures.gaps import assert_matches_reference
from fixtures.grid import build, cells
from multirank import folders, installed
from multirank.bugs import marker, ranges
from multirank.launch.gpus import probes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
        reason="this torch asks other things of a new device",
    ),
]

GRID = folders.suite() / "tests" / "combinations"
RULES = runpy.run_path(str(GRID / "known_bugs.py"))["RULES"]


def meets_a_bug(cell):
    bugs = [marker.parse(r.mark.args, r.mark.kwargs) for r in RULES if r.applies_to(cell)]
    return any(ranges.locate(bug.when, installed.version).inside for bug in bugs)


OFFLOAD = [cells.parse("fsdp1-mixed-offload-eager-own-uneven-real-clip")]
CELLS = [cell for cell in (*cells.read(GRID / "smoke.txt"), *OFFLOAD) if not meets_a_bug(cell)]


@pytest.fixture
def on_it(tmp_path):
    return second_device.on_it, second_device.build(), tmp_path


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.name)
def test_smoke_cell(warm, on_it, cell, tmp_path):
    if cell.has("fsdp2-context"):
        pytest.skip("ring attention needs a fused attention kernel, and this device has none")
    if cell.has("trainer"):
        pytest.skip("accelerate does not know this device, so Trainer would train on the CPU")
    if cell["scale"] != "real":
        job = {"world_size": build.SIMULATED_RANKS, "rank": cell.means("scale")}
        assert warm.simulate(*on_it, build.simulate, cell, **job)
        return
    ranks = warm(*on_it, build.train, cell, tmp_path, nproc=build.ranks(cell, 2))
    assert_matches_reference(ranks)


def test_a_batch_that_is_left_on_the_host_fails(warm, on_it, tmp_path):
    def train():
        prepared = build.prepare(cells.PLAIN)
        multirank.device = lambda: torch.device("cpu")
        return prepared.run()

    with pytest.raises(RuntimeError, match="expected all tensors to be on the same device"):
        warm(*on_it, train)


def test_every_collective_is_staged(warm, on_it):
    def body():
        return {name: collectives.wrong_dtypes(name) for name in collectives.ALL}

    assert warm(*on_it, body, nproc=3) == [{name: [] for name in collectives.ALL}] * 3


@pytest.mark.parametrize("fault", [False, True])
def test_the_probe_trains_a_step_and_notices_a_wrong_sum(warm, on_it, fault):
    def body():
        if fault:  # after the plain collectives have passed, so that only training can tell
            host, plain = second_device.staged._Host, probes.collectives
            right = host.reduce

            def then_break():
                plain()
                host.reduce = lambda *args: right(*args) * 2

            probes.collectives = then_break
        probes.training()

    if not fault:
        assert warm(*on_it, body) == [None, None]
        return
    with pytest.raises(RuntimeError, match="after a step of DDP, the outputs are off"):
        warm(*on_it, body)


def test_check_follows_a_run_on_it(warm, on_it):
    def train():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
        model.to(multirank.device())
        torch.distributed.fsdp.fully_shard(model)
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(3):
            model(torch.randn(4, 8).to(multirank.device())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert warm.check(*on_it, train).steps == 3
