import textwrap

import pytest

import multirank

START = """
import os, sys
os.environ["TORCH_LOGS"] = "+dynamo"
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


@pytest.fixture
def script(tmp_path):
    def write(text, start=START):
        path = tmp_path / "a report" / "repro.py"
        path.parent.mkdir()
        path.with_name("beside.py").write_text("NAME = 'beside'")
        path.write_text(start + textwrap.dedent(text))
        return path

    return write


def test_a_script_runs_as_it_would_under_torchrun(warm, script):
    path = script(
        """
        import logging, beside
        if __name__ == "__main__":
            total = torch.ones(1); dist.all_reduce(total)
            logs = logging.getLogger("torch._dynamo").isEnabledFor(logging.DEBUG)
            print(rank, int(total), sys.argv[1:], beside.NAME, logs)
            dist.destroy_process_group()
            sys.exit(0)
        """
    )
    printed = [out.splitlines()[-1] for out in warm.script(path, "--flag", "$(a b)", 3)]
    assert printed == [f"{rank} 2 ['--flag', '$(a b)', '3'] beside True" for rank in (0, 1)]


def test_the_rank_that_failed_is_blamed_though_its_cleanup_breaks_the_other_first(warm, script):
    path = script(
        """
        import time
        try:
            assert rank == 0
            dist.barrier()
        finally:
            if rank == 1:
                dist.destroy_process_group()
                time.sleep(1)
        """
    )
    with pytest.raises(multirank.RankError, match="assert 1 == 0") as raised:
        warm.script(path)
    assert raised.value.rank == 1


def test_a_status_other_than_zero_is_a_failure(warm, script):
    with pytest.raises(multirank.RankError, match="rank 0 exited early: SystemExit: 3"):
        warm.script(script("raise SystemExit(3)", start=""), nproc=1)


@pytest.mark.parametrize("text", ["def broken(:", "import no_such_module"])
def test_a_script_that_cannot_load_is_never_a_known_bug(warm, script, text):
    with pytest.raises(multirank.RankError) as raised:
        warm.script(script(text, start=""), nproc=1)
    assert raised.value.multirank_failure.broken
