"""Imports point one way, and one module knows where the suite's files are."""

import ast
import re

import pytest

from multirank import suite

TOP_DOWN = "cli plugin check preflight catalogue releases export results launch bugs oracle"
TOP_DOWN = [*TOP_DOWN.split(), "standins", "recipe", "suite", "base"]
SOURCES = [path for path in suite.PACKAGE.rglob("*.py") if not path.name.startswith("__main")]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_below_it():
    upwards = []
    for path in SOURCES:
        own = path.relative_to(suite.PACKAGE).parts[0].removesuffix(".py")
        above = TOP_DOWN[: TOP_DOWN.index(own)] if own != "__init__" else []
        forbidden = (*(f"multirank.{name}." for name in above), "fixtures.", "tests.")
        upwards += [(own, name) for name in imported_by(path) if f"{name}.".startswith(forbidden)]
    assert upwards == []


@pytest.mark.parametrize(
    ("folder", "others"), [("driver", "worker"), ("worker", "driver"), ("gpus", "driver|worker")]
)
def test_the_sides_of_the_launcher_share_only_its_protocol(folder, others):
    names = [
        n for path in (suite.PACKAGE / "launch" / folder).glob("*.py") for n in imported_by(path)
    ]
    assert [name for name in names if re.match(rf"multirank\.launch\.({others})", name)] == []


def test_only_one_module_names_the_suites_files():
    named = re.compile(r"""(?<!")["'](tests|fixtures|docs|releases)[/.]\w|root\(\) / ["']""")
    assert [path.name for path in SOURCES if named.search(path.read_text())] == ["suite.py"]
