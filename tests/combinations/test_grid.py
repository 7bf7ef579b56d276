"""Every combination is trained, and compared with the same recipe on one process.

conftest.py chooses the cells. docs/grid.md has the axes, and docs/oracle.md the comparison.
"""

from fixtures import evidence
from fixtures.gaps import assert_matches_reference, require
from fixtures.grid import build
from fixtures.grid.cells import SIMULATED


def test_cell(torchrun, cell, tmp_path, seed, properties):
    run_cell(torchrun, cell, tmp_path, seed, properties)


def run_cell(torchrun, cell, tmp_path, seed, properties):
    if cell.has(SIMULATED):
        rank, world_size = cell.means("scale"), build.SIMULATED_RANKS
        shapes = torchrun.simulate(build.simulate, cell, world_size=world_size, rank=rank)
        require(shapes, "the model has no parameter")
        return
    ranks = build.ranks(cell, torchrun.nproc)
    if cell.has("threads64"):
        (runs,) = torchrun(build.train_in_threads, cell, seed, nproc=1)
    elif cell.has("reshard"):
        saving = evidence.gather(
            torchrun, build.train_and_save, cell, tmp_path, seed, nproc=2 * ranks
        )
        assert_matches_reference(saving)
        runs = evidence.gather(torchrun, build.load_and_train, cell, tmp_path, seed, nproc=ranks)
    else:
        runs = evidence.gather(torchrun, build.train, cell, tmp_path, seed, nproc=ranks)
    for run in runs:
        properties += [(f"gap/{run.noise}/{kind}", size) for kind, size in run.worst().items()]
    properties += [("not compared", name) for name in runs[0].hidden()]
    assert_matches_reference(runs)
