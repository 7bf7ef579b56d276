"""Say whether a job will work, before it takes a cluster.

    multirank preflight config.json fsdp2-float8-gather-adamw8bit --world-size 512

It works out what the model's real sizes mean on that many ranks, then trains a small model of the
same architecture with the same traits, and compares it with one process. With --batch and
--length, it also estimates the memory that each rank needs.
Exit status: 0 if nothing was found (there may be advice), 1 if the job would fail or train
wrongly, 2 for bad input, 3 if it could not be checked.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys

from multirank.preflight import answer, fit, job

_STATUS = {"nothing found": 0, "would fail": 1, "not checked": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("config", metavar="CONFIG", help="a config.json, its folder, or a model's name")
    option(
        "recipe", metavar="RECIPE", help="the job's ingredients, in any order: fsdp2-float8-compile"
    )
    option("--world-size", type=int, required=True, metavar="N", help="the job's ranks")
    option("--tp", type=int, metavar="N", help="ranks that split each layer")
    option("--replicas", type=int, metavar="N", help="copies of the sharded model")
    option("--stages", type=int, metavar="N", help="of a pipeline (beside FSDP or DDP, default: 2)")
    option("--ep", type=int, metavar="N", help="ranks with different experts (default: the most)")
    option("--selective", action="store_true", help="recompute selectively, as torchtitan does")
    option("--batch", type=int, metavar="N", help="sequences on each rank")
    option("--length", type=int, metavar="N", help="tokens in each sequence")
    option("--gpu-memory", type=float, metavar="GIB", help="the job fails if it needs more")
    option("--json", action="store_true", help="print the answer as data")


def main(arguments: argparse.Namespace) -> int:
    config = job.read_config(arguments.config)
    layout = {
        name: vars(arguments)[name] for name in ("tp", "replicas", "stages", "ep", "selective")
    }
    asked = job.lay_out(arguments.recipe, arguments.world_size, **layout)
    load = fit.load(arguments.batch, arguments.length, arguments.gpu_memory)
    print("multirank: working out the sizes, then training a small model", file=sys.stderr)
    # Libraries print and log as they are imported.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        logging.disable(logging.ERROR)
        stack.callback(logging.disable, logging.NOTSET)
        found = answer.of(config, asked, load)
    print(json.dumps(found, indent=2) if arguments.json else found["text"])
    return _STATUS[found["result"]]
