"""A pytest plugin for test_export.py: exports each test in memory, and checks its imports."""

import ast
import functools
import symtable
from pathlib import Path

import pytest

from multirank.export import folder, plugin

OWN = ("fixtures", "harness", "standalone")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    problems = set()
    for item in session.items:
        try:
            with plugin.set_up(item):
                files = folder.files(item)
            code = [path for path in files if path.suffix == ".py"]
            problems |= {f"{path}: {lack}" for path in code for lack in lacking(path, files)}
        except (ValueError, pytest.fail.Exception) as error:
            problems.add(f"{item.nodeid}: {error}")
    print(*sorted(problems), sep="\n")
    print(f"exported {len({item.path for item in session.items})} reports")
    session.testsfailed += len(problems)
    return True


def lacking(path, files):
    def source(module):
        stem = Path(*module.split("."))
        return files.get(stem.with_suffix(".py"), files.get(stem / "__init__.py"))

    for module, name in wanted(files[path]):
        package = module.partition(".")[0]
        if package in ("pytest", "_pytest", "multirank", "cloudpickle", "psutil", ""):
            yield f"imports {module or 'by a relative name'}"
        elif package in OWN and source(module) is None:
            yield f"there is no {module}"
        elif package in OWN and name and name not in defined(source(module)):
            yield from [f"{module} has no {name}"] * (source(f"{module}.{name}") is None)


@functools.cache
def wanted(source):
    """Each module that is imported, with each name that is taken from it."""
    nodes, found, stand_ins = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            found |= {(alias.name, "") for alias in node.names}
            stand_ins |= {a.asname or a.name for a in node.names if a.name == "standalone"}
        elif isinstance(node, ast.ImportFrom):
            found |= {("" if node.level else node.module, alias.name) for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in stand_ins:
            found.add(("standalone", node.attr))
    return found


@functools.cache
def defined(source):
    return set(symtable.symtable(source, "module", "exec").get_identifiers())
