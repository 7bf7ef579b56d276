"""`check` on sound models and loops that are unlike the others here."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel as DDP

from multirank import Mismatch


def train(model, loss, own_data=True):
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1 + dist.get_rank() * own_data)
    while True:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def mlp(outputs=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, outputs))


def split(model, **plan):
    return tp.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        heads = (p(x).view(2, 8, self.heads, 8).transpose(1, 2) for p in (self.q, self.k, self.v))
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def divided_heads():
    torch.manual_seed(0)
    model = Attention()
    model.heads //= 2
    split(model, **{name: tp.ColwiseParallel() for name in "qkv"}, out=tp.RowwiseParallel())
    train(model, lambda: model(torch.randn(2, 8, 32)).square().mean(), own_data=False)


def split_classes():
    model = split(mlp(), **{"2": tp.ColwiseParallel(use_local_output=False)})
    with tp.loss_parallel():
        train(
            model,
            lambda: functional.cross_entropy(model(torch.randn(8, 16)), torch.arange(8)),
            False,
        )


def split_outputs():
    model = split(mlp(), **{"2": tp.ColwiseParallel()})
    train(model, lambda: model(torch.randn(8, 16)).square().sum(), own_data=False)


def split_batch():
    plan = {
        "0": tp.ColwiseParallel(input_layouts=Shard(0)),
        "2": tp.RowwiseParallel(output_layouts=Shard(0)),
    }
    model = split(mlp(), **plan)
    train(model, lambda: model(torch.randn(8, 16)).square().sum())


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    model = DDP(
        nn.Sequential(*layers, nn.Linear(72, 1)), gradient_as_bucket_view=True, static_graph=True
    )
    average = copy.deepcopy(model.module)

    def loss():
        images = torch.randn(4, 3, 8, 8)
        return functional.mse_loss(model(images), average(images))

    train(model, loss)


def recurrent():
    model, state = DDP(nn.LSTM(4, 8).double()), [None]

    def loss():
        output, last = model(torch.randn(5, 2, 4, dtype=torch.float64), state[0])
        state[0] = tuple(part.detach() for part in last)
        return output.square().mean() + last[1].mean()

    train(model, loss)


def torchs_transformer():
    torch.manual_seed(0)
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    for unit in (*model.encoder.layers, *model.decoder.layers, model):
        fsdp.fully_shard(unit)
    train(model, lambda: model(torch.randn(2, 5, 16), tgt=torch.randn(2, 3, 16))[..., 0].mean())


def called_twice_in_one_autocast():
    model = DDP(mlp())

    def loss():
        with torch.autocast("cpu"):
            return (
                (model(torch.randn(8, 16)) @ model(torch.randn(8, 16)).T)
                .float()
                .logsumexp(1)
                .mean()
            )

    train(model, loss)


def two_losses_of_two_sizes():
    model = DDP(mlp())

    def loss():
        functional.cross_entropy(model(torch.randn(4, 16)), torch.arange(4)).backward()
        return functional.cross_entropy(model(torch.randn(12, 16)), torch.arange(12))

    train(model, loss)


def whole_step_compiled():
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(data):
        model(data).square().mean().backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(dist.get_rank())
    while True:
        step(torch.randn(8, 16))


def sharded_scaler():
    model = fsdp.FullyShardedDataParallel(mlp(), mixed_precision=fsdp.MixedPrecision(torch.float16))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), ShardedGradScaler("cpu")
    torch.manual_seed(dist.get_rank())
    while True:
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 16)).float().square().mean() * 100).backward()
        scaler.step(optimizer)
        scaler.update()


def sparse_embedding():
    model = DDP(nn.Embedding(50, 8, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    while True:
        optimizer.zero_grad()
        model(torch.randint(50, (8,))).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "target",
    [
        divided_heads,
        split_classes,
        split_batch,
        pytest.param(split_outputs, marks=pytest.mark.slow),
        convolutions,
        pytest.param(recurrent, marks=pytest.mark.slow),
        pytest.param(torchs_transformer, marks=pytest.mark.slow),
        pytest.param(called_twice_in_one_autocast, marks=pytest.mark.slow),
        pytest.param(whole_step_compiled, marks=pytest.mark.slow),
        pytest.param(two_losses_of_two_sizes, marks=pytest.mark.slow),
        pytest.param(sharded_scaler, marks=pytest.mark.slow),
        pytest.param(sparse_embedding, marks=pytest.mark.slow),
    ],
)
def test_it_is_followed(on_cpu, target):
    checked = on_cpu.check(target)
    assert checked.steps == 3
    assert {"output", "gradient", "update"} <= {row.kind for row in checked.compared}


def test_a_gradient_of_pure_noise_is_listed_and_raises_no_alarm(on_cpu):
    def attention_with_a_key_bias():
        torch.manual_seed(0)
        model = Attention()
        split(
            model,
            q=tp.ColwiseParallel(output_layouts=Replicate()),
            out=tp.ColwiseParallel(output_layouts=Replicate()),
        )
        train(model, lambda: model(torch.randn(2, 8, 32)).square().mean(), own_data=False)

    assert on_cpu.check(attention_with_a_key_bias).hidden == ["k.bias"]


def test_a_wrong_plan_shows_in_the_output(on_cpu):
    def softmax_over_a_shard():
        model = mlp()
        model[1] = nn.Softmax(-1)
        split(model, **{"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()})
        train(model, lambda: model(torch.randn(8, 16)).square().mean(), own_data=False)

    with pytest.raises(Mismatch, match=r"(?s)wrong parallel plan.*module: `1` \(Softmax"):
        on_cpu.check(softmax_over_a_shard)
