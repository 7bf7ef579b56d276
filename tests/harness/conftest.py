import contextlib
import dataclasses
import os

import pytest
from _pytest.pytester import Pytester

from multirank import folders
from multirank.launch.fixture import Torchrun
from multirank.launch.launcher import Launcher
from multirank.launch.settings import Settings


def pytest_configure(config):
    config.pluginmanager.import_plugin("pytester")


@pytest.fixture(scope="session")
def launchers():
    """On CPU whatever the machine has, and with only torch preloaded."""
    warm = Settings(device="cpu", launch="warm", timeout=120)
    made = {"warm": Launcher(warm), "cold": Launcher(dataclasses.replace(warm, launch="cold"))}
    yield made
    for launcher in made.values():
        launcher.close()


@pytest.fixture
def warm(launchers, request):
    return Torchrun(launchers["warm"], request.node)


@pytest.fixture
def cold(launchers, request):
    return Torchrun(launchers["cold"], request.node)


@pytest.fixture(params=["warm", "cold"])
def either(launchers, request):
    return Torchrun(launchers[request.param], request.node)


@pytest.fixture
def torchrun_with(request):
    """Makes a `torchrun` with a launcher of its own."""
    with contextlib.ExitStack() as stack:

        def make(**settings):
            launcher = Launcher(Settings(**{"device": "cpu", **settings}))
            stack.callback(launcher.close)
            return Torchrun(launcher, request.node)

        yield make


@pytest.fixture
def project(request, monkeypatch) -> Pytester:
    """Someone else's project, in which the plugin comes from its entry point."""
    monkeypatch.setenv("MULTIRANK_CACHE", str(folders.cache()))  # pytester moves HOME
    for name in [name for name in os.environ if name.startswith(("PYTEST_XDIST", "GITHUB_"))]:
        monkeypatch.delenv(name)
    return request.getfixturevalue("pytester")


@pytest.fixture
def installed_versions(project):
    """Installs packages that have nothing but a version, for runs in a subprocess."""

    def install(**versions):
        for name, version in versions.items():
            metadata = project.path / f"{name}-0.dist-info" / "METADATA"
            metadata.parent.mkdir(exist_ok=True)
            metadata.write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")

    return install
