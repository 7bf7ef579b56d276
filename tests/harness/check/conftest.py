import functools

import pytest

from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options
from multirank.plugin.fixture import Torchrun


@pytest.fixture(scope="session")
def cpu_launcher():
    """The scripts here name the CPU and gloo themselves."""
    launcher = Launcher(Options("cpu", timeout=300, preload=("torchao.float8", "torchao.optim")))
    yield launcher
    launcher.close()


@pytest.fixture
def on_cpu(cpu_launcher, request):
    """Later steps are watched only where a test asks."""
    torchrun = Torchrun(cpu_launcher, request.node)
    torchrun.check = functools.partial(torchrun.check, watch=0)
    return torchrun
