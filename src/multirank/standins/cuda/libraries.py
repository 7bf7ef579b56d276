"""Keeps transformers from fetching kernels for a GPU. It is changed only once it is imported."""

from __future__ import annotations

import importlib.machinery
import sys
import types
from typing import Any

from multirank.standins.cuda import attention

_MODELS = "transformers.modeling_utils"


def adapt() -> None:
    if module := sys.modules.get(_MODELS):
        _adapt(module)
    else:
        sys.meta_path.insert(0, _Finder())


def _adapt(models: types.ModuleType) -> None:
    attention.in_place_of_flash(sys.modules["transformers.configuration_utils"].PretrainedConfig)
    models.PreTrainedModel.set_use_kernels = lambda *_, **__: None


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _Finder:
    def find_spec(self, name: str, path: Any, *_: Any) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODELS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec
