"""After the steps that are compared in full, what is cheap goes on. So does the watch for hangs."""

import io
import time

import pytest
import torch
import torch.distributed as dist
from small import net, ranks, total, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from multirank import Mismatch, RankTimeout

slow = pytest.mark.slow


def sharded():
    return fully_shard(net())


def unwrap(step, model, optimizer):
    return model.module if step == 5 else None


def slow_down_on_one_rank(step, model, optimizer):
    if step == 6 and dist.get_rank() == 0:
        optimizer.param_groups[0]["lr"] /= 2


def reload_on_one_rank(step, model, optimizer):
    if step == 4 and dist.get_rank():
        optimizer.state.clear()


def save_shards(step, model, optimizer):
    if step == 5 and dist.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt")


@pytest.mark.parametrize(
    ("pieces", "name", "words"),
    [
        ({"after": unwrap}, "replicas", "(?s)step 6: .*no longer called"),
        *(
            pytest.param(*row, marks=slow)
            for row in (
                ({"after": slow_down_on_one_rank, "build": sharded}, "rates", "step 7: .*0.05"),
                (
                    {"after": reload_on_one_rank, "optimizer": torch.optim.Adam},
                    "optimizer-state",
                    "step 5: .* 5 and 1 steps",
                ),
                ({"after": save_shards, "build": sharded}, "partial-checkpoint", "model.pt holds"),
            )
        ),
    ],
)
def test_a_fault_after_the_first_steps(on_cpu, pieces, name, words):
    with pytest.raises(Mismatch, match=words) as caught:
        on_cpu.check(lambda: train(steps=9, **pieces), watch=60)
    assert caught.value.names == [name]


def stepped_by_each_rank(length):
    schedules = []

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.1)
        schedules.append(torch.optim.lr_scheduler.PolynomialLR(made, total_iters=length()))
        return made

    def after(*_):
        for _ in range(ranks()):
            schedules[0].step()

    train(optimizer=optimizer, after=after, steps=16)


@slow
def test_a_schedule_that_each_rank_steps_must_be_that_much_longer(on_cpu):
    assert on_cpu.check(stepped_by_each_rank, lambda: 16 * ranks(), watch=60).watched == 16
    with pytest.raises(Mismatch, match="the schedule ran out at step 9"):
        on_cpu.check(stepped_by_each_rank, lambda: 16, watch=60)


@slow
def test_weights_that_are_overwritten_between_steps_get_a_note(on_cpu):
    def swapping():
        model = DistributedDataParallel(net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(dist.get_rank())
        for step in range(1, 7):
            model(torch.randn(8, 12)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for parameter in model.parameters() if step == 4 else ():
                parameter.data.mul_(0.5)

    (note,) = on_cpu.check(swapping, watch=60).notes
    assert "between steps 4 and 5, by 50%" in note and note.endswith("parameter.data.mul_(0.5)")


@slow
def test_a_new_optimizer_goes_on_counting_and_an_endless_script_is_stopped(on_cpu):
    def endless():
        model = DistributedDataParallel(net())
        torch.manual_seed(dist.get_rank())
        while True:
            model(torch.randn(8, 12)).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
            torch.save(model.state_dict(), io.BytesIO())

    checked = on_cpu.check(endless, watch=2)
    assert checked.watched > checked.steps == 3
    assert f"steps after {checked.watched}: it was stopped there" in checked.not_compared


def log_on_one_rank(step, model, optimizer):
    if dist.get_rank() == 0:
        total(1.0)


def more_batches_on_one_rank():
    train(build=sharded, steps=4 + dist.get_rank())


def two_groups_in_two_orders():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: 1 if dist.get_rank() else -1]:
        dist.barrier(group)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (
            lambda: train(after=log_on_one_rank),
            r"different collectives.*\n  rank 0 is in all_reduce .*\(value\)\n  rank 1 is",
        ),
        pytest.param(more_batches_on_one_rank, r"rank 0 has left.*\n  rank 1 is in", marks=slow),
        pytest.param(two_groups_in_two_orders, r"waits for another.*\n.*barrier", marks=slow),
    ],
)
def test_a_hang_is_explained_without_a_timeout(on_cpu, target, words):
    with pytest.raises(Mismatch, match=words) as caught:
        on_cpu.check(target, watch=60)
    assert caught.value.names == ["collectives"]


def skipping(joins):
    model = DistributedDataParallel(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        with model.join(enable=joins):
            for step in range(3 - joins * dist.get_rank()):
                model(torch.randn(8, 12)).square().mean().backward()
                if joins or (step, dist.get_rank()) != (1, 1):
                    optimizer.step()
                optimizer.zero_grad()


@slow
def test_the_check_hangs_no_script_whose_ranks_take_different_steps(on_cpu):
    assert "did not take the next one together" in str(on_cpu.check(skipping, True, watch=60))
    with pytest.raises(Mismatch, match="step 2: rank 0 took this step and rank 1 left it out"):
        on_cpu.check(skipping, False, watch=60)


@slow
def test_a_timeout_of_the_suite_names_a_dtensors_collective(on_cpu):
    def one_rank_gathers():
        part = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        if dist.get_rank():
            time.sleep(99)
        print(part.full_tensor())

    with pytest.raises(RankTimeout, match=r"rank 0 waits in a DTensor's .*full_tensor") as caught:
        on_cpu(one_rank_gathers, timeout=5)
    assert caught.value.rank == 1
