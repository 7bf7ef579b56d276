"""Ranks that share a device which is not the CPU: what fails here would fail on one GPU."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import multirank
from fixtures import collectives
from fixtures.gaps import assert_matches_reference
from fixtures.grid import build, cells
from multirank.launch.driver.launcher import Launcher
from multirank.launch.gpus import probes, staged
from multirank.launch.options import Options
from multirank.plugin.fixture import Torchrun
from multirank.recipe import Recipe
from multirank.results import audit, file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launcher():
    made = Launcher(Options("fake", exact=True, timeout=200))
    yield made
    made.close()


@pytest.fixture
def on_it(launcher, request):
    return Torchrun(launcher, request.node)


def test_a_batch_that_is_left_on_the_host_fails(on_it):
    def train():
        prepared = build.prepare(cells.PLAIN.recipe)
        multirank.device = lambda: torch.device("cpu")
        return prepared.run()

    with pytest.raises(RuntimeError, match="expected all tensors to be on the same device"):
        on_it(train)


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="fake:1"),
        lambda: torch.ones(1).to(1),
        lambda: torch.fake.set_device(1),
        lambda: torch.accelerator.set_device_index(1),
    ],
)
def test_an_index_that_does_not_exist_is_an_error(on_it, use):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        on_it(use, nproc=1)


def test_a_tests_local_rank_names_a_device_that_exists(on_it):
    def body():
        return str(torch.ones(1).to(int(os.environ["LOCAL_RANK"])).device), dist.get_rank()

    assert on_it(body, nproc=3) == [("fake:0", rank) for rank in range(3)]


def test_it_autocasts(on_it):
    def body():
        with torch.autocast("fake", torch.bfloat16):
            hidden = nn.Linear(4, 4, device="fake")(torch.ones(2, 4, device="fake"))
            return hidden.dtype, hidden.softmax(-1).dtype

    assert on_it(body, nproc=1) == [(torch.bfloat16, torch.float32)]


@pytest.mark.parametrize("by_default", [False, True])
def test_every_collective_is_staged(on_it, by_default):
    def body():
        torch.set_default_device(multirank.device() if by_default else None)
        return {name: collectives.wrong_dtypes(name) for name in collectives.ALL}

    assert on_it(body, nproc=3) == [{name: [] for name in collectives.ALL}] * 3


def test_dynamo_does_not_trace_a_staged_collective(on_it):
    def body():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(multirank.device())
        compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        model[1].running_var.fill_(100 * dist.get_rank())
        compiled(torch.ones(2, 4, device=multirank.device())).sum().backward()
        return model[1].running_var.sum().item()

    assert on_it(body) == [0, 0]  # DDP has broadcast the buffer


@pytest.mark.parametrize("fault", [False, True])
def test_the_probe_trains_a_step_and_notices_a_wrong_sum(on_it, fault):
    def body():
        if fault:  # after the plain collectives have passed, so that only training can tell
            right, plain = staged._Host.reduce, probes.collectives

            def then_break():
                plain()
                staged._Host.reduce = lambda *args: right(*args) * 2

            probes.collectives = then_break
        probes.training()

    if not fault:
        assert on_it(body) == [None, None]
        return
    with pytest.raises(RuntimeError, match="after a step of DDP, the outputs are off"):
        on_it(body)


def test_attention_alone_is_told_that_a_warning_will_not_do(on_it):
    def body():
        def kernel(gradient, *args, **kwargs):
            seen.append(torch.is_deterministic_algorithms_warn_only_enabled())
            return gradient, gradient, gradient

        seen, library = [], torch.library.Library("aten", "IMPL")
        backward = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
        library.impl(backward, kernel, "PrivateUse1")
        x = torch.ones(1, device=multirank.device())
        backward(x, x, x, x, x, x, x, x, 1, 1, 0.0, False, x, x)
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return seen, only_warns, torch.backends.cuda.cudnn_sdp_enabled()

    assert on_it(body, nproc=1) == [([False], True, False)]


def train_on_the_default_device(factor):
    torch.set_default_device(multirank.device())
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    torch.distributed.fsdp.fully_shard(model)
    model.set_gradient_divide_factor(2 / factor) if factor != 1 else None
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        model(torch.randn(4, 8)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def test_check_follows_a_run_that_has_set_the_default_device(on_it):
    checked = on_it.check(train_on_the_default_device, 1)
    assert (checked.steps, checked.device) == (3, "fake")
    with pytest.raises(multirank.Mismatch, match="is 2 times"):
        on_it.check(train_on_the_default_device, 2)


SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
mine, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
if sys.argv[1] == "cpu":
    device, ids = "cpu", None
    dist.init_process_group("gloo", rank=mine, world_size=ranks)
else:
    device, ids = torch.device("fake", mine), [mine]
    assert min(torch.fake.device_count(), torch.accelerator.device_count()) > 1
    torch.fake.set_device(mine)
    dist.init_process_group("nccl", device_id=device)
    dist.barrier(device_ids=ids)
torch.manual_seed(0)
rows = torch.randn(3, ranks, 4, 8, device=device)
model = nn.Linear(8, 8).to(str(device))
model = nn.parallel.DistributedDataParallel(model, ids, output_device=ids and mine)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in rows:
    model(step[mine].cpu().to(mine if ids else "cpu")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("device", ["cpu", "fake"])
def test_a_script_may_take_its_local_rank_for_its_data_and_its_device(on_it, tmp_path, device):
    (tmp_path / "train.py").write_text(SCRIPT)
    checked = on_it.check(tmp_path / "train.py", device)
    assert str(checked).startswith(f"match: 3 steps on 2 {device} ranks")
    assert any("shared GPUs" in line for line in checked.not_compared) == (device != "cpu")


def test_a_rehearsal_never_counts_as_a_gpus_run(project):
    project.makepyfile("def test_it(torchrun): torchrun(print)")
    result = project.runpytest_subprocess("--multirank-device=fake", "--multirank-results=r.jsonl")
    result.stdout.fnmatch_lines(["1 test ran on a fake accelerator *: this was no GPU"])
    run = file.read(project.path / "r.jsonl")
    assert (run.setting.device, run.setting.gpus) == ("fake", [])
    assert any(problem.endswith("ran on fake") for problem in audit.problems(run, 0, []))


def test_offloaded_weights_can_start_on_the_meta_device(on_it, tmp_path):
    job = Recipe.parse("fsdp2 offload llama meta")
    assert_matches_reference(on_it(build.train, job, tmp_path))
