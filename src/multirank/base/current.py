"""What code on a rank can ask about the rank it is on."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_device: str | None = None


def device() -> torch.device:
    """Inside a rank: its device."""
    if _device is None:
        raise RuntimeError(
            "multirank.device() works only inside a rank: call it in the function that you "
            "pass to the torchrun fixture"
        )
    import torch

    return torch.device(_device)


def enter(device_name: str) -> None:
    global _device
    _device = device_name
