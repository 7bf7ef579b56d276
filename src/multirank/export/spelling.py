"""Spells a case's arguments as source, so that a reader sees them and can change them."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Speller:
    """Prefers the names that the test's own module has for things."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._names = {id(v): name for name, v in namespace.items() if name.isidentifier()}
        self._modules = [v for v in namespace.values() if isinstance(v, type(sys))]
        self.imports: set[str] = set()

    def spell(self, value: Any) -> str:
        """Raises ValueError for a value that has no spelling, such as a lambda."""
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self.spell, value))}]"
        if type(value) is tuple:
            return f"({', '.join(map(self.spell, value))}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return f"{{{', '.join(f'{self.spell(k)}: {self.spell(v)}' for k, v in value.items())}}}"
        if isinstance(value, Path):
            return "torchrun.shared_folder()"
        return self._named(value) or self._built(value)

    def _named(self, value: Any) -> str | None:
        if id(value) in self._names:
            return self._names[id(value)]
        for module in self._modules:
            for name, other in vars(module).items():
                if other is value and not name.startswith("_"):
                    return f"{self._names[id(module)]}.{name}"
        return None

    def _built(self, value: Any) -> str:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (
                f"{f.name}={self.spell(getattr(value, f.name))}" for f in dataclasses.fields(value)
            )
            return f"{self.spell(type(value))}({', '.join(fields)})"
        if type(value).__name__ == "dtype" and repr(value).startswith("torch."):
            self.imports.add("torch")
            return repr(value)
        home, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        if getattr(sys.modules.get(home), name, None) is not value:
            raise ValueError(f"the argument {value!r} has no name that a script could use")
        self.imports.add(home)
        return f"{home}.{name}"
