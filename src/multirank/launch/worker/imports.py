"""Loads the caller's code as the caller would: from the same files, with assertion values."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import marshal
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable, Mapping
from pathlib import Path

from multirank.base import places
from multirank.launch.protocol import Script
from multirank.launch.worker import imports


def install(modules: Mapping[str, str], cache: Path) -> None:
    importlib.invalidate_caches()  # the parent may have listed a folder before a test wrote to it
    sys.meta_path.insert(0, _TestModules(modules, cache))
    sys.meta_path.append(_MissingPackages(modules))


def compile_with_assertion_values(path: Path) -> types.CodeType:
    from _pytest.assertion.rewrite import rewrite_asserts

    source = path.read_bytes()
    tree = ast.parse(source, filename=str(path))
    rewrite_asserts(tree, source, str(path))
    return compile(tree, str(path), "exec", dont_inherit=True)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, cache: Path) -> None:
        super().__init__(name, path)
        self._cache = cache

    def get_code(self, fullname: str) -> types.CodeType:
        path = Path(self.path)
        key = hashlib.sha256(os.fsencode(path) + path.read_bytes()).hexdigest()
        cached = self._cache / f"code-{key}"
        with contextlib.suppress(FileNotFoundError):
            code: types.CodeType = marshal.loads(cached.read_bytes())
            return code
        code = compile_with_assertion_values(path)
        draft = cached.with_suffix(f".{os.urandom(8).hex()}")
        draft.write_bytes(marshal.dumps(code))
        draft.replace(cached)
        return code


class _TestModules:
    def __init__(self, modules: Mapping[str, str], cache: Path) -> None:
        self._modules = modules
        self._cache = cache

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (file := self._modules.get(name)) is None:
            return None
        loader = _Loader(name, file, self._cache)
        return importlib.util.spec_from_file_location(name, file, loader=loader)


class _MissingPackages:
    """Under `--import-mode=importlib`, the packages above a test module need not be importable."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if any(module.startswith(f"{name}.") for module in self._modules):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def load_script(script: Script) -> Callable[[], None]:
    """Runs a script in this process as `python SCRIPT` would, or a module as `python -m`."""
    path = Path(script.path)
    own = [word.replace(Script.LOCAL_RANK, os.environ["LOCAL_RANK"]) for word in script.argv]
    sys.argv[:] = [str(path), *own]
    sys.path.insert(0, os.getcwd() if script.is_module else str(path.resolve().parent))
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    run: Callable[[], object]
    if script.is_module:
        package = importlib.util.find_spec(script.path.partition(".")[0])
        folders = package and (package.submodule_search_locations or [package.origin or ""])
        places.PACKAGES.extend(filter(None, folders or ()))
        run = functools.partial(runpy.run_module, script.path, None, "__main__", alter_sys=True)
    else:
        main.__file__ = str(path)
        run = functools.partial(exec, imports.compile_with_assertion_values(path), vars(main))

    def body() -> None:
        try:
            run()
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        threading._shutdown()  # type: ignore[attr-defined]  # as the interpreter would

    return body
