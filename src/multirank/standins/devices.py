"""Has every function of torch that takes a device take another in its place.

They are replaced by name, as a TorchFunctionMode would hold for one thread and be traced by dynamo.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

_PARAMETERS = ("device", "devices", "device_id", "device_ids", "output_device", "map_location")
_FILLINGS = ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "tensor")
Place = tuple[Any, str]


def redirect(
    change: Callable[[Any], Any],
    takers: Iterable[Place],
    methods: Collection[str],
    also: Collection[str] = (),
) -> None:
    """For what makes or loads a tensor, these `methods` of tensors and modules, and the `takers`.

    `change` is given each argument that names a device, or whose name is in `also`.
    """
    # Calling this fills its cache, from which `torch.set_default_device` knows the real ones.
    makers = [(torch, real.__name__) for real in _device_constructors()]
    makers += [(torch, f"{name}_like") for name in _FILLINGS]
    makers += [(torch.Tensor, f"new_{name}") for name in _FILLINGS]
    makers += [(torch, "normal"), (torch.fft, "fftfreq"), (torch.fft, "rfftfreq")]
    places: dict[Place, list[int]] = {maker: [] for maker in makers}
    places |= {(owner, name): [1] for owner in (torch.Tensor, torch.nn.Module) for name in methods}
    names = (*_PARAMETERS, *also)
    usual = [(torch, "load"), (torch, "set_default_device"), (DeviceContext, "__init__")]
    for owner, name in (*usual, *takers):
        if inspect.isfunction(real := getattr(owner, name, None)):
            parameters = enumerate(inspect.signature(real).parameters)
            if positions := [at for at, parameter in parameters if parameter in names]:
                places[owner, name] = positions
    for (owner, name), positions in places.items():
        if real := getattr(owner, name, None):
            setattr(owner, name, changing := _changing(real, positions, names, change))
            script = sys.modules.get("torch.jit._builtins")  # while torch has TorchScript
            if script and (operator := script._find_builtin(real)):
                script._register_builtin(changing, operator)


def _changing(
    real: Callable[..., Any],
    positions: Collection[int],
    names: Collection[str],
    change: Callable[[Any], Any],
) -> Callable[..., Any]:
    @functools.wraps(real)
    def on_a_device_that_exists(*args: Any, **kwargs: Any) -> Any:
        given = [change(value) if at in positions else value for at, value in enumerate(args)]
        named = {k: change(value) if k in names else value for k, value in kwargs.items()}
        return real(*given, **named)

    return on_a_device_that_exists
