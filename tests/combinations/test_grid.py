"""Every combination is trained, and compared with the same recipe on one process.

conftest.py chooses the cells. docs/what-is-tested.md has the axes.
"""

from fixtures.gaps import assert_matches_reference
from fixtures.grid import build, cells


def test_cell(torchrun, cell, tmp_path, seed, properties):
    if runs := build.measure(torchrun, cell.recipe, tmp_path, seed):
        for run in runs:
            properties += [
                (f"gap/{run.precision}/{kind}", size) for kind, size in run.worst().items()
            ]
        properties += [("not compared", name) for name in runs[0].hidden()]
        properties += [("not compared", "the gradients")] * cell.has(cells.NOT_REPLAYED)
        assert_matches_reference(runs)
