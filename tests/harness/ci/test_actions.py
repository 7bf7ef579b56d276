"""The workflows of the manual and our own, on the CPU, with a local index and a mock of GitHub."""

import datetime
import importlib.metadata
import re
import sysconfig
import zipfile

import pytest
import yaml
from github import ROOT, GitHub

from multirank.base import installed
from multirank.launch.gpus import hardware
from multirank.results import file

GPU_JOB, CANARY = re.findall("(?s)```yaml\n(.*?)```", (ROOT / "docs" / "results.md").read_text())


def publish(index, version, files):
    """Puts a wheel of torch on the index."""
    (folder := index / "torch").mkdir(parents=True, exist_ok=True)
    info = f"torch-{version}.dist-info"
    files |= {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{info}/RECORD": "",
        # torch finds its own backends through these.
        f"{info}/entry_points.txt": importlib.metadata.distribution("torch").read_text(
            "entry_points.txt"
        ),
    }
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in folder.glob("*.whl"))
    (folder / "index.html").write_text("\n".join(links))


@pytest.fixture
def github(tmp_path):
    (tmp_path / "their project" / "tests").mkdir(parents=True)
    (tmp_path / "their project" / "pyproject.toml").write_text(
        '[project]\nname = "theirs"\nversion = "1"\n[tool.setuptools]\npackages = []\n'
    )
    return GitHub(tmp_path / "github", tmp_path / "their project")


@pytest.mark.slow
def test_another_project_gets_the_gpu_job(github, tmp_path):
    # A wheel that leads to the torch of this environment, in place of gigabytes.
    version = installed.version("torch").partition("+")[0]
    publish(tmp_path / "index", version, {"real.pth": sysconfig.get_path("purelib")})
    (github.repository / "tests" / "test_it.py").write_text(
        "import os\ndef test_it(torchrun): assert torchrun(os.getenv, 'RANK') == ['0', '1']"
    )
    github.overrides = {"device": "cpu", "torch": version, "index": (tmp_path / "index").as_uri()}
    assert github.run(GPU_JOB) == {"gpu": "success"}, github.log
    (results,) = github.folder.glob("artifacts/*/results.jsonl")
    assert [record.verdict for record in file.read(results).records.values()] == ["passed"]
    assert len(list(github.folder.glob("cache/multirank-*"))) == 2

    github.overrides["device"] = "cuda"
    if not hardware.detect().gpus:
        assert github.run(GPU_JOB) == {"gpu": "failure"}
        assert "This torch cannot use the runner's GPUs" in github.log
        assert "Install the rest" not in github.log


RED_ACCEPTANCE = """#!/bin/bash
for word; do
    [[ $word != --multirank-results=* ]] || install -D /dev/null "${word#*=}"
done
[[ $1 == doctor ]]
"""


def test_a_red_acceptance_run_publishes_its_results(github):
    home = ROOT / ".github" / "actions" / "gpu"
    steps = yaml.safe_load((home / "action.yml").read_text())["runs"]["steps"]
    first = [step["name"] for step in steps].index("Check that ranks work here")
    for folder in ("bin", "workspace"):
        (github.folder / folder).mkdir(parents=True)
    (github.folder / "bin" / "multirank").write_text(RED_ACCEPTANCE)
    (github.folder / "bin" / "multirank").chmod(0o755)
    started = {"start": {"outputs": {"artifact": "results"}}}
    context = {"steps": started, "runner": {"temp": str(github.folder / "temp")}}
    assert not github._steps(steps[first:], context, {"GITHUB_ACTION_PATH": home})
    assert (github.folder / "artifacts" / "results" / "acceptance.jsonl").exists()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"torch": "2.7; touch hacked"}, "The input 'torch' must be a version"),
        ({"part": "5/4"}, "There is no part 5/4"),
        ({"tests": "'$(touch hacked)"}, "Could not split"),
    ],
)
def test_a_bad_input_fails_at_once_and_stays_text(github, inputs, cause):
    github.overrides = inputs
    assert github.run(GPU_JOB) == {"gpu": "failure"}
    assert cause in github.log
    assert "Install torch" not in github.log
    assert list(github.folder.rglob("hacked")) == []


@pytest.mark.slow
def test_another_project_gets_the_canary(github, tmp_path, monkeypatch):
    def tonight(days_ago, source):
        day = datetime.date.today() - datetime.timedelta(days=days_ago)
        version = f"99.0.0.dev{day:%Y%m%d}"
        about = f"__version__ = {version!r}\ngit_version = {str(days_ago) * 40!r}"
        files = {"torch/__init__.py": source, "torch/version.py": about}
        publish(tmp_path / "index", version, files)
        return version

    monkeypatch.setenv("MULTIRANK_CACHE", str(tmp_path / "cache"))
    (github.repository / "tests" / "test_it.py").write_text(
        "import torch\ndef test_it(torchrun): torch.work()"
    )
    github.variables["NIGHTLY_INDEX"] = (tmp_path / "index").as_uri()
    issue = github.folder / "issue.md"
    green = dict.fromkeys(["canary", "track", "relay"], "success")
    tonight(3, "def work(): pass")
    assert github.run(CANARY) == green, github.log
    assert not issue.exists()

    first_bad = tonight(2, "def work(): raise RuntimeError('broke')")
    tonight(1, "def work(): raise RuntimeError('broke')")
    assert github.run(CANARY) == green | {"canary": "failure"}, github.log
    assert "RuntimeError: broke" in issue.read_text()
    assert first_bad in issue.read_text().partition("Bisection of")[2]

    tonight(0, "def work(): pass")
    assert github.run(CANARY) == green, github.log
    assert [(s["conclusion"], s["delivery-id"], s["test-results"]) for s in github.relayed] == [
        ("success", "3" * 40, '{"passed": 1, "failed": 0, "skipped": 0}'),
        ("failure", "1" * 40, '{"passed": 0, "failed": 1, "skipped": 0}'),
        ("success", "0" * 40, '{"passed": 1, "failed": 0, "skipped": 0}'),
    ]
    assert (github.folder / "gh.log").read_text().splitlines()[-1] == "issue close 1"


def test_our_canary_stays_off_and_says_why_until_it_is_set_up(github):
    results = github.run((ROOT / ".github" / "workflows" / "canary.yml").read_text())
    assert results == {"plan": "success", "nightly": "skipped", "track": "skipped"}
    assert "The CPU canary is off. To turn it on, set" in (github.folder / "summary.md").read_text()
