"""Find the fewest features that a failing combination of the grid needs.

Exit status: 0 if it was reduced, 1 if the cell does not fail here, 2 for bad input.
"""

from __future__ import annotations

import argparse
import contextlib

from multirank import suite
from multirank.base.errors import BadInput, LaunchError
from multirank.launch.driver.caller import Caller
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, **how: object) -> None:
        parser.add_argument(f"--{name}", f"--multirank-{name}", **how)  # type: ignore[arg-type]

    parser.add_argument("cell", metavar="CELL", help="the cell's name, or its test's whole id")
    option("seed", type=int, default=0, metavar="N", help="this and those below: as for pytest")
    option("nproc", type=int, default=Options.nproc, metavar="N")
    option("device", choices=("auto", "cuda", "cpu", "fake"), default=Options.device)
    option("launch", choices=("auto", "warm", "cold"), default=Options.launch)
    option("timeout", type=float, default=Options.timeout, metavar="SECONDS")


def main(arguments: argparse.Namespace) -> int:
    name = arguments.cell.rpartition("[")[2].removesuffix("]")
    chosen = arguments.device, arguments.launch, arguments.nproc, arguments.timeout
    preload = tuple(suite.setting("multirank_preload"))
    options = Options(*chosen, preload=preload, exact=True, quick_compiles=True)
    with contextlib.closing(Launcher(options)) as launcher:
        try:
            reducing = suite.load(suite.REDUCING)
            return 0 if reducing.main(name, Caller(launcher), arguments.seed) else 1
        except (LaunchError, ModuleNotFoundError) as error:
            raise BadInput(str(error)) from None
