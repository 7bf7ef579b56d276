"""Each collective that training uses gives the right numbers, in each dtype that it carries."""

import pytest

from fixtures import collectives

pytestmark = pytest.mark.acceptance


@pytest.mark.parametrize("name", collectives.ALL)
def test_collective(torchrun, name):
    for wrong in torchrun(collectives.wrong_dtypes, name, nproc=torchrun.nproc):
        assert wrong == []
