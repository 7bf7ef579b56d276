import contextlib
import dataclasses
import os
import zipfile

import pytest
from _pytest.pytester import Pytester
from support import nightly

from multirank.base import installed, machine
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options
from multirank.plugin.fixture import Torchrun
from multirank.releases import environments


def pytest_configure(config):
    config.pluginmanager.import_plugin("pytester")
    config.addinivalue_line("markers", "slow: left to `scripts/check --all`")


@pytest.fixture(scope="session")
def launchers():
    """On CPU whatever the machine has, and with only torch preloaded."""
    warm = Options(device="cpu", launch="warm", timeout=120)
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


@pytest.fixture(params=["warm", pytest.param("cold", marks=pytest.mark.slow)])
def either(launchers, request):
    return Torchrun(launchers[request.param], request.node)


@pytest.fixture
def torchrun_with(request):
    """Makes a `torchrun` with a launcher of its own."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            launcher = Launcher(Options(**{"device": "cpu", **options}))
            stack.callback(launcher.close)
            return Torchrun(launcher, request.node)

        yield make


@pytest.fixture
def project(request, monkeypatch) -> Pytester:
    """Someone else's project, in which the plugin comes from its entry point."""
    monkeypatch.setenv("MULTIRANK_CACHE", str(machine.cache()))  # pytester moves HOME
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


WORKS, BUG = "def work(): pass", "def work(): raise RuntimeError('the bug')"
NIGHTS = {1: WORKS, 2: WORKS, 3: None, 4: "def work(): 1 / 0", 5: WORKS, 6: BUG, 7: BUG}
TEST = """
import pytest, torchao

@pytest.mark.known_bug("a/b#1", when="torchao>=99.0.0.dev20260107", match="the bug")
def test_it(): torchao.work()
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A local index with a tiny torchao for each night, and a project that tests it."""
    folder = tmp_path / "index" / "torchao"
    folder.mkdir(parents=True)
    for day, source in NIGHTS.items():
        info = f"torchao-{nightly(day)}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: torchao\nVersion: {nightly(day)}\n"
        with zipfile.ZipFile(folder / f"torchao-{nightly(day)}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr("torchao.py", source or "")
            if source:  # without this file, it won't install
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in folder.glob("*.whl"))
    (folder / "index.html").write_text("\n".join(links))
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "test_it.py").write_text(TEST)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MULTIRANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(installed, "version", lambda package: None)  # or bisect would bring torch
    monkeypatch.setattr(environments, "LARGEST", 1)
    return folder.parent.as_uri()
