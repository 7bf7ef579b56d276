"""Puts the oracle between a run and torch, in a rank that is never used again.

Only the run's outermost calls are followed. Inside one, `Module.__call__` is torch's own, so that
dynamo traces just what it would without the check.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from multirank.oracle.mismatch import NotChecked

Around = Callable[[dict[str, Any]], Iterator[None]]
BeforeForward = Callable[[nn.Module, Any, Any], Callable[[Any], None]]
"""Takes a module and its arguments, and returns what takes its result."""

_CALL = nn.Module.__call__


class Gate:
    def __init__(
        self,
        before_forward: BeforeForward,
        give_up: Callable[[NotChecked], NoReturn],
        on_busy: Callable[[bool], None],
        unseen: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`unseen` is entered for the oracle's own work."""
        self.give_up, self._on_busy, self._unseen = give_up, on_busy, unseen
        self.is_busy = False
        """Inside a call that is being followed, or in the oracle's own work."""
        self._call = self._module_call(before_forward)

    def follow(self, calls: Iterable[tuple[Any, str, Around]]) -> None:
        """Follows modules from now on, and each of these attributes that this torch has."""
        self.set_busy(False)
        replaced = {}
        for owner, name, around in calls:
            if (real := getattr(owner, name, None)) is not None:
                replaced[id(real)] = self._followed(real, around)
                setattr(owner, name, replaced[id(real)])
        # Libraries that are already loaded have imported some of them by name.
        for name, module in list(sys.modules.items()):
            if inspect.ismodule(module) and not name.startswith(("torch._", "torch.autograd")):
                names = object.__getattribute__(module, "__dict__")  # a lazy module stays lazy
                names.update({k: replaced[id(v)] for k, v in names.items() if id(v) in replaced})

    def set_busy(self, busy: bool) -> None:
        self.is_busy = busy
        self._on_busy(busy)
        nn.Module.__call__ = _CALL if busy else self._call

    @contextlib.contextmanager
    def busy(self, busy: bool = True) -> Iterator[None]:
        before = self.is_busy
        self.set_busy(busy)
        try:
            yield
        finally:
            self.set_busy(before)

    def own(self, work: Callable[..., Any], *args: Any) -> Any:
        """The script must neither catch the oracle's errors nor be blamed for them."""
        try:
            with self.busy(), self._unseen():
                return work(*args)
        except NotChecked as error:
            self.give_up(error)
        except Exception:
            self.give_up(NotChecked(f"the check could not follow it:\n{traceback.format_exc()}"))

    def _followed(self, real: Callable[..., Any], around: Around) -> Callable[..., Any]:
        signature = inspect.signature(real)

        @torch._dynamo.disable
        def hidden_from_dynamo(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            stages = around(bound.arguments)
            with self.busy():
                self.own(next, stages)
                result = real(*bound.args, **bound.kwargs)
                self.own(next, stages, None)
            return result

        @functools.wraps(real)
        def followed(*args: Any, **kwargs: Any) -> Any:
            return (real if self.is_busy else hidden_from_dynamo)(*args, **kwargs)

        return followed

    def _module_call(self, before_forward: BeforeForward) -> Callable[..., Any]:
        own, set_busy = torch._dynamo.disable(self.own), torch._dynamo.disable(self.set_busy)

        def call_watched_by_multirank(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            set_busy(True)
            result = None
            after_forward = own(before_forward, module, args, kwargs)
            try:
                result = _CALL(module, *args, **kwargs)
            finally:
                own(after_forward, result)
                set_busy(False)
            return result

        # A compiled function that calls the model breaks its graph here, and compiles on below.
        watched = torch._dynamo.disable(call_watched_by_multirank, recursive=False)

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.is_busy:  # torch.compile keeps the `__call__` that a module had
                is_watched = False
            elif torch.compiler.is_compiling():
                is_watched = torch.is_grad_enabled()
            else:
                is_watched = threading.current_thread() is threading.main_thread()
            return (watched if is_watched else _CALL)(module, *args, **kwargs)

        return call
