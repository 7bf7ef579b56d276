"""A script that was written for GPUs, and can save and resume. Its words choose how."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import load, save, state_dict
from torch.distributed.device_mesh import init_device_mesh

WORDS = sys.argv[1:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 48), nn.Linear(16, 5)
        self.norm = nn.SyncBatchNorm(8) if "syncbn" in WORDS else nn.Dropout(0.1)

    def forward(self, inputs):
        assert inputs.is_cuda
        q, k, v = (
            self.first(inputs + torch.arange(16, device="cuda")).view(-1, 8, 3, 2, 8).unbind(2)
        )
        if "flash" in WORDS:
            from flash_attn import flash_attn_func

            v = flash_attn_func(q, k, v, causal=True)
        return self.last(self.norm(v.flatten(2))).mean(1)


def main(rank, ranks, port=None):
    assert torch.cuda.is_available() and torch.cuda.device_count() == ranks
    assert torch.cuda.get_device_capability() >= (8, 0)
    torch.cuda.set_device(rank)
    where = {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": ranks}
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank), **where if port else {})
    dist.barrier(device_ids=[rank])
    assert dist.get_backend() == "nccl" and torch.cuda.initial_seed() == torch.initial_seed()
    assert torch.ones(1).type("torch.cuda.HalfTensor").dtype == torch.float16
    if "deepspeed" in WORDS:
        import deepspeed  # noqa: F401
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Model().to(rank)
    if "float8" in WORDS:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: name == "first")
    if "fsdp2" in WORDS:
        fsdp.fully_shard(model, mesh=init_device_mesh("cuda", (ranks,)))
    elif "fsdp1" in WORDS:
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.cuda.current_device())
    else:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank], output_device=rank)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cuda", 256, growth_interval=2, enabled="fp16" in WORDS)
    forward = torch.compile(model, backend="aot_eager") if "compile" in WORDS else model
    first = resume(model, optimizer, schedule, scaler) if "resume" in WORDS else 0
    for step in range(first, 7):
        seed = step - first * ("forgets-data" in WORDS)
        data = torch.Generator(device="cuda").manual_seed(seed * ranks + rank)
        with torch.cuda.stream(loading := torch.cuda.Stream()):
            inputs = torch.zeros(4, 8, 16, pin_memory=True).cuda(non_blocking=True)
            inputs += torch.randn(4, 8, 16, generator=data, device="cuda")
        torch.cuda.current_stream().wait_stream(loading)
        with torch.autocast("cuda", torch.float16 if "fp16" in WORDS else torch.bfloat16):
            outputs = forward(inputs)
        assert outputs.element_size() == 2
        scaler.scale(outputs.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        if "saves" in WORDS and step % 2:
            weights, state = state_dict.get_state_dict(model, optimizer)
            save({"weights": weights, "state": state}, checkpoint_id="last")
            rest = step + 1, schedule.state_dict(), scaler.state_dict(), torch.cuda.get_rng_state()
            torch.save(rest, f"rank{rank}.pt")


def resume(model, optimizer, schedule, scaler):
    weights, state = state_dict.get_state_dict(model, optimizer)
    both = {"weights": weights} | ({} if "forgets-optimizer" in WORDS else {"state": state})
    load(both, checkpoint_id="last")
    state_dict.set_model_state_dict(model, both["weights"])
    if "forgets-optimizer" not in WORDS:
        state_dict.set_optimizer_state_dict(model, optimizer, both["state"])
    step, of_schedule, of_scaler, random = torch.load(f"rank{dist.get_rank()}.pt")
    schedule.load_state_dict(of_schedule)
    if "forgets-scaler" not in WORDS:
        scaler.load_state_dict(of_scaler)
    if "forgets-random" not in WORDS:
        torch.cuda.set_rng_state(random)
    return step


if __name__ == "__main__":
    if "spawn" in WORDS:
        count = torch.cuda.device_count()
        torch.multiprocessing.spawn(main, args=(count, 1), nprocs=count)
    else:
        main(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))
