"""Runs a script in this process as `python SCRIPT` would."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path

from multirank.launch.protocol import Script
from multirank.launch.worker import imports


def load(script: Script) -> Callable[[], None]:
    path = Path(script.path)
    code = imports.compile_with_assertion_values(path)
    sys.argv[:] = [str(path), *script.argv]
    sys.path.insert(0, str(path.parent))
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    main.__file__ = str(path)

    def body() -> None:
        try:
            exec(code, vars(main))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        threading._shutdown()  # type: ignore[attr-defined]  # as the interpreter would

    return body
