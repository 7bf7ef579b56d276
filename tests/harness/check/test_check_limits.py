"""What `check` cannot follow is "not checked", with the reason, and never a pass."""

import pytest
import torch
import torch.distributed as dist
import training_script
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from multirank import LaunchError, NotChecked, RankError
from multirank.base.failure import Failure
from multirank.bugs import marker


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    torch.manual_seed(dist.get_rank())
    return DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)


def no_step():
    model, _ = parts()
    model(torch.randn(4, 8)).sum().backward()


def too_large():
    with torch.device("meta"):
        fully_shard(nn.Linear(2**20, 2**20))


def needs_cuda():
    torch.zeros(1, device="cuda")


def stages():
    model = nn.Linear(8, 8 + dist.get_rank())
    model(torch.randn(4, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def hooked_feature():
    (model, _), features = parts(), []
    model.module[0].register_forward_hook(lambda _, __, output: features.append(output))
    (model(torch.randn(4, 8)).sum() + features[0].sum()).backward()


def gradient_penalty():
    (model, _), data = parts(), torch.randn(4, 8, requires_grad=True)
    try:
        torch.autograd.grad(model(data).sum(), data, create_graph=True)
    except Exception:  # a script's own handler must not turn this into a pass
        training_script.main("ddp")


def master_copies():
    model, _ = parts()
    copies = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
    model(torch.randn(4, 8)).sum().backward()
    for copy, parameter in zip(copies, model.parameters(), strict=True):
        copy.grad = parameter.grad
    torch.optim.SGD(copies, lr=0.1).step()


def whole_graph():
    training_script.main("ddp compile-loss fullgraph")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (no_step, "no optimizer step"),
        (too_large, r"too large: for 1,099,\d+ million .* Shrink it to under"),
        (needs_cuda, "needs CUDA, and these ranks have no GPU"),
        (stages, "hold different parameters"),
        (hooked_feature, "uses a tensor from inside Sequential"),
        (gradient_penalty, "gradient penalty"),
        (master_copies, "no model's parameters"),
        (whole_graph, "fullgraph=True"),
    ],
)
def test_the_reason_is_given_and_no_known_bug_accepts_it(on_cpu, target, reason):
    with pytest.raises(NotChecked, match=reason) as raised:
        on_cpu.check(target)
    bug = marker.parse(["a/b#1"], {"when": "torch>=2", "match": "NotChecked"})
    assert not bug.fits(Failure.from_exception(raised.value))


def two_networks():
    """Each network gets gradients from the other's loss, and throws them away."""
    (maker, maker_optimizer), (judge, judge_optimizer) = parts(), parts()
    for step in range(99):
        torch.manual_seed(10 * step + dist.get_rank())
        made = maker(torch.randn(4, 8))
        judge_optimizer.zero_grad()
        judge(made.detach()).square().mean().backward()
        judge_optimizer.step()
        if step % 5 == 4:
            maker_optimizer.zero_grad()
            judge(made).mean().backward()
            maker_optimizer.step()


def two_optimizers():
    model, _ = parts()
    first, second = model.module[0].parameters(), model.module[2].parameters()
    optimizers = torch.optim.SGD(first, lr=0.1), torch.optim.Adam(second)
    while True:
        model(torch.randn(4, 8)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "tensors"), [(two_networks, 8), (two_optimizers, 4)])
def test_several_optimizers_are_all_followed(on_cpu, target, tensors):
    compared = {row.kind: row.tensors for row in on_cpu.check(target).compared}
    assert compared["gradient"] == compared["update"] == tensors


def test_the_error_of_a_run_stays_its_own(on_cpu):
    with pytest.raises(RankError, match="ZeroDivisionError"):
        on_cpu.check(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("missing.py", {}, "there is no script at"),
        (3, {}, "a function or the path of a script"),
        (no_step, {"steps": 0}, "steps must be"),
        (__file__, {"layers": 2}, "no keyword arguments"),
    ],
)
def test_a_bad_call_names_its_cause(on_cpu, target, options, cause):
    with pytest.raises(LaunchError, match=cause):
        on_cpu.check(target, **options)
