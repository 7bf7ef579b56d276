"""The `multirank` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from multirank.cli import bisect, diff, doctor, reduce, report, run, sweep
from multirank.errors import BadInput

COMMANDS = {
    "run": run,
    "doctor": doctor,
    "reduce": reduce,
    "diff": diff,
    "report": report,
    "sweep": sweep,
    "bisect": bisect,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="multirank", description="Multi-rank PyTorch tests.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(
            commands.add_parser(
                name,
                help=summary,
                description=module.__doc__,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    if words[:1] == ["run"] and words[1:] not in (["-h"], ["--help"]):
        return run.main(
            argparse.Namespace(pytest_args=words[1:])
        )  # argparse would take -k for ours
    arguments = parser.parse_args(words)
    try:
        return int(COMMANDS[arguments.command].main(arguments))
    except BadInput as error:
        print(f"multirank: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("multirank: interrupted", file=sys.stderr)
        return 130
