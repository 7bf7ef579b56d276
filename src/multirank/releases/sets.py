"""Release sets: packages that install together, kept as data in an ini file."""

from __future__ import annotations

import configparser
import json
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from multirank import suite
from multirank.base.errors import BadInput

_KEYS = ("install", "only", "python", "between")


@dataclass(frozen=True)
class ReleaseSet:
    name: str
    install: tuple[str, ...]
    only: str | None = None
    """A `-k` expression, for a set that exists to pin one bound."""
    python: str | None = None
    between: tuple[str, ...] = ()
    """The names of the sets whose results say which tests are worth running on this one."""


def default_file() -> Path:
    return suite.root() / suite.RELEASE_SETS


def read(path: Path) -> list[ReleaseSet]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",))
    try:
        data = path.read_bytes()
        parser.read_string(data.decode(json.detect_encoding(data)), source=path.name)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except (configparser.Error, UnicodeDecodeError) as error:
        raise BadInput(f"{path}: not a file of release sets: {error}") from None
    if not parser.sections():
        raise BadInput(f"{path}: there is no release set in it")
    return [_one(path, parser[name]) for name in parser.sections()]


def requirements(text: str) -> tuple[str, ...]:
    """Raises ValueError for a word that is not a requirement, such as one of uv's options."""
    words = re.sub(r"[ \t]*([<>=!~]=|[<>,])[ \t]*", r"\1", text).split()
    for word in words:
        try:
            Requirement(word)
        except InvalidRequirement:
            raise ValueError(f"{word!r} is not a requirement like torch==2.7.1") from None
    return tuple(words)


def _one(path: Path, section: configparser.SectionProxy) -> ReleaseSet:
    where = f"{path}: [{section.name}]"
    if not re.fullmatch(r"\w[\w.+-]*", section.name):
        raise BadInput(f"{where}: a set's name becomes a file's, so use letters, digits and . + -")
    if unknown := set(section) - set(_KEYS):
        raise BadInput(f"{where}: {min(unknown)!r} is not one of {', '.join(_KEYS)}")
    try:
        install = requirements(section.get("install", ""))
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None
    if not install:
        raise BadInput(f"{where}: `install` names no package")
    only = " ".join(section.get("only", "").split()) or None  # it may run over several lines
    between = tuple(section.get("between", "").split())
    others = set(section.parser.sections()) - {section.name}
    if between and not (len(set(between)) > 1 and set(between) <= others):
        raise BadInput(f"{where}: `between` must name two or more other sets of this file")
    return ReleaseSet(section.name, install, only, section.get("python"), between)
