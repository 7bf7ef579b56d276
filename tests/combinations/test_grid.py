"""Every combination is trained, and compared with the same recipe on one process.

conftest.py chooses the cells. docs/grid.md has the axes, and docs/oracle.md the comparison.
"""

from fixtures.gaps import assert_matches_reference, require
from fixtures.grid import build


def test_cell(torchrun, cell, tmp_path, seed, properties):
    run_cell(torchrun, cell, tmp_path, seed, properties)


def run_cell(torchrun, cell, tmp_path, seed, properties):
    if cell["scale"] != "real":
        rank, world_size = cell.means("scale"), build.SIMULATED_RANKS
        shapes = torchrun.simulate(build.simulate, cell, world_size=world_size, rank=rank)
        require(shapes, "the model has no parameter")
        return
    runs = torchrun(build.train, cell, tmp_path, seed, nproc=build.ranks(cell, torchrun.nproc))
    for run in runs:
        properties += [(f"gap/{run.noise}/{kind}", size) for kind, size in run.worst().items()]
    properties += [("not compared", name) for name in runs[0].hidden()]
    assert_matches_reference(runs)
