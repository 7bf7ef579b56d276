"""The wheel, and the commands that start ranks."""

import os
import subprocess
import sys
import zipfile

import pytest
from packaging.metadata import Metadata

from multirank import cli, suite
from multirank.base import installed
from multirank.results import file, origin


@pytest.mark.slow
def test_the_wheel_runs_the_suite_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, suite.root()], check=True, capture_output=True)
    site, elsewhere = tmp_path / "site", tmp_path / "else where"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    (info,) = site.glob("*.dist-info")
    assert set(site.iterdir()) == {site / "multirank", info}
    needs = Metadata.from_email((info / "METADATA").read_text()).requires_dist
    assert not {r.name for r in needs if r.marker is None} & set(installed.PACKAGES)

    (elsewhere / "fixtures").mkdir(parents=True)
    for decoy in ("conftest.py", "fixtures/__init__.py"):
        (elsewhere / decoy).write_text("raise SystemExit('not part of the suite')")
    entry_point = "import sys; del sys.path[0]; from multirank.cli import main; sys.exit(main())"
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            entry_point,
            "run",
            "-k",
            "ao2586 and eager",
            "--multirank-results=r",
        ],
        cwd=elsewhere,
        env=os.environ | {"PYTHONPATH": str(site), "GITHUB_STEP_SUMMARY": str(tmp_path / "md")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"rootdir: {site / 'multirank' / 'suite_files'}" in done.stdout
    assert " 1 passed, " in done.stdout
    assert "multirank run 'tests/issues/test_ao2586" in (elsewhere / "r").read_text()
    if (suite.root() / ".git").exists():
        (record,) = file.read(elsewhere / "r").records.values()
        assert (record.commit, record.commit_date) == origin.commit_of(suite.root()) != ("", "")
    assert "### multirank: 1 passed" in (tmp_path / "md").read_text()


@pytest.mark.slow
def test_doctor_says_what_runs_here(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["doctor"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"torch {installed.version('torch')}" in said
    assert "GPUs none: CUDA_VISIBLE_DEVICES hides every GPU" in said
    assert "compiler no no-such-compiler" in said
    assert "cold works on cpu with gloo" in said
    assert "warm works on cpu with gloo" in said


@pytest.mark.parametrize(
    ("torch", "status"),
    [("2.9.0.dev29990101+cpu", 0), ("2.9.0.dev20200101", 1), ("2.9.0+cu128", 1), (None, 1)],
)
def test_doctor_knows_a_fresh_nightly(monkeypatch, torch, status):
    versions = {"torch": torch, "torchao": "0.12.0+git1a2b3c", "transformers": "5.0.0.dev0"}
    monkeypatch.setattr(installed, "version", versions.get)
    assert cli.main(["doctor", "--nightly"]) == status
