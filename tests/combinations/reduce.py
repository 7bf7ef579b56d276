"""`multirank reduce` runs this file. A bare pytest does not collect it."""

import pytest
from test_grid import run_cell

from fixtures.gaps import Mismatch
from fixtures.grid import reducing
from multirank import RankError


def test_reduce(torchrun, to_reduce, tmp_path_factory, request):
    def attempt(cell):
        try:
            run_cell(torchrun, cell, tmp_path_factory.mktemp("cell"), request)
        except (RankError, Mismatch) as error:
            found = reducing.gist(error)
        except pytest.skip.Exception as skip:
            print(f"{cell.name}: skipped: {skip}")
            return None
        else:
            found = None
        print(f"{cell.name}: {found or 'passes'}")
        return found

    failure = attempt(to_reduce)
    assert failure, f"{to_reduce.name} does not fail here"
    smallest = reducing.reduce(to_reduce, failure, attempt)
    print(f"\nsmallest: {smallest.name}")
    print(f"needs: {', '.join(reducing.ingredients(smallest)) or 'nothing but DDP'}")
