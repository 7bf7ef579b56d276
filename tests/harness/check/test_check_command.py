"""`multirank check`, and `torchrun.check` on a script."""

import json
import re

import pytest
import training_script

from multirank import NotChecked, cli, suite

SCRIPT = training_script.__file__


def check(capsys, *words):
    status = cli.main(["check", "--device=cpu", "--watch=1", *words])
    return status, capsys.readouterr().out


@pytest.mark.slow
def test_a_mismatch_as_data(capsys):
    status, printed = check(capsys, "--json", SCRIPT, "ddp", "summed", "--steps", "--json")
    answer = json.loads(printed)
    assert (status, answer["result"], answer["ranks"]) == (1, "mismatch", 2)
    assert answer["findings"][0]["factor"] == pytest.approx(2)
    assert answer["text"].startswith("mismatch: step 1: every gradient is 2 times")


@pytest.mark.slow
def test_the_manual_shows_real_output(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (suite.root() / "docs" / "check.md").read_text()
    source = re.findall("(?s)```python\n(.*?)```", page)[0]
    passing, failing = re.findall(r"(?s)```\n((?:mis)?match: .*?)```", page)
    for status, shown, text in (
        (0, passing, source),
        (1, failing, source.replace("model(inputs)", "model.module(inputs)")),
    ):
        (tmp_path / "train.py").write_text(text)
        found, printed = check(capsys, str(tmp_path / "train.py"))
        assert (found, without_numbers(printed)) == (status, without_numbers(shown))


def without_numbers(text):
    return re.sub(r"-?\d[\d.e+-]*", "#", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (
            "import argparse; argparse.ArgumentParser().parse_args()",
            1,
            "unrecognized arguments: -x",
        ),
        ("print('too few GPUs'); exit()", 3, "too few GPUs"),
        ("import torch; torch.cuda.CUDAGraph()", 3, "more of CUDA than the stand-in has"),
    ],
)
def test_a_script_that_does_not_train(capsys, tmp_path, source, status, words):
    (tmp_path / "train.py").write_text(source)
    found, printed = check(capsys, str(tmp_path / "train.py"), "-x")
    assert found == status
    assert words in printed and "mismatch" not in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.py"], "there is no script at"),
        (["--nproc=0", SCRIPT], "--nproc must be"),
        (["--steps=0", SCRIPT], "--steps must be"),
        (["--resume-args", "--resume", "missing.py", "--res"], "there is no script at"),
        (["--allow=everything", SCRIPT], "no finding is named 'everything'"),
        (["--expect=zero", SCRIPT], "--expect takes one of"),
        (["--timeout=nan", SCRIPT], "--timeout must be"),
    ],
)
def test_bad_usage(capsys, words, cause):
    assert cli.main(["check", *words]) == 2
    assert cause in capsys.readouterr().err


ALONE = """
import pathlib, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
try:
    while True:
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
finally:
    pathlib.Path(__file__).with_name("checkpoint").write_text("overwritten")
"""


@pytest.mark.slow
def test_a_script_is_stopped_before_it_can_save(on_cpu, tmp_path):
    (tmp_path / "train.py").write_text(ALONE)
    assert on_cpu.check(tmp_path / "train.py", nproc=1, steps=2).steps == 2
    with pytest.raises(NotChecked, match="without a process group"):
        on_cpu.check(tmp_path / "train.py")
    assert not (tmp_path / "checkpoint").exists()


def test_a_script_makes_its_own_process_group(on_cpu):
    assert on_cpu.check(SCRIPT, "fsdp2").wrappers == ["FSDP2"]
