"""What is this error? `multirank explain`, on logs of our own runs and as people paste them."""

import io
import itertools
import json
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

from multirank import cli, suite
from multirank.base import installed
from multirank.bugs import entries
from multirank.bugs.logs import Log, failures_in
from multirank.catalogue import matching
from multirank.results import file

CLIPPING = """\
Traceback (most recent call last):
  File "/job/train.py", line 40, in <module>
    clip_grad_norm_(model.parameters(), 1.0)
  File "/env/site-packages/torch/nn/utils/clip_grad.py", line 38, in _no_grad_wrapper
    return func(*args, **kwargs)
           ^^^^^^^^^^^^^^^^^^^^^
RuntimeError: aten._foreach_norm.Scalar: got mixed torch.Tensor and DTensor, need to convert
"""
OTHER = """\
Traceback (most recent call last):
  File "/job/train.py", line 31, in <module>
    loss = model(batch)
  File "/job/model.py", line 9, in forward
    return hidden + self.bias
"""
BUG = "meta-pytorch/torchtune#2420"


def ranked(text, prefix):
    return [f"{prefix} {line}\n" for line in text.splitlines()]


def interleaved(*ranks):
    return "".join(itertools.chain(*itertools.zip_longest(*ranks, fillvalue="")))


@pytest.fixture
def explain(tmp_path, capsys):
    def run(log):
        (tmp_path / "job.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        status = cli.main(["explain", str(tmp_path / "job.log"), "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if status != 2 else printed.err

    return run


def named(answer):
    return [(match["id"], match["sure"]) for match in answer["matches"]]


RESET = OTHER + "RuntimeError: Connection closed by peer\n"
FORMS = {
    "clean": CLIPPING,
    "ranks": interleaved(ranked(CLIPPING, "[rank1]:"), ranked(RESET, "[rank0]:")),
    "slurm": interleaved(ranked(RESET, "0:"), ranked(CLIPPING, "12: [rank12]:")),
    "colours": "".join(f"\x1b[31m{line}\x1b[0m\n" for line in CLIPPING.splitlines()),
    "windows": "\ufeff" + CLIPPING.replace("\n", "\r\n"),
    "progress": " 10%|#  |\r 20%|## |\r" + CLIPPING,
    "unindented": "\n".join(line.strip() for line in CLIPPING.splitlines()),
    "quoted": textwrap.indent(CLIPPING, "> "),
    "timestamps": textwrap.indent(CLIPPING, "2026-01-01T10:00:00.123Z "),
    "bytes": b"\xff caf\xe9\n" + CLIPPING.encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_it_comes(explain, form):
    status, answer = explain(FORMS[form])
    assert (status, named(answer)) == (0, [(BUG, True)])


def test_a_generic_message_needs_its_frames(explain):
    message = CLIPPING.splitlines()[-1]
    status, answer = explain(message)
    assert (status, named(answer)) == (1, [(BUG, False)])
    assert explain(f"{OTHER}{message}")[1]["matches"] == []


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "NameError: name 'optimiser' is not defined",
        "NotImplementedError",
        "RuntimeError: Socket Timeout: timed out",
    ],
)
def test_what_is_no_known_bug_names_nothing(explain, error):
    for log in (error, OTHER + error):
        status, answer = explain(log)
        assert (status, answer["matches"]) == (1, [])


def test_it_says_whether_the_logs_versions_have_the_bug(explain):
    answer = explain(f"PyTorch version: 2.4.1+cu121\n{CLIPPING}")[1]
    assert (answer["log"], answer["matches"][0]["log_has_it"]) == ({"torch": "2.4.1+cu121"}, False)
    assert answer["matches"][0]["workaround"]


@pytest.mark.parametrize(
    ("log", "cause"), [(b"", "it is empty"), (CLIPPING.encode("utf-16"), "not UTF-8 text")]
)
def test_what_is_no_log_gets_a_sentence(explain, log, cause):
    status, said = explain(log)
    assert status == 2
    assert cause in said


@pytest.mark.slow
def test_a_large_log_is_streamed():
    class Endless(io.RawIOBase):
        pieces = 200

        def read(self, size):
            self.pieces -= 1
            line = b"step %d: loss 1.25, and no error\n" % self.pieces
            if self.pieces > 0:
                return line * (size // len(line))
            return CLIPPING.encode() if self.pieces == 0 else b""

    tracemalloc.start()
    found = matching.find(Log(Endless()).failures(), list(entries.load().values()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [match.entry.id for match in found] == [BUG]
    assert peak < 30 * 2**20


def test_a_new_failure_in_pytest_gets_the_hint(project):
    project.makepyfile(
        """
        def test_it(torchrun):
            raise RuntimeError("expect_autograd_hooks_ INTERNAL ASSERT FAILED")
        """
    )
    project.runpytest_inprocess().stdout.fnmatch_lines(
        ["*this looks like a known bug*", "pytorch/pytorch#143580 *", "  workaround: *"]
    )


STATIC_GRAPH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), static_graph=True)
with model.no_sync():
    model(torch.randn(2, 4)).sum().backward()
model(torch.randn(2, 4)).sum().backward()
"""


@pytest.mark.slow
def test_a_real_jobs_log_and_a_failure_under_check(explain, tmp_path, capsys):
    bug = "pytorch/pytorch#143580"
    if not entries.load()[bug].triggers_on(installed.version):
        pytest.skip(f"this torch does not have {bug}")
    (script := tmp_path / "train.py").write_text(STATIC_GRAPH)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = [sys.executable, "-m", "torch.distributed.run", *options, script]
    log = subprocess.run(job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert named(explain(log)[1]) == [(bug, True)]
    assert cli.main(["check", "--device=cpu", str(script)]) == 1
    assert f"This looks like a known bug:\n{bug} " in capsys.readouterr().out


@pytest.mark.slow
def test_no_stored_failure_is_taken_for_another_bug():
    known, tried = entries.load(), set()
    for path in (suite.root() / "releases").glob("*.jsonl"):
        for record in file.read(path).records.values():
            found = matching.find(failures_in(record.signature), list(known.values()))
            sure = {match.entry.id for match in found if match.sure}
            marked = {bug.id for bug in record.bugs}
            assert not (sure and record.verdict == "known") or sure & marked, record.signature
            tried |= sure & marked
    assert len(tried) > 5, "too few stored messages are recognised without their frames"
