"""The oracle still sees a fault through this device's noise. Each gap here must be beyond."""

import pytest

from fixtures import faults, gaps
from fixtures.gaps import Mismatch, assert_matches_reference
from fixtures.grid import cells

pytestmark = pytest.mark.acceptance


def planted(fault, kinds, *values):
    cell = cells.PLAIN
    for value in values:
        cell = cell.with_value(value)
    return pytest.param(fault, kinds, cell.recipe, id="-".join([fault.__name__, *values, "eager"]))


GRADIENT = ("gradient", "gradient scale")


@pytest.mark.parametrize(
    ("fault", "kinds", "job"),
    [
        planted(faults.summed, GRADIENT, "fsdp2", "fp32"),
        planted(faults.one_rank_dropped, GRADIENT, "fsdp2", "mixed"),
        planted(faults.five_percent_too_large, GRADIENT, "fsdp2", "fp32"),
        planted(faults.five_percent_too_large, GRADIENT, "fsdp2", "bf16"),
        planted(faults.five_percent_too_large, GRADIENT, "fsdp2", "float8"),
        planted(faults.wrong_float8_scale, ("loss", *GRADIENT), "fsdp2", "float8"),
        planted(faults.decay_dropped, ("update",), "fsdp2", "bf16"),
        planted(faults.never_updated, ("update",), "fsdp2", "fp32"),
        planted(faults.state_lost_on_resume, ("resumed value",), "fsdp2", "resume"),
        planted(faults.replicas_drift, ("replica",), "ddp", "fp32"),
    ],
)
def test_fault(torchrun, fault, kinds, job, tmp_path):
    ranks = gaps.gather(torchrun, faults.with_fault, fault, job, tmp_path, nproc=torchrun.nproc)
    with pytest.raises(Mismatch) as raised:
        assert_matches_reference(ranks)
    assert raised.value.findings[0].kind in kinds
