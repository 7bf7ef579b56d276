"""Every combination is trained, and compared with the same recipe on one process.

conftest.py chooses the cells. docs/grid.md has the axes, and docs/oracle.md the comparison.
"""

from fixtures.gaps import assert_matches_reference
from fixtures.grid import build


def test_cell(torchrun, cell, tmp_path, request):
    run_cell(torchrun, cell, tmp_path, request)


def run_cell(torchrun, cell, tmp_path, request):
    if cell["scale"] != "real":
        rank, world_size = cell.means("scale"), build.SIMULATED_RANKS
        assert torchrun.simulate(build.simulate, cell, world_size=world_size, rank=rank)
        return
    seed, nproc = request.config.option.multirank_seed, build.ranks(cell, torchrun.nproc)
    runs = torchrun(build.train, cell, tmp_path, seed, nproc=nproc)
    for run in runs:
        request.node.user_properties += [
            (f"gap/{run.noise}/{k}", v) for k, v in run.worst().items()
        ]
    assert_matches_reference(runs)
