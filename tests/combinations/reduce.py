"""`multirank reduce` runs this file. A bare pytest does not collect it."""

import pytest
from test_grid import run_cell

from fixtures.gaps import Mismatch, require
from fixtures.grid import reducing
from multirank import RankError


def test_reduce(torchrun, to_reduce, tmp_path_factory, seed, capsys):
    def say(text):
        with capsys.disabled():
            print(text)

    def attempt(cell):
        try:
            run_cell(torchrun, cell, tmp_path_factory.mktemp("cell"), seed, [])
        except (RankError, Mismatch) as error:
            found = reducing.gist(error)
        except pytest.skip.Exception as skip:
            say(f"{cell.name}: skipped: {skip}")
            return None
        else:
            found = None
        say(f"{cell.name}: {found or 'passes'}")
        return found

    failure = attempt(to_reduce)
    require(failure, f"{to_reduce.name} does not fail here")
    smallest = reducing.reduce(to_reduce, failure, attempt)
    say(f"\nsmallest: {smallest.name}")
    say(f"needs: {', '.join(reducing.ingredients(smallest)) or 'nothing but DDP'}")
