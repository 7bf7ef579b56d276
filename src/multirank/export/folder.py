"""The files of an exported test."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from multirank.base import installed
from multirank.bugs import marker
from multirank.export import sources
from multirank.export.spelling import Speller

_README = """# {name}

    torchrun --standalone --nproc-per-node {ranks} repro.py

It uses CUDA with NCCL where each rank has a GPU, and otherwise, or with `DEVICE=cpu` set, the CPU
with gloo. It prints `passed` if it trained as it should.

`repro.py` has the recipe, and its last lines choose the case. `fixtures/` has the parts that it is
built from, `harness/` the comparison with one process, and `standalone.py` stands in for pytest.

Exported with {versions}.
"""


@dataclass
class _FirstCall(BaseException):
    ranks: int
    simulated: tuple[int, int] | None = None


@dataclass
class _Listener:
    """Takes the place of `torchrun`, to learn which ranks the test wants."""

    nproc: int

    def __call__(self, *args: Any, nproc: int = 2, **kwargs: Any) -> NoReturn:
        raise _FirstCall(nproc)

    def simulate(self, *args: Any, world_size: int, rank: int = 0, **kwargs: Any) -> NoReturn:
        raise _FirstCall(1, (rank, world_size))

    def check(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("it uses torchrun.check, which needs this package")

    def script(self, path: object, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"it runs {path}, which needs no export")


def files(item: pytest.Function) -> dict[Path, str]:
    """Raises ValueError, with the cause, for a test that cannot stand alone."""
    arguments = {name: item.funcargs[name] for name in inspect.signature(item.function).parameters}
    if arguments.pop("torchrun", None) is None:
        raise ValueError("it does not use the torchrun fixture")
    nproc = item.config.option.multirank_nproc
    call = _first_call(item.function, torchrun=_Listener(nproc), **arguments)
    speller = Speller(vars(item.module))
    spelt = "".join(f", {name}={speller.spell(value)}" for name, value in arguments.items())
    simulated = f", simulated={call.simulated}" if call.simulated else ""
    main = (
        *(f"import {name}" for name in sorted({"standalone", *speller.imports})),
        "",
        f"# {item.name!r}",
        f"torchrun = standalone.Torchrun(ranks={call.ranks}, nproc={nproc}{simulated})",
        f"{item.originalname}(torchrun=torchrun{spelt})",
        "torchrun.finish()",
    )
    script = sources.freed(item.path.read_text()) + '\n\nif __name__ == "__main__":\n'
    script += "".join(f"    {line}".rstrip() + "\n" for line in main)
    return sources.needed_by(script, item.config.rootpath) | {
        Path("repro.py"): script,
        Path("standalone.py"): Path(__file__).with_name("standalone.py").read_text(),
        Path("README.md"): _readme(item, call.ranks),
    }


def _first_call(test: Callable[..., object], **arguments: Any) -> _FirstCall:
    try:
        test(**arguments)
    except _FirstCall as call:
        return call
    raise ValueError("it starts no rank")


def _readme(item: pytest.Item, ranks: int) -> str:
    versions = installed.in_words()
    text = _README.format(name=item.name, ranks=ranks, versions=versions)
    for bug in marker.bugs_of(item):
        where = marker.link(bug.id) if marker.REPORTED.fullmatch(bug.id) else bug.id
        text += f"\nOn `{bug.range}` it fails as in {where}, matching:\n\n"
        signs = (getattr(bug.match, "pattern", bug.match), bug.numbers)
        text += "".join(f"    {sign}\n" for sign in signs if sign)
    return text
