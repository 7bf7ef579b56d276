"""`check` follows pipelines and experts, and catches what goes wrong in each."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from fixtures import batches, models
from fixtures.batches import Batch
from fixtures.models import pretrained
from fixtures.plans import experts, optimizers, parallel, precisions
from fixtures.plans.pipeline import Staged, keep_stage
from multirank import Mismatch, NotChecked


def staged(rounds=1, max_norm=None, by_stage=False, meddle=False):
    mesh = parallel.mesh(stages=2, data=dist.get_world_size() // 2)
    model = keep_stage(models.transformer(32, 32), mesh["stages"])
    if mesh["data"].size() > 1:
        parallel.fsdp2(model, over=mesh["data"])
    loop = Staged(2 * rounds, max_norm=max_norm, mesh=mesh["stages"], rounds=rounds)
    if meddle and dist.get_rank() == 1:
        sending = pipelining.PipelineStage.get_bwd_send_ops

        def halved(stage, chunk):
            operations = sending(stage, chunk)
            for operation in operations:
                operation.tensor.mul_(0.5)
            return operations

        pipelining.PipelineStage.get_bwd_send_ops = halved
    optimizer, index = torch.optim.AdamW(model.parameters()), mesh["data"].get_local_rank()
    for step in range(9):
        loop.backward(model, [Batch.make(32, 16, 0, step, index, n) for n in range(2 * rounds)])
        if by_stage:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()


def test_a_sound_pipeline_passes(on_cpu):
    checked = on_cpu.check(staged, max_norm=0.05)
    assert (checked.wrappers, checked.notes) == (["pipeline"], [])
    assert {"gradient", "clipped gradient", "update"} <= {row.kind for row in checked.compared}


@pytest.mark.slow
def test_a_sound_pipeline_of_sharded_stages_passes(on_cpu):
    assert on_cpu.check(staged, nproc=4).wrappers == ["FSDP2", "pipeline"]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"rounds": 2}, "gradient", "those of earlier steps too"),
        ({"by_stage": True}, "clipped gradient", "not of the whole gradient"),
        ({"meddle": True}, "output", "for the stage's input"),
    ],
)
def test_a_fault_in_a_pipeline_is_caught(on_cpu, fault, kind, words):
    with pytest.raises(Mismatch, match=words) as caught:
        on_cpu.check(staged, **fault)
    assert caught.value.findings[0].kind == kind


def split_backward():
    stages = [
        pipelining.PipelineStage(nn.Linear(4, 4), index, 4, torch.device("cpu"))
        for index in (dist.get_rank(), dist.get_rank() + 2)
    ]
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 4, nn.functional.mse_loss)
    data = torch.randn(8, 4)
    schedule.step(data) if dist.get_rank() == 0 else schedule.step(target=data)


def test_a_split_backward_is_not_checked(on_cpu):
    with pytest.raises(NotChecked, match="splits backward in two"):
        on_cpu.check(split_backward, timeout=30)


def take_steps(model, optimizer, index):
    for step in range(9):
        batches.loss(model, Batch.make(model.vocab, 16, 0, step, index, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()


def with_experts(averaged):
    model = experts.with_fsdp2(models.moe(128, 32, 1), precisions.FP32)
    if averaged:
        experts.average_gradients(model)
    take_steps(model, torch.optim.AdamW(model.parameters()), dist.get_rank())


def test_experts_pass_only_if_their_gradients_are_averaged_too(on_cpu):
    assert on_cpu.check(with_experts, True).wrappers == ["FSDP2", "experts"]
    with pytest.raises(Mismatch, match=r"(?s)gradient of \S+experts\..*summed, not averaged"):
        on_cpu.check(with_experts, False)


def with_its_own_plan(folder):
    model = pretrained.load(folder, **pretrained.with_plan("ep", "mixtral"))
    take_steps(model, optimizers.ADAMW.build(model.parameters()), 0)


@pytest.mark.slow
def test_the_expert_plan_of_transformers_passes(on_cpu, tmp_path):
    on_cpu(lambda: pretrained.save(pretrained.small_config("qwen3_moe"), tmp_path))
    assert "experts" in on_cpu.check(with_its_own_plan, tmp_path).wrappers


def with_muon(by_shard):
    model = parallel.fsdp2(models.linears(64, 64, 64))
    muon = getattr(torch.optim, "Muon", None) or pytest.skip("this torch has no Muon")
    if by_shard:
        home, real = torch.optim._muon, torch.optim._muon._zeropower_via_newtonschulz

        def of_the_shard(update, *rest):
            if not hasattr(update, "to_local"):
                return real(update, *rest)
            return update.from_local(
                real(update.to_local(), *rest), update.device_mesh, update.placements
            )

        home._zeropower_via_newtonschulz = of_the_shard
    take_steps(model, muon(model.parameters()), dist.get_rank())


def test_muon_passes_unless_each_shard_is_orthogonalized_alone(on_cpu):
    assert "orthogonal update" in {row.kind for row in on_cpu.check(with_muon, False).compared}
    with pytest.raises(Mismatch, match="orthogonal update"):
        on_cpu.check(with_muon, True)
