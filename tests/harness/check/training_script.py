"""A training script as a user would write one: it knows nothing of multirank.

Each word on its command line turns on a feature, or plants a fault.
"""

import contextlib
import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH = 48, 64
ENGINE = torch.autograd.Variable._execution_engine


@dataclass
class Output:
    logits: torch.Tensor
    hidden: torch.Tensor


class Block(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.drop = nn.Dropout(0.2 if "dropout" in words else 0.0)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(self.norm(hidden)).relu()))


class Model(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(words) for _ in range(2))
        self.norm = nn.BatchNorm1d(16) if "batchnorm" in words else nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if "tied" in words:
            self.head.weight = self.embed.weight

    def forward(self, batch):
        hidden = self.embed(batch["tokens"])
        for block in self.blocks:
            if "reentrant" in self.words or "forgets-masks" in self.words:
                keep = "reentrant" in self.words
                hidden = checkpoint(block, hidden, use_reentrant=keep, preserve_rng_state=keep)
            else:
                hidden = block(hidden)
        if "kept-loss" in self.words:
            self.penalty = hidden.square().mean()
        return Output(self.head(self.norm(hidden)), hidden)


def build(words, seed):
    torch.manual_seed(seed + dist.get_rank() * ("own-seeds" in words))
    with torch.device("meta" if "meta" in words else "cpu"):
        model = Model(words)
    if "frozen" in words:
        model.blocks[0].requires_grad_(False)
    if "bf16" in words or ("float8" in words and "masters" not in words):
        model.bfloat16()
    if "float8" in words:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather="gather" in words)
        convert_to_float8_training(model.blocks, config=config)
    return model


def split(model, words, mesh):
    is_by_position = "sp" in words or "plain-norm" in words
    between = Shard(1) if is_by_position else Replicate()
    for block in model.blocks:
        plan = {
            "up": tp.ColwiseParallel(input_layouts=between),
            "down": tp.RowwiseParallel(output_layouts=between),
        }
        if "sp" in words:
            plan["norm"] = tp.SequenceParallel(use_local_output=True)
        tp.parallelize_module(block, mesh, plan)
    if is_by_position:
        ends = {
            "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "norm": tp.SequenceParallel(use_local_output=True),
            "head": tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        }
        tp.parallelize_module(model, mesh, ends)


def wrap(model, words):
    """Returns the model, and which of the data-parallel ranks this is."""
    index, options = dist.get_rank(), {}
    if "hsdp" in words:
        options["mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    if "tp" in words:
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        split(model, words, mesh["tp"])
        index, options["mesh"] = mesh["dp"].get_local_rank(), mesh["dp"]
    for number, block in enumerate(model.blocks):
        if "compile-blocks" in words:
            block.compile(backend="aot_eager")
        if "recompute" in words:
            model.blocks[number] = checkpoint_wrapper(block)
    if "fsdp2" in words or "hsdp" in words:
        if "mixed" in words:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for unit in (*model.blocks, model):
            fully_shard(unit, **options)
    if "fsdp1" in words:
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            use_orig_params="flat" not in words,
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if "mixed" in words else None,
        )
    if "ddp" in words:
        model = DistributedDataParallel(model, find_unused_parameters="find-unused" in words)
        hooks = {
            "summed": summed,
            "narrowed": narrowed,
            "compress": default_hooks.fp16_compress_hook,
        }
        for word in words & hooks.keys():
            model.register_comm_hook(None, hooks[word])
    if "meta" in words:
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.uniform_(parameter.detach().to_local(), -0.2, 0.2)
    for backend in words & {"aot_eager", "inductor"}:
        model = torch.compile(model, backend=backend)
    return model, index


def summed(_, bucket):
    done = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return done.then(lambda future: future.value()[0])


def narrowed(_, bucket):
    done = dist.all_reduce(bucket.buffer().bfloat16() / 2, async_op=True).get_future()
    return done.then(lambda future: future.value()[0].float())


class Normalized(torch.optim.Optimizer):
    """Its step depends on the whole tensor, as LAMB's and Muon's do."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad / parameter.grad.abs().max(), alpha=group["lr"])


def make_optimizer(parameters, words):
    if "groups" in words:
        vectors, matrices = ([p for p in parameters if p.dim() == dim] for dim in (1, 2))
        parameters = [{"params": matrices}, {"params": vectors, "weight_decay": 0, "lr": 0.02}]
    if "left-out" in words:
        parameters = parameters[:-1]
    if "sgd" in words:
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    if "normalized" in words:
        return Normalized(parameters, {"lr": 0.1})
    if "zero" in words:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW)
    if "8bit" in words:
        from torchao.optim import AdamW8bit

        return AdamW8bit(parameters, bf16_stochastic_round="stochastic" in words)
    rate = 0.004 * (1 + dist.get_rank() * ("own-rates" in words))
    return torch.optim.AdamW(parameters, lr=rate, weight_decay=4, fused="fused" in words or None)


class Run:
    def __init__(self, words, seed):
        self.words = words
        self.inner = build(words, seed)
        parameters = list(self.inner.parameters())
        self.model, index = wrap(self.inner, words)
        if "early-optimizer" not in words:
            parameters = list(self.model.parameters())
        self.temperature = nn.Parameter(torch.ones(()))
        parameters += [self.temperature] * ("temperature" in words)
        self.optimizer = make_optimizer(parameters, words)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.5, total_iters=4)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled="fp16" in words)
        index = dist.get_rank() if "data-by-rank" in words else index
        self.data = torch.Generator().manual_seed(seed * 100 + index * ("same-data" not in words))

    def batch(self):
        tokens = torch.randint(VOCAB, (4, 17), generator=self.data)
        targets = tokens[:, 1:].clone()
        if "padded" in self.words:
            targets[:, : 3 + 6 * dist.get_rank()] = -100
        return {"tokens": tokens[:, :-1]}, targets.flatten()

    def loss(self, inputs, targets):
        words = self.words
        dtype = torch.float16 if "fp16" in words else torch.bfloat16
        with torch.autocast("cpu", dtype, enabled="autocast" in words or "fp16" in words):
            output = (self.inner if "round-ddp" in words else self.model)(inputs)
        logits = output.logits
        if "in-place" in words:
            logits /= 2
        if "temperature" in words:
            logits = logits * self.temperature
        logits = logits.flatten(0, 1).float()
        if "by-token" in words:
            dist.all_reduce(count := (targets >= 0).sum())
            loss = functional.cross_entropy(logits, targets, reduction="sum") / count
            return loss if "summed" in words else loss * dist.get_world_size()
        loss = functional.cross_entropy(logits, targets)
        if "kept-loss" in words:
            loss = loss + self.inner.penalty + output.hidden.abs().mean()
        if "two-halves" in words:
            loss = (loss + functional.cross_entropy(-logits, targets)) / 2
        if "l2" in words:
            loss = loss + 0.01 * self.inner.head.weight.square().sum()
        return loss

    def backward(self):
        count = 3 if "accumulate" in self.words else 1
        for number in range(count):
            if "zero-each" in self.words:
                self.optimizer.zero_grad()
            waits = "no-sync" in self.words and number < count - 1 + ("never-sync" in self.words)
            if hasattr(self.model, "set_requires_gradient_sync"):
                self.model.set_requires_gradient_sync(not waits)
                waits = False
            with self.model.no_sync() if waits else contextlib.nullcontext():
                loss = self.loss(*self.batch())
                if self.words & {"five-percent", "overwritten"}:
                    loss.register_hook(lambda _: ENGINE.queue_callback(self.plant))
                self.scaler.scale(loss / count).backward()
        if "by-hand" in self.words:
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    def clip(self):
        words, parameters = self.words, list(self.model.parameters())
        if "fp16" in words and "clip" in words and "still-scaled" not in words:
            self.scaler.unscale_(self.optimizer)
        if "clip" in words and "fsdp1" in words and "local-norm" not in words:
            self.model.clip_grad_norm_(0.1)
        elif "clip" in words:
            clip_grad_norm_(self.model.parameters(), 0.1)
        if "clip-with-norm" in words:
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.requires_grad])
            nn.utils.clip_grads_with_norm_(parameters, 0.1, norm)
        if "first-clips" in words and dist.get_rank() == 0:
            clip_grad_norm_(parameters, float("inf") if "to-log" in words else 0.1)
        if "own-clip" in words:
            norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
            torch._foreach_mul_([p.grad for p in parameters], 0.25 / norm)

    def plant(self):
        """At the end of backward, where a library's fault would be."""
        if "five-percent" in self.words:
            self.inner.blocks[1].norm.weight.grad.mul_(1.05)
        if "overwritten" in self.words:
            self.inner.blocks[1].up.weight.detach().mul_(0.99)

    def step(self):
        if "closure" in self.words:
            self.optimizer.step(self.backward)
        else:
            self.backward()
            if "zero-late" in self.words:
                self.optimizer.zero_grad()
            self.clip()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if "schedule" in self.words:
            self.schedule.step()
        if "no-zero" not in self.words:
            self.optimizer.zero_grad()

    def evaluate(self):
        self.model.eval()
        with torch.set_grad_enabled("with-gradients" in self.words):
            self.loss(*self.batch())
        self.model.train()


def main(words, seed=0):
    words = set(words.split())
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    run = Run(words, seed)
    if "compile-step" in words:
        run.optimizer.step = torch.compile(run.optimizer.step, backend="aot_eager")
    if "compile-loss" in words:
        run.loss = torch.compile(run.loss, backend="aot_eager", fullgraph="fullgraph" in words)
    if "warm-up" in words:
        run.backward()
        run.model.zero_grad()
    for _ in range(int(os.environ.get("STEPS", 1000))):
        if "probe" in words:
            run.backward()
            run.optimizer.zero_grad()
        if "evaluate" in words:
            run.evaluate()
        run.step()


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
