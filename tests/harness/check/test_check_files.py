"""However a check ends, every file that was there is unchanged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from multirank import RankError

SCRIPT = """
import os, pathlib, shutil, subprocess, sys, torch, torch.distributed as dist
import torch.distributed.checkpoint as dcp
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "last.pt")
    pathlib.Path(__file__).with_name("log.csv").write_text("new")
    os.rename("run", "run.old")
    shutil.rmtree("old")
    subprocess.run("echo child >> notes", shell=True, check=True)
    pathlib.Path(os.environ["TORCH_HOME"], "hub", "download").write_text("kept")
dcp.save(model.state_dict(), checkpoint_id="sharded")
assert torch.load("last.pt").keys() == model.state_dict().keys() and not os.path.exists("old")
assert open("notes").read() == "minechild\\n" and open("run.old/a").read() == "mine"
for path in sys.argv[2:]:
    open(path, "w").write("new")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert sys.argv[1] == "ends"
"""
# Gives up, for itself and its children, the system calls that a container would refuse.
WITHOUT = """
import ctypes, os, struct, sys
rule = lambda *fields: struct.pack("HBBI", *fields)
refusals = [rule(0x15, 0, 1, int(n)) + rule(6, 0, 0, 0x50001) for n in sys.argv[1].split()]
program = ctypes.create_string_buffer(rule(0x20, 0, 0, 0) + b"".join(refusals) + rule(6, 0, 0, 0x7FFF0000))
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
assert not libc.prctl(22, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(program)), 0, 0)
os.execv(sys.executable, [sys.executable, "-m", "multirank", "check", "--device=cpu", *sys.argv[2:]])
"""  # noqa: E501
UNSHARE, LANDLOCK = {"x86_64": "272", "aarch64": "97"}.get(os.uname().machine), "444"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "a project, with: signs"
    for name in ("last.pt", "log.csv", "run/a", "old/b", "notes", "sharded/.metadata", "../far"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    before = contents(folder)
    yield folder
    assert contents(folder) == before and (tmp_path / "far").read_text() == "mine"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_the_script_reads_what_it_wrote_and_the_answer_names_where(on_cpu, project):
    checked = on_cpu.check("train.py", "ends")
    assert checked.files in str(checked)
    assert next(Path(checked.files).rglob("log.csv")).read_text() == "new"
    assert (project.parent / "torch/hub/download").read_text() == "kept"


@pytest.mark.slow
def test_a_script_that_fails_harms_nothing(on_cpu, project):
    with pytest.raises(RankError, match="AssertionError"):
        on_cpu.check("train.py", "fails")


def without(calls, *words):
    if not UNSHARE:
        pytest.skip("the numbers of this machine's system calls are not known")
    command = [sys.executable, "-c", WITHOUT, calls, *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_without_namespaces_it_works_in_a_copy_and_may_write_nowhere_else(project):
    done = without(UNSHARE, "train.py", "ends")
    if "was not started" in done.stdout:
        pytest.skip("this kernel has no Landlock")
    assert done.returncode == 0, done.stdout
    done = without(UNSHARE, "train.py", "ends", str(project.parent / "far"))
    assert done.returncode == 3 and "cannot keep apart from your files" in done.stdout


@pytest.mark.slow
def test_where_files_cannot_be_kept_safe_the_script_is_not_started(project):
    done = without(f"{UNSHARE} {LANDLOCK}", "train.py", "ends")
    assert done.returncode == 3 and "--write-in-place" in done.stdout
