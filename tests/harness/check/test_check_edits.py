"""What a script does on purpose is a match with a note, unless one process would do otherwise."""

import copy

import pytest
import torch
import torch.distributed as dist
from small import net, ranks, total, train
from torch import nn
from torch.distributed import fsdp
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from multirank import Mismatch

slow = pytest.mark.slow


def sharded():
    return fsdp.fully_shard(net())


def shards(model):
    return [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]


def clip(model, squares=lambda own: own):
    norm = squares(sum(shard.square().sum() for shard in shards(model))).sqrt()
    torch._foreach_mul_(shards(model), min(1, 0.037 / float(norm)))


def clamp(model):
    for parameter in model.parameters():
        parameter.grad.data.clamp_(-0.02, 0.02)


def average(model):
    for parameter in model.parameters():
        parameter.grad = total(parameter.grad) / ranks()


def by_tokens(model):
    torch._foreach_mul_(shards(model), ranks() / float(total(8)))


def summed(z, y):
    return cross_entropy(z, y, reduction="sum")


def hooked(register, hook):
    model = DistributedDataParallel(net())
    for parameter in model.parameters():
        getattr(parameter, register)(hook)
    return model


def halve(parameter):
    parameter.grad.mul_(0.5)


class Reducing(torch.optim.Optimizer):
    def __init__(self, parameters, divisor=ranks):
        super().__init__(parameters, {"lr": 0.1})
        self.divisor = divisor()

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] * total(parameter.grad) / self.divisor


def shrink(model):
    model.module[0].weight.data.mul_(0.99)


def look_ahead(model):
    """A first gradient only moves the weights, for the one that is stepped on."""
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), shards(model), alpha=0.05)
    model.zero_grad()
    model(torch.full((8, 12), float(dist.get_rank()))).square().mean().backward()


SOUND = {
    "two passes": ({"edit": look_ahead}, "a backward pass is thrown away"),
    "clipping": ({"edit": clip}, "changes gradients by its own code, at"),
    "clamping": ({"edit": clamp}, "changes gradients by its own code, at"),
    "shards": ({"edit": lambda m: clip(m, total), "build": sharded}, "changes gradients"),
    "tokens": ({"edit": by_tokens, "loss": summed}, "changes gradients"),
    "averaging": ({"edit": average, "build": net}, "reduces gradients by its own code"),
    "hook": ({"build": lambda: hooked("register_hook", lambda g: g.clamp(-0.1, 0.1))}, "hooks"),
    "late hook": ({"build": lambda: hooked("register_post_accumulate_grad_hook", halve)}, "hooks"),
    "optimizer": ({"build": net, "optimizer": Reducing}, "Reducing reduces the gradients itself"),
    "weights": ({"edit": shrink}, "changes weights between backward and"),
    "rate": ({"optimizer": lambda p: torch.optim.SGD(p, lr=0.1 * ranks())}, "rate is 2 times"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "clipping")) for n in SOUND])
def test_an_edit_that_one_process_would_make(on_cpu, name):
    pieces, note = SOUND[name]
    checked = on_cpu.check(train, **pieces)
    assert [line for line in checked.notes if note in line] and not checked.not_compared[1:]


WRONG = {
    "shard's norm": ({"edit": clip, "build": sharded}, "gradient-edits"),
    "clipped first": ({"edit": lambda m: (clip(m), average(m)), "build": net}, "gradient-edits"),
    "twice": ({"edit": lambda m: torch._foreach_div_(shards(m), ranks())}, "gradient-edits"),
    "by rank": ({"edit": lambda m: shards(m)[0].mul_(1 + dist.get_rank())}, "gradient-edits"),
    "hook": ({"build": lambda: hooked("register_hook", lambda g: g / ranks())}, "loss-scale"),
    "optimizer": ({"build": net, "optimizer": lambda p: Reducing(p, lambda: 1)}, "update"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "twice")) for n in WRONG])
def test_an_edit_that_depends_on_the_ranks(on_cpu, name):
    with pytest.raises(Mismatch) as caught:
        on_cpu.check(train, **WRONG[name][0])
    assert caught.value.names == [WRONG[name][1]]


class WithAMomentumEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, inputs):
        for mine, theirs in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            mine.data = 0.9 * mine.data + 0.1 * theirs.data
        return self.student(inputs) - self.teacher(inputs.flip(0))


def narrow_weights_and_a_wide_sum():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return fsdp.fully_shard(net().bfloat16(), mp_policy=policy)


@slow
@pytest.mark.parametrize(
    "build",
    [lambda: DistributedDataParallel(WithAMomentumEncoder()), narrow_weights_and_a_wide_sum],
)
def test_what_a_model_or_a_policy_asks_for_is_not_blamed(on_cpu, build):
    assert on_cpu.check(train, build=build).steps == 3
