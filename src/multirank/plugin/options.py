"""The command-line options and ini settings."""

from __future__ import annotations

import argparse
import math
import shlex
import shutil
from pathlib import Path

import pytest

from multirank.launch.gpus import hardware
from multirank.launch.options import MAX_NPROC, Cluster, Options


def add(parser: pytest.Parser) -> None:
    option = parser.getgroup("multirank", "multi-rank PyTorch tests").addoption
    option(
        "--multirank-device",
        choices=("auto", "cuda", "cpu", "fake"),
        default=Options.device,
        help="auto (the default) takes CUDA if there is a GPU, which ranks may share, else the "
        "CPU; fake rehearses a run on one shared GPU, without one",
    )
    option(
        "--multirank-nproc",
        type=count,
        default=Options.nproc,
        metavar="N",
        help="the width of tests that can take any number of ranks (default: %(default)s)",
    )
    option(
        "--multirank-launch",
        choices=("auto", "warm", "cold"),
        default=Options.launch,
        help="cold is one torchrun for each call; auto (the default) is warm wherever that is safe",
    )
    option(
        "--multirank-timeout",
        type=_seconds,
        default=Options.timeout,
        metavar="SECONDS",
        help="the timeout of a call that names none (default: %(default)g)",
    )
    option(
        "--multirank-launch-timeout",
        type=_seconds,
        default=Options.launch_timeout,
        metavar="SECONDS",
        help="how long ranks may take to start (default: %(default)g)",
    )
    option("--multirank-gaps", action="store_true", help="print each gap beside its tolerance")
    option("--multirank-no-skips", action="store_true", help="a skip is a failure")
    option("--multirank-results", metavar="FILE", help="write the results file")
    option("--multirank-logs", metavar="FOLDER", help="keep each rank's whole output there")
    option(
        "--multirank-share-gpus",
        action="store_true",
        help="where ranks must share a GPU, try NCCL before staging collectives through the host",
    )
    option(
        "--multirank-prefix",
        metavar="COMMAND",
        help="a command that runs its arguments once on each node: 'srun -N2 --ntasks-per-node=1'",
    )
    option("--multirank-nodes", type=count, metavar="N", help="how many nodes the prefix starts")
    option("--multirank-shared-dir", metavar="FOLDER", help="a folder that every node can write to")
    parser.addini("multirank_preload", "modules that warm parents import ahead", type="linelist")
    parser.addini(
        "multirank_features",
        "'word: meaning' lines; a test with the word in its parameter id gets it as a marker",
        type="linelist",
    )
    parser.addini(
        "multirank_exact",
        "on a GPU, ranks go without TF32 and take deterministic kernels",
        type="bool",
        default=False,
    )
    parser.addini(
        "multirank_quick_compiles",
        "calls share what Inductor has lowered; dynamo and AOTAutograd still run in each",
        type="bool",
        default=False,
    )
    parser.addini(
        "multirank_suite",
        "these tests are a multi-rank suite: size -n auto for them, and fail if all are skipped",
        type="bool",
        default=False,
    )


def chosen(config: pytest.Config) -> Options:
    """Raises UsageError for options that cannot work on this machine or with each other."""
    given = config.option
    cluster = _cluster(config)
    most = MAX_NPROC * (cluster.nodes if cluster else 1)
    if not 2 <= given.multirank_nproc <= most:
        raise pytest.UsageError(f"--multirank-nproc must be from 2 to {most}")
    if given.multirank_device == "cuda" and not cluster and not hardware.detect().gpus:
        raise pytest.UsageError(f"--multirank-device=cuda, but {hardware.detect().why_none}")
    logs = path(config, "multirank_logs")
    if logs is not None:
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise pytest.UsageError(f"--multirank-logs: {logs}: {error.strerror}") from None
    return Options(
        device=given.multirank_device,
        launch=given.multirank_launch,
        nproc=given.multirank_nproc,
        timeout=given.multirank_timeout,
        launch_timeout=given.multirank_launch_timeout,
        share_gpus=given.multirank_share_gpus,
        preload=tuple(config.getini("multirank_preload")),
        logs=logs,
        cluster=cluster,
        exact=config.getini("multirank_exact"),
        quick_compiles=config.getini("multirank_quick_compiles"),
    )


def features(config: pytest.Config) -> dict[str, str]:
    lines = (line.partition(":") for line in config.getini("multirank_features"))
    return {word.strip(): meaning.strip() for word, _, meaning in lines}


def path(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(option)
    return None if given is None else config.invocation_params.dir / Path(given).expanduser()


def _cluster(config: pytest.Config) -> Cluster | None:
    prefix, nodes = config.option.multirank_prefix, config.option.multirank_nodes
    shared = path(config, "multirank_shared_dir")
    if (prefix, nodes, shared) == (None, None, None):
        return None
    if prefix is None or nodes is None or shared is None:
        raise pytest.UsageError(
            "--multirank-prefix, --multirank-nodes and --multirank-shared-dir go together"
        )
    try:
        words = shlex.split(prefix)
    except ValueError as error:
        raise pytest.UsageError(f"--multirank-prefix: {error}") from None
    if not words or (program := shutil.which(words[0])) is None:
        raise pytest.UsageError(f"--multirank-prefix: found no command in {prefix!r}")
    if not shared.is_dir():
        raise pytest.UsageError(f"--multirank-shared-dir: {shared} is not a folder")
    if config.option.multirank_launch == "warm":
        raise pytest.UsageError("calls on several nodes are cold: drop --multirank-launch=warm")
    return Cluster((str(Path(program).absolute()), *words[1:]), nodes, shared)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
