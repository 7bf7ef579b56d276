"""A script for GPUs is checked on CPU ranks, however it is started, and resumed."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from multirank import Mismatch, NotChecked
from multirank.base.errors import BadCall
from multirank.check import command

slow = pytest.mark.slow
SCRIPT = str(Path(__file__).with_name("cuda_script.py"))


@pytest.mark.parametrize(
    ("words", "wrapper"),
    [
        ("fp16 spawn", "DDP"),
        pytest.param("fsdp2 flash compile", "FSDP2", marks=slow),
        pytest.param("fsdp1", "FSDP1", marks=slow),
        pytest.param("fsdp2 float8", "FSDP2", marks=slow),
        pytest.param("syncbn", "DDP", marks=slow),
    ],
)
def test_it_takes_the_path_that_it_would_on_gpus(on_cpu, words, wrapper):
    checked = on_cpu.check(SCRIPT, *words.split(), expect=wrapper)
    assert {"gradient", "update"} <= {row.kind for row in checked.compared}
    assert ("loss scaling" in checked.features) == ("fp16" in words)
    assert "CUDA" in checked.standins and "CPU ranks stood in for GPUs" in str(checked)


@slow
def test_another_wrapper_than_was_expected_is_a_mismatch(on_cpu):
    with pytest.raises(Mismatch, match="FSDP was asked for, and the job ran under DDP"):
        on_cpu.check(SCRIPT, expect="FSDP")


@slow
def test_what_cannot_run_here_is_named_with_its_line(on_cpu):
    with pytest.raises(NotChecked, match=r"(?s)uses deepspeed.*Line: .*import deepspeed"):
        on_cpu.check(SCRIPT, "deepspeed")


@slow
def test_the_stand_in_for_flash_attention_keeps_sequences_apart():
    from multirank.standins.cuda import attention

    q, k, v = torch.randn(3, 7, 2, 8)
    ends = torch.tensor([0, 3, 7])
    found = attention.flash_attn_varlen_func(q, k, v, ends, ends, 4, 4, causal=True)
    heads = (each[3:].transpose(0, 1) for each in (q, k, v))
    expected = functional.scaled_dot_product_attention(*heads, is_causal=True)
    torch.testing.assert_close(found[3:], expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("fp16", {}),
        pytest.param("fsdp1", {}, marks=slow),
        pytest.param("fsdp2", {"resume_nproc": 1}, marks=slow),
    ],
)
def test_a_sound_resume(on_cpu, words, options):
    checked = on_cpu.check(SCRIPT, "saves", words, resume_args="resume", **options)
    assert {"resumed weights", "resumed optimizer"} <= {row.kind for row in checked.compared}


@slow
@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("forgets-optimizer", ["resume-optimizer", "resume-schedule"]),
        (
            "forgets-scaler forgets-random forgets-data",
            ["resume-scaler", "resume-random", "resume-data"],
        ),
    ],
)
def test_what_a_resume_loses_is_named(on_cpu, words, names):
    with pytest.raises(Mismatch, match="resuming from the checkpoint of step 2 loses") as caught:
        on_cpu.check(SCRIPT, "saves", "fp16", resume_args=f"resume {words}")
    assert caught.value.names == names


@slow
@pytest.mark.parametrize(
    ("word", "told"), [("", "saved no checkpoint before it ended"), ("saves", "did not load")]
)
def test_a_script_that_does_not_save_or_load_is_told_which(on_cpu, word, told):
    with pytest.raises(NotChecked, match=told):
        on_cpu.check(SCRIPT, word, resume=True)


@pytest.mark.parametrize(
    ("line", "nproc", "arguments"),
    [
        ("SCRIPT -m x", None, ["-m", "x"]),
        ("A=1 python3 -u SCRIPT", None, []),
        ("A=1 torchrun --standalone --nproc_per_node=4 \\\n SCRIPT --steps 1", 4, ["--steps", "1"]),
        ("python -m torch.distributed.run --nproc-per-node gpu SCRIPT", None, []),
        ("python -m torch.distributed.launch SCRIPT", None, ["--local-rank=${local_rank}"]),
    ],
)
def test_a_pasted_command(line, nproc, arguments):
    found = command.parse([line.replace("SCRIPT", SCRIPT)])
    assert (found.script.path, found.script.argv, found.nproc) == (SCRIPT, arguments, nproc)
    assert found.script.variables == ({"A": "1"} if "A=1" in line else {})


@slow
def test_accelerates_config_becomes_the_variables_that_it_would_set(tmp_path):
    pytest.importorskip("accelerate")
    config = "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nnum_processes: 4\n"
    (tmp_path / "a.yaml").write_text(config + "fsdp_config:\n  fsdp_version: 2\n")
    found = command.parse(["accelerate", "launch", f"--config_file={tmp_path}/a.yaml", SCRIPT])
    assert (found.nproc, found.script.variables["FSDP_VERSION"]) == (4, "2")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run.sh"], "is a shell script. Pass the Python script"),
        (["deepspeed", "train.py"], "cannot run deepspeed"),
        (["-m", "no_such_module"], "no module named"),
        (["torchrun", "--no-such-option", "run.sh"], "torchrun does not take that"),
        ([], "nothing to check"),
    ],
)
def test_a_command_that_cannot_be_checked_says_what_to_pass(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("run.sh").write_text("torchrun train.py\n")
    with pytest.raises(BadCall, match=cause):
        command.parse(words)
