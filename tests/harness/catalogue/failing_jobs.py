"""Small jobs that fail, for plain torchrun: `failing_jobs.py FOLDER JOB...`.

None uses the suite's fixtures, or the recipe of its bug's own test. A start of torch costs more
than most of them, so they share one, and torch's own hook prints each traceback to FOLDER/JOB.RANK.
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def mlp(width=128, inner=128):
    return nn.Sequential(
        nn.Linear(width, inner, bias=False), nn.GELU(), nn.Linear(inner, width, bias=False)
    )


def step(model, optimizer, dtype=torch.float32):
    model(torch.randn(16, 128, dtype=dtype)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def low_bit(model, kind="AdamW8bit", **options):
    import torchao.optim

    return getattr(torchao.optim, kind)(model.parameters(), **options)


def flat_low_bit_state():
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    with torch.compiler.set_stance("force_eager"):
        step(model, optimizer := low_bit(model))
    FullyShardedDataParallel.optim_state_dict(model, optimizer)


def resumed_low_bit_state():
    model = fully_shard(mlp().bfloat16(), mesh=mesh())
    optimizer = low_bit(model, "AdamWFp8")
    with torch.compiler.set_stance("force_eager"):
        step(model, optimizer, torch.bfloat16)
    optimizer.load_state_dict(optimizer.state_dict())
    step(model, optimizer, torch.bfloat16)


def whole_low_bit_state():
    model = fully_shard(mlp(), mesh=mesh())
    with torch.compiler.set_stance("force_eager"):
        step(model, optimizer := low_bit(model, "AdamW4bit"))
    whole = state_dict.StateDictOptions(full_state_dict=True)
    saved = state_dict.get_optimizer_state_dict(model, optimizer, options=whole)
    state_dict.set_optimizer_state_dict(model, optimizer, saved, options=whole)


def rounding_under_tp():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp().bfloat16(), mesh(), plan)
    step(model, low_bit(model, "_AdamW", bf16_stochastic_round=True), torch.bfloat16)


def compiled_low_bit_step():
    model = fully_shard(mlp(), mesh=mesh())
    optimizer = low_bit(model, "AdamWFp8")
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    step(model, optimizer)


def clipping_half_a_plan():
    model = nn.Sequential(mlp(), nn.LayerNorm(128))
    parallelize_module(model[0], mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model(torch.randn(4, 128)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)


def clipping_two_meshes():
    other = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("a", "b"))
    model = nn.Sequential(fully_shard(mlp(), mesh=mesh()), fully_shard(mlp(), mesh=other))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=float("inf"))


def milestones_in_a_checkpoint():
    optimizer = torch.optim.SGD(mlp().parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    dcp.save({"lr": schedule}, checkpoint_id=FOLDER / "milestones")
    dcp.load({"lr": schedule}, checkpoint_id=FOLDER / "milestones")
    dcp.save({"lr": schedule}, checkpoint_id=FOLDER / "milestones again")


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(2))
        self.place = nn.Parameter(torch.zeros(8, 512))

    def forward(self, hidden):
        twice = hidden.shape[1] * 2
        for layer in self.layers:
            hidden = layer(hidden).relu()
        return (hidden + self.place).reshape(len(hidden), twice, -1)


def size_across_buckets():
    model = DistributedDataParallel(Placed(), bucket_cap_mb=1)
    torch.compile(model, dynamic=True, backend="aot_eager")(torch.randn(4, 8, 512))


# The script's own mistakes, in the words of known bugs.


def own_comparison():
    return distribute_tensor(torch.ones(4), mesh(), [Shard(0)]) < torch.ones(4)


def own_unused_layer():
    model = mlp()
    model[0].spare = nn.Linear(2, 2)
    model = DistributedDataParallel(model)
    for _ in range(2):
        model(torch.randn(2, 128)).sum().backward()


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        torch._dynamo.reset()
        with open(FOLDER / f"{name}.{dist.get_rank()}", "w") as log:
            try:
                globals()[name]()
            except BaseException:
                with contextlib.redirect_stderr(log):
                    sys.excepthook(*sys.exc_info())
    dist.destroy_process_group()
