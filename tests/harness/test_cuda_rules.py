"""What a GPU would refuse, checked without one."""

import pytest

from multirank import RankError


def multiply(change):
    import torch

    from multirank.standins import float8

    if not float8.has_kernel():
        pytest.skip("this torch has no float8 matmul on the CPU")
    float8.with_cudas_rules()
    a, b = (torch.ones(32, 32).to(torch.float8_e4m3fn) for _ in range(2))
    a, b = change(a, b.t())
    return float(torch._scaled_mm(a, b, torch.ones(()), torch.ones(()), out_dtype=torch.half)[0, 0])


def test_float8_is_multiplied_by_torchs_own_kernel_and_the_result_names_it(warm, request):
    from multirank.plugin.fixture import LAUNCHES

    assert warm(multiply, lambda a, b: (a, b), nproc=1) == [32]
    standins = request.node.stash[LAUNCHES][0].standins
    assert standins == {"the CPU's float8 matmul, under CUDA's rules"}


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (lambda a, b: (a.t(), b), "must be row-major"),
        (lambda a, b: (a, b.t()), "must be column-major"),
        (lambda a, b: (a, b[:, :24]), "must divide by 16"),
    ],
)
def test_what_cuda_refuses_is_refused(warm, change, objection):
    with pytest.raises(RankError, match=objection):
        warm(multiply, change, nproc=1)


def test_triton_says_which_gpus_have_float8(warm):
    def body():
        from fixtures import available

        target = available.need("GPUTarget", "triton.backends.compiler")
        return [available.triton_has_float8(target("cuda", sm, 32)) for sm in (80, 90)]

    assert warm(body, nproc=1) == [[False, True]]


def test_pinning_undoes_a_containers_tf32(warm):
    def body():
        import torch

        from multirank.standins import numerics

        torch.set_float32_matmul_precision("high")
        numerics.pin()
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    assert warm(body, nproc=1) == [(False, False)]


def test_the_gradient_of_a_norm_loses_nothing_over_many_tokens(warm):
    def body():
        import torch

        from multirank.standins import arithmetic

        arithmetic.summing_in_fp32()
        norm = torch.nn.LayerNorm(4).bfloat16()
        norm(torch.randn(1024, 4).bfloat16()).sum().backward()
        return norm.bias.grad.tolist()

    assert warm(body, nproc=1) == [[1024] * 4]


def test_a_bf16_matmul_is_rounded_once_and_still_refuses_mixed_dtypes(warm):
    def body():
        import torch

        from multirank.standins import active, arithmetic

        arithmetic.through_fp32()
        a, b, bias = (torch.randn(size).bfloat16() for size in ((8, 512), (512, 4), (4,)))
        exact = torch.addmm(bias.float(), a.float(), b.float(), alpha=2).bfloat16()
        into = torch.empty(0, dtype=torch.bfloat16)
        torch.addmm(bias, a, b, alpha=2, out=into)
        with pytest.raises(RuntimeError, match="dtype"):
            a @ b.float()
        return into.equal(exact), torch.addmm(bias, a, b, alpha=2).equal(exact), active.NAMES

    assert warm(body, nproc=1) == [(True, True, {"bf16 matmuls through fp32"})]
