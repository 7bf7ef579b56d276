"""The `multirank` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from multirank.base.errors import BadInput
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
    preflight,
    prove,
    reduce,
    report,
    run,
    sweep,
)

_BY_NEED = {
    "For your job": (check, preflight, explain, bugs),
    "For CI": (run, doctor, report, diff, audit, canary),
    "For contributors": (new, prove, sweep, bisect, reduce, export),
}
COMMANDS = {m.__name__.rpartition(".")[2]: m for group in _BY_NEED.values() for m in group}
_PASS_ARGUMENTS_ON = ("sweep", "prove", "export", "canary")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="multirank",
        description="Finds the PyTorch training features that break in combination.",
        epilog="\n\n".join(_listed(*group) for group in _BY_NEED.items()),
        formatter_class=as_written,
    )
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of those below; each has --help"
    )
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, description=module.__doc__, formatter_class=as_written)
        )
    if words[:1] == ["run"] and words[1:] not in (["-h"], ["--help"]):
        return run.main(
            argparse.Namespace(pytest_args=words[1:])
        )  # argparse would take -k for ours
    if words[:1] == ["reduce"] and "--" in words:  # it takes pytest's options as its own
        words.remove("--")
    if words[:1] == ["check"] and "--resume-args" in words[:-1]:  # its value begins with dashes
        at = words.index("--resume-args")
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    passed_on = None
    if words and "--" in words and words[0] in _PASS_ARGUMENTS_ON:
        # Before Python 3.12, argparse refuses what follows "--" if a positional came earlier.
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = parser.parse_args(words)
    if passed_on is not None:
        arguments.passed_on += passed_on
    try:
        with _ending_as_on_ctrl_c():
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


@contextlib.contextmanager
def _ending_as_on_ctrl_c() -> Iterator[None]:
    """So a cancelled job or a closed terminal keeps what is finished, and leaves no process."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _listed(who: str, modules: Sequence[ModuleType]) -> str:
    summaries = {name: m.__doc__ or "" for name, m in COMMANDS.items() if m in modules}
    lines = (f"  {name:11}{text.splitlines()[0]}" for name, text in summaries.items())
    return "\n".join([f"{who}:", *lines])
