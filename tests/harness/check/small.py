"""A small DDP job, in which a test replaces one piece."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 24), *middle, nn.Tanh(), nn.Linear(24, 6))


def nothing(*_):
    pass


def train(
    loss=functional.cross_entropy,
    edit=nothing,
    after=nothing,
    build=lambda: DistributedDataParallel(net()),
    optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    steps=3,
):
    model = build()
    optimizer = optimizer(model.parameters())
    data = torch.Generator().manual_seed(1 + dist.get_rank())
    for step in range(1, steps + 1):
        inputs, targets = torch.randn(8, 12, generator=data), torch.randint(6, (8,), generator=data)
        loss(model(inputs), targets).backward()
        edit(model)
        optimizer.step()
        optimizer.zero_grad()
        model = after(step, model, optimizer) or model


def ranks():
    return dist.get_world_size()


def total(value):
    value = torch.as_tensor(value).detach().clone()
    dist.all_reduce(value)
    return value
