"""Room for a rank's Python frames, which makes compiling several percent quicker.

From 3.11, CPython keeps frames in chunks of 16 kB, and maps or unmaps one whenever a call crosses
the end of a chunk. torch.compile's deep stacks do so tens of thousands of times. A larger frame
gets a chunk of the next power of two, and the frames that it calls use what is left over.
"""

from __future__ import annotations

from collections.abc import Callable

_SLOTS = 2**17
"""Of 8 bytes each. A frame just over 1 MB leaves nearly 1 MB; unused pages cost nothing."""


def call_with_room(function: Callable[[], None]) -> None:
    def large_frame() -> None:
        function()

    large_frame.__code__ = large_frame.__code__.replace(co_stacksize=_SLOTS)
    large_frame()
