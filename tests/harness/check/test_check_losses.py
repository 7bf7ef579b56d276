"""The size of the gradient must not depend on the number of ranks, whatever the loss."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from small import net, ranks, total, train
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel

from multirank import Mismatch, NotChecked

slow = pytest.mark.slow


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(ranks())]
    dist.all_gather(parts, tensor.detach())
    parts[dist.get_rank()] = tensor
    return torch.cat(parts)


def divided(z, y):
    return (z.sigmoid() - 0.3).abs().mean() / ranks()


def multiplied(z, y):
    return mse_loss(z, z.detach().flip(0)) * ranks()


def summed(z, y):
    return cross_entropy(z, y, reduction="sum")


def gathered_without_autograd(z, y):
    return cross_entropy(gathered(z), gathered(y))


def reduced_in_place(z, y):
    loss = cross_entropy(z, y)
    dist.all_reduce(loss)
    return loss / ranks()


def correlation_of_all_ranks(z, y):
    correlation = z.T @ z / (len(z) * ranks())
    dist.all_reduce(correlation)
    return (correlation - torch.eye(6)).square().sum()


@pytest.mark.parametrize(
    ("loss", "factor", "reason"),
    [
        (divided, 0.5, "divided by the number of ranks"),
        pytest.param(multiplied, 2, "multiplied by the number of ranks", marks=slow),
        pytest.param(summed, 0.5, "a sum over the batch", marks=slow),
        (gathered_without_autograd, 0.5, "no autograd in that collective"),
        pytest.param(reduced_in_place, 0.5, "divided by", marks=slow),
        pytest.param(correlation_of_all_ranks, 0.5, "no autograd", marks=slow),
    ],
)
def test_a_gradient_that_depends_on_the_ranks(on_cpu, loss, factor, reason):
    with pytest.raises(Mismatch, match=r"Line: \S*small.py|test_check_losses.py") as caught:
        on_cpu.check(train, loss)
    assert caught.value.names == ["loss-scale"]
    assert caught.value.findings[0].factor == factor and reason in caught.value.reason


def a_term_of_one_rank(z, y):
    return cross_entropy(z, y) + (0.01 * z.square().mean() if dist.get_rank() == 0 else 0)


def own_rows_against_all(z, y):
    return cross_entropy(z @ gathered(z).T, torch.arange(8) + 8 * dist.get_rank())


def masked_mean(z, y):
    mask = (torch.arange(8) >= 3 * dist.get_rank()).float()
    return (z.square().sum(1).sqrt() * mask).sum() / mask.sum()


def with_class_weights(z, y):
    return cross_entropy(z, y, torch.arange(1.0, 7))


@slow
@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (with_class_weights, "mean-of-means"),
        (a_term_of_one_rank, "loss-scale"),
        (own_rows_against_all, "collective-without-autograd"),
        (masked_mean, "mean-of-means"),
    ],
)
def test_a_gradient_that_points_elsewhere(on_cpu, loss, name):
    with pytest.raises(Mismatch) as caught:
        on_cpu.check(train, loss)
    assert caught.value.names == [name]


def half_on_purpose(z, y):
    return cross_entropy(z, y) / 2


def sum_over_the_batch_size(z, y):
    return summed(z, y) / len(y)


def gathered_and_made_up_for(z, y):
    return gathered_without_autograd(z, y) * ranks()


def gathered_with_autograd(z, y):
    return cross_entropy(torch.cat(differentiable.all_gather(z)), gathered(y))


def by_the_tokens_of_all_ranks(z, y):
    y = y.masked_fill(torch.arange(8) < 3 * dist.get_rank(), -100)
    return summed(z, y) * ranks() / total((y >= 0).sum())


def with_advantages(z, y):
    return -(z.log_softmax(1).gather(1, y[:, None])[:, 0] * (y - 2.2)).mean()


def with_a_hook_on_the_output(z, y):
    z.register_hook(lambda gradient: gradient * 0.1)
    return cross_entropy(z, y, label_smoothing=0.1)


@pytest.mark.parametrize(
    "loss",
    [
        half_on_purpose,
        *(
            pytest.param(loss, marks=slow)
            for loss in (
                sum_over_the_batch_size,
                gathered_and_made_up_for,
                gathered_with_autograd,
                by_the_tokens_of_all_ranks,
                with_advantages,
                with_a_hook_on_the_output,
            )
        ),
    ],
)
def test_a_sound_loss(on_cpu, loss):
    assert not [line for line in on_cpu.check(train, loss).not_compared if "loss" in line]


@slow
def test_a_weight_that_varies_with_the_data_is_said_and_not_blamed(on_cpu):
    checked = on_cpu.check(train, lambda z, y: cross_entropy(z, y) / z.detach().abs().max())
    assert "the weight of a log_softmax term in the loss, which varies" in str(checked)


class WithItsOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, inputs):
        return self.net(inputs).square().mean() / ranks()


@slow
def test_a_loss_inside_the_model(on_cpu):
    with pytest.raises(Mismatch, match=r"0\.5 times"):
        on_cpu.check(train, lambda z, y: z, build=lambda: DistributedDataParallel(WithItsOwnLoss()))


@slow
def test_a_script_that_refuses_one_rank_passes_only_as_a_plain_mean(on_cpu):
    def on_two_ranks(loss):
        assert ranks() == 2
        train(loss)

    assert "does not run on one rank" in str(on_cpu.check(on_two_ranks, cross_entropy))
    with pytest.raises(NotChecked, match="no plain mean"):
        on_cpu.check(on_two_ranks, divided)
    with pytest.raises(Mismatch, match="a sum over the batch"):
        on_cpu.check(on_two_ranks, summed)


def test_all_findings_are_given_and_each_can_be_allowed(on_cpu):
    def never_zeroed(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        optimizer.zero_grad = lambda: None
        return optimizer

    with pytest.raises(Mismatch, match=r"(?s)--allow zero-grad.*Also.*--allow mean-of") as caught:
        on_cpu.check(train, masked_mean, optimizer=never_zeroed)
    assert caught.value.names == ["zero-grad", "mean-of-means"]
    allow = ["mean-of-means", "zero-grad:0", "zero-grad:2"]
    checked = on_cpu.check(train, masked_mean, optimizer=never_zeroed, allow=allow)
    assert "found, and allowed: zero-grad" in checked.notes
