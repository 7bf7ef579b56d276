"""The `multirank` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from multirank.cli import (
    audit,
    bisect,
    bugs,
    canary,
    check,
    diff,
    doctor,
    explain,
    export,
    new,
    prove,
    reduce,
    report,
    run,
    sweep,
)
from multirank.errors import BadInput

COMMANDS = {
    "run": run,
    "check": check,
    "doctor": doctor,
    "bugs": bugs,
    "explain": explain,
    "new": new,
    "prove": prove,
    "reduce": reduce,
    "export": export,
    "diff": diff,
    "report": report,
    "sweep": sweep,
    "bisect": bisect,
    "audit": audit,
    "canary": canary,
}
_PASS_ARGUMENTS_ON = ("sweep", "prove", "export", "reduce", "canary")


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
    passed_on = None
    if words and "--" in words and words[0] in _PASS_ARGUMENTS_ON:
        # Before Python 3.12, argparse refuses what follows "--" if a positional came earlier.
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = parser.parse_args(words)
    if passed_on is not None:
        arguments.passed_on += passed_on
    try:
        return int(COMMANDS[arguments.command].main(arguments))
    except BadInput as error:
        print(f"multirank: {error}", file=sys.stderr)
        return 2
    except OSError as error:  # such as a full disk
        where = f"{error.filename}: " if error.filename else ""
        print(f"multirank: {where}{error.strerror or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("multirank: interrupted", file=sys.stderr)
        return 130
