"""Ranks must hold one model, and be given different data."""

import pytest
import torch
import torch.distributed as dist
from small import net, ranks, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from multirank import Mismatch

slow = pytest.mark.slow


class Shift(nn.Module):
    def __init__(self, is_used=True):
        super().__init__()
        self.is_used = is_used
        self.register_buffer("by", torch.full((24,), float(dist.get_rank())))

    def forward(self, hidden):
        return hidden + self.by if self.is_used else hidden


def with_a_buffer_of_its_own():
    train(build=lambda: fully_shard(net(Shift())))


def with_a_buffer_that_only_rank_0_trains():
    def follow(shift, inputs, output):
        shift.by.lerp_(inputs[0].detach().mean(0), 0.5)

    (shift := Shift()).register_forward_hook(follow)
    train(build=lambda: DistributedDataParallel(net(shift)))


def with_one_rank_in_eval_mode():
    train(build=lambda: DistributedDataParallel(net(nn.Dropout())).train(dist.get_rank() == 1))


def with_a_teacher_of_its_own():
    torch.manual_seed(dist.get_rank())
    teacher = nn.Linear(6, 6).requires_grad_(False)
    train(lambda z, y: cross_entropy(z, teacher(z.detach()).softmax(1)))


def with_a_layer_that_is_never_reset():
    def build():
        with torch.device("meta"):
            model = fully_shard(net())
        model.to_empty(device="cpu")[0].reset_parameters()
        return model

    train(build=build)


@pytest.mark.parametrize(
    ("target", "name", "words"),
    [
        (with_a_buffer_of_its_own, "different-models", "They differ in `1.by`"),
        pytest.param(with_a_buffer_that_only_rank_0_trains, "different-models", "away", marks=slow),
        pytest.param(with_one_rank_in_eval_mode, "different-models", "0 is in eval", marks=slow),
        pytest.param(with_a_teacher_of_its_own, "different-models", "not trained", marks=slow),
        pytest.param(with_a_layer_that_is_never_reset, "uninitialised", "`2.weight`", marks=slow),
    ],
)
def test_the_ranks_hold_different_models(on_cpu, target, name, words):
    with pytest.raises(Mismatch, match=words) as caught:
        on_cpu.check(target)
    assert caught.value.names == [name]


@slow
def test_what_may_differ_is_left_alone(on_cpu):
    def build():
        model = net(nn.BatchNorm1d(24), Shift(is_used=False))
        model[2].average = nn.Linear(2, 2).requires_grad_(False)
        model[2].average.weight.fill_(dist.get_rank())
        return model

    def average(model):
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            dist.all_reduce(parameter.grad.div_(ranks()))

    def trained(parameters):
        return torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.1)

    checked = on_cpu.check(train, build=build, edit=average, optimizer=trained)
    assert "model" in [row.kind for row in checked.compared]


class Augmented(data.Dataset):
    def __init__(self, seed=0):
        self.rows = torch.randn(48, 12, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(12), index % 6


def epochs(how):
    model = DistributedDataParallel(net())
    optimizer, rank = torch.optim.SGD(model.parameters(), lr=0.1), dist.get_rank()
    torch.manual_seed(rank)
    dataset = Augmented(rank * (how == "own files"))
    dataset.rows *= how != "only noise"
    sampler = None
    if "sampler" in how:
        sampler = data.DistributedSampler(dataset, seed=rank * ("seeded by rank" in how))
    loader = data.DataLoader(dataset, 4, sampler=sampler, num_workers="workers" in how)
    for epoch in range(2):
        next(iter(loader))
        if sampler and "no epoch" not in how:
            sampler.set_epoch(epoch)
        for inputs, targets in loader:
            own = slice(rank, None, ranks()) if how == "sliced" else slice(None)
            cross_entropy(model(inputs[own]), targets[own]).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("sampler, no epoch", "same-order"),
        pytest.param("all to all, workers", "same-data", marks=slow),
        pytest.param("sampler, seeded by rank", "same-data", marks=slow),
    ],
)
def test_the_samples_are_followed_as_the_loader_gives_them(on_cpu, how, name):
    with pytest.raises(Mismatch, match="for inputs, targets in loader") as caught:
        on_cpu.check(epochs, how, watch=60)
    assert caught.value.names == [name]


@slow
@pytest.mark.parametrize("how", ["sampler, workers", "own files", "only noise", "sliced"])
def test_ranks_that_share_out_the_data_pass(on_cpu, how):
    assert on_cpu.check(epochs, how, watch=60).watched >= 12
