"""What is this error? `multirank explain`, on logs of our own runs and as people paste them."""

import gzip
import io
import itertools
import json
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from multirank import cli, suite
from multirank.base import installed
from multirank.bugs import entries
from multirank.bugs.logs import Log
from multirank.catalogue.diagnosis import Diagnosis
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
    "utf16": CLIPPING.encode("utf-16"),
    "json": json.dumps({"level": "error", "message": CLIPPING}),
    "logger": textwrap.indent(CLIPPING, "[712] 2026-01-01 10:00:00,123 - trainer - INFO - "),
    "wrapped": CLIPPING.replace("got mixed ", "got mixed\n"),
    "unprefixed": interleaved(*[CLIPPING.splitlines(keepends=True)] * 2) + RESET,
    "source tree": CLIPPING.replace("/env/site-packages", "/src/pytorch"),
    "after a warning": "W0101 10:00:00.1 7 torch/a.py:1] this failed, and is ignored\n" + CLIPPING,
    "before cleaning up": f"{CLIPPING}Exception ignored in: <Loader>\n{OTHER}OSError: closed\n",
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


def traceback(message, *frames):
    """A frame is `file:function`, and one that is not absolute is of an installed package."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames:
        path, _, function = frame.partition(":")
        path = Path("/env/site-packages", path)
        lines += [f'  File "{path}", line 1, in {function}', "    call()"]
    return "\n".join([*lines, message, ""])


MIXED = "RuntimeError: aten.lt.Tensor: got mixed torch.Tensor and DTensor, need to convert"
LEAVES = "RuntimeError: you can only change requires_grad flags of leaf variables."
EMPTY = "RuntimeError: max(): Expected reduction dim to be specified for input.numel() == 0."
WRONG_END = "RuntimeError: expected dtype c10::BFloat16 for `end` but got dtype float"
NO_STRATEGY = "NotImplementedError: Operator aten.{} does not have a sharding strategy registered."
IN_LIBRARIES = [
    (MIXED, "torchao/optim/quant_utils.py:_fp32_to_bf16_sr", "pytorch/ao#2296"),
    (LEAVES, "peft/tuners/tuners_utils.py:enable_adapters", "huggingface/peft#2977"),
    (EMPTY, "torchao/float8/float8_utils.py:tensor_to_amax", "pytorch/ao#3982"),
    (WRONG_END, "torchao/optim/adam.py:single_param_adam", "pytorch/ao#3314"),
    (NO_STRATEGY.format("view.dtype"), "torchao/optim/adam.py:step", "pytorch/ao#1505"),
    (NO_STRATEGY.format("amax.default"), "torchao/float8/a.py:amax", "pytorch/pytorch#147578"),
    (MIXED, "torch/nn/utils/clip_grad.py:clip_grad_norm_", BUG),
]


@pytest.mark.parametrize(("message", "frame", "bug"), IN_LIBRARIES)
def test_only_a_librarys_own_frames_make_a_message_a_bugs(explain, message, frame, bug):
    assert named(explain(traceback(message, "/job/train.py:main", frame))[1]) == [(bug, True)]
    own = [
        f"/home/me/peft/float8/clip_grad/optim.py:{frame.partition(':')[2][:8]}",
        f"/home/me/work/utils.py:{frame.partition(':')[2]}",
        "/home/me/torchao/float8/optim/.venv/site-packages/torch/nn/modules/module.py:_call_impl",
        "peft/peft_model.py:forward",
    ]
    assert named(explain(traceback(message, *own))[1]) == []


def test_a_traceback_that_was_cut_may_have_lost_the_frames_that_tell(explain):
    cut = traceback(MIXED, "torch/distributed/tensor/_dispatch.py:dispatch").partition("\n")[2]
    assert named(explain(cut)[1]) == [("pytorch/ao#2296", False)]


def test_ddps_splitting_backend_is_known_by_its_name(explain):
    log = "torch._dynamo.exc.BackendCompilerFailed: backend='{}' raised:\nRuntimeError: val\n"
    assert named(explain(log.format("compile_fn"))[1]) == [("pytorch/ao#2586", True)]
    assert named(explain(OTHER + log.format("inductor"))[1]) == []


@pytest.mark.parametrize(
    ("again", "bugs"),
    [
        (("2, 4, 64, 8", "bfloat16"), ["huggingface/transformers#34928"]),
        (("2, 4, 32, 8", "float32"), ["pytorch/pytorch#159359"]),
        (("0", "bfloat16"), []),
    ],
)
def test_what_was_recomputed_otherwise_tells_two_bugs_apart(explain, again, bugs):
    metadata = "metadata: {{'shape': torch.Size([{}]), 'dtype': torch.{}, 'device': 0}}"
    answer = explain(
        f"{OTHER}CheckpointError: Recomputed values for these tensors have different metadata\n"
        f"saved {metadata.format('2, 4, 32, 8', 'bfloat16')}\nrecomputed {metadata.format(*again)}"
    )[1]
    assert named(answer) == [(bug, False) for bug in bugs]


STEPS = "".join(f"step {n}: loss 1.0\n" for n in range(200))
OUT_OF_MEMORY = OTHER + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"
HOOKS = "expect_autograd_hooks_ INTERNAL ASSERT FAILED"


@pytest.mark.parametrize(
    "earlier",
    [
        f"/job/train.py:3: UserWarning: skipping a batch: {HOOKS}\n  warnings.warn(\n",
        f"2026-01-01 10:00:00 WARNING retrying after RuntimeError: {HOOKS}\n",
        textwrap.indent(CLIPPING, "[rank0]:W0101 10:00:00.1 7 torch/_dynamo/a.py:1] [0/0] "),
        CLIPPING + STEPS,
        "".join(ranked(CLIPPING, "[rank1]:")) + STEPS,
    ],
    ids=["warning", "logger", "suppressed", "handled", "on another rank"],
)
def test_what_the_job_outlived_is_not_what_ended_it(explain, earlier):
    status, answer = explain(earlier + "".join(ranked(OUT_OF_MEMORY, "[rank0]:")))
    assert (status, answer["error"]["kind"]) == (1, "out of GPU memory")
    assert [match["doubt"][:15] for match in answer["matches"]] == ["The job went on"]


def test_the_error_that_ended_the_job_is_named_alone(explain):
    assert named(explain(f"RuntimeError: {HOOKS}\n{STEPS}{CLIPPING}")[1]) == [(BUG, True)]


def test_versions_outside_the_range_leave_only_a_possibly(explain):
    status, answer = explain(f"PyTorch version: 2.4.1+cu121\n{CLIPPING}")
    assert (status, named(answer)) == (1, [(BUG, False)])
    assert (answer["log"], answer["matches"][0]["log_has_it"]) == ({"torch": "2.4.1+cu121"}, False)
    assert named(explain(f"PyTorch version: 2.7.1\n{CLIPPING}")[1]) == [(BUG, True)]


@pytest.mark.parametrize(
    "listing",
    [
        "numpy==2.0.0\npeft==0.16.0\nsentence-transformers==3.0.0\ntorch==2.7.1\ntorchvision==0.2.0",
        "peft       0.16.0\npytorch-lightning 2.5.0\ntorch      2.7.1",
        "- `peft` version: 0.16.0\n- PyTorch version (GPU?): 2.7.1 (True)",
        "Uninstalling torch-2.1.0:\nSuccessfully installed peft-0.16.0 torch-2.7.1",
        "peft==0.16.0\ntorch @ file:///wheels/torch-2.7.1-cp311-none-any.whl",
        '{"peft": "0.16.0", "torch": "2.7.1"}\nIn PyTorch 2.6 it changed: /envs/torch-2.1.0/lib',
    ],
    ids=["freeze", "list", "template", "install", "wheel", "prose"],
)
def test_versions_as_tools_print_them(explain, listing):
    assert explain(f"{listing}\n{CLIPPING}")[1]["log"] == {"peft": "0.16.0", "torch": "2.7.1"}


def watchdog(rank, kind, number=7, size=1024):
    return (
        f"[rank{rank}]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {rank % 2}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={kind}, "
        f"NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600001 milliseconds\n"
    )


LAUNCHER = traceback("ChildFailedError:", "torch/distributed/run.py:main")


def test_a_timeout_says_which_ranks_were_in_which_collective(explain):
    log = "".join(watchdog(rank, "ALLREDUCE") for rank in (1, 2, 3, 5))
    wrapped = watchdog(4, "BROADCAST", size=1).replace("Work", "\nWork").replace("Type", "Ty\npe")
    status, answer = explain(log + wrapped + LAUNCHER)
    assert (status, answer["matches"]) == (1, [])
    assert answer["collectives"][:3] == [
        "rank 4: in BROADCAST number 7, of 1 element",
        "ranks 1-3, 5: in ALLREDUCE number 7, of 1,024 elements",
        "rank 0: no timeout in this log, so perhaps in no collective at all",
    ]
    assert "multirank check" in answer["error"]["next"]


def test_a_timeout_does_not_hide_the_error_that_the_others_waited_on(explain):
    log = "".join(ranked(CLIPPING, "[rank0]:")) + STEPS + watchdog(1, "ALLREDUCE") + LAUNCHER
    assert named(explain(log)[1]) == [(BUG, True)]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (RESET + OUT_OF_MEMORY + LAUNCHER, "out of GPU memory"),
        (RESET + LAUNCHER, "another rank ended first"),
        (f"{LAUNCHER}  exitcode  : -9 (pid: 7)", "a process was killed"),
        (f"{LAUNCHER}  exitcode  : 1 (pid: 7)", "only the launcher's report is here"),
        (f"{OTHER}RuntimeError: CUDA error: device-side assert triggered", "a GPU kernel failed"),
        (OTHER + MIXED, "a plain tensor met a DTensor"),
    ],
    ids=lambda value: value[:40] if "\n" not in value else "",
)
def test_with_no_known_bug_the_cause_gets_its_next_step(explain, log, kind):
    status, answer = explain(log)
    assert (status, answer["matches"], answer["error"]["kind"]) == (1, [], kind)


def test_a_packed_log_and_the_words_of_an_answer(tmp_path, capsys):
    (tmp_path / "job.log.gz").write_bytes(gzip.compress(f"{OTHER}KeyError: '\a'".encode()))
    assert cli.main(["explain", str(tmp_path / "job.log.gz")]) == 1
    assert capsys.readouterr().out.startswith(
        "No known bug matches this log.\n  error: KeyError: ' '\n"
        "  your last frame: /job/model.py, in forward\n  next: "
    )


@pytest.mark.parametrize(
    ("log", "cause"), [(b"", "it is empty"), (gzip.compress(CLIPPING.encode()), "unpack it")]
)
def test_what_is_no_log_gets_a_sentence(explain, log, cause):
    status, said = explain(log)
    assert status == 2
    assert cause in said


@pytest.mark.slow
def test_a_large_log_is_streamed():
    class Endless(io.TextIOBase):
        pieces = 400

        def read(self, size):
            self.pieces -= 1
            line = f"step {self.pieces}: loss 1.25, and no error\n"
            if self.pieces > 0:
                return line * (size // len(line))
            return CLIPPING if self.pieces == 0 else ""

        def readline(self, size):
            return ""

    tracemalloc.start()
    found = Diagnosis(Log(Endless()), list(entries.load().values()), {}).matches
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


def under_torchrun(*words):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = [sys.executable, "-m", "torch.distributed.run", *options, *words]
    return subprocess.run(job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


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
    log = under_torchrun(script)
    assert named(explain(log)[1]) == [(bug, True)]
    assert cli.main(["check", "--device=cpu", str(script)]) == 1
    assert f"This looks like a known bug:\n{bug} " in capsys.readouterr().out


JOBS = {
    "flat_low_bit_state": "pytorch/ao#1185",
    "resumed_low_bit_state": "pytorch/ao#3314",
    "whole_low_bit_state": "unreported/low-bit-full-state",
    "rounding_under_tp": "pytorch/ao#2296",
    "compiled_low_bit_step": "unreported/from-local-keyword",
    "clipping_half_a_plan": BUG,
    "clipping_two_meshes": "pytorch/pytorch#180346",
    "milestones_in_a_checkpoint": "pytorch/pytorch#153842",
    "size_across_buckets": "pytorch/pytorch#134182",
    "own_comparison": None,
    "own_unused_layer": None,
}


@pytest.mark.slow
def test_plain_torchrun_logs_of_other_recipes_than_the_tests(explain, tmp_path):
    known = entries.load()
    jobs = [n for n, bug in JOBS.items() if not bug or known[bug].triggers_on(installed.version)]
    under_torchrun(Path(__file__).with_name("failing_jobs.py"), tmp_path, *jobs)
    answers = {name: explain((tmp_path / f"{name}.0").read_text())[1] for name in jobs}
    assert all(answer["error"] for answer in answers.values())
    assert {name: named(answer) for name, answer in answers.items()} == {
        name: [(JOBS[name], True)] if JOBS[name] else [] for name in jobs
    }


@pytest.mark.slow
def test_no_stored_failure_is_taken_for_another_bug():
    known, tried = list(entries.load().values()), set()
    records = (r for path in suite.stored_runs() for r in file.read(path).records.values())
    for signature, marked in {
        (r.signature, frozenset(bug.id for bug in r.bugs)) for r in records if r.verdict == "known"
    }:
        found = Diagnosis(Log(io.StringIO(signature)), known, {}).matches
        sure = {match.entry.id for match in found if match.sure}
        assert sure <= marked, signature
        tried |= sure
    assert len(tried) > 5, "too few stored messages are recognised without their frames"
