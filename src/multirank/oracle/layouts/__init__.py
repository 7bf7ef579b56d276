"""How each wrapper holds a model, and how to read whole tensors without disturbing it."""

from multirank.oracle.layouts.dtensor import is_dtensor, local, piece
from multirank.oracle.layouts.fsdp2 import plain_class
from multirank.oracle.layouts.model import casts, held, inside, is_wrappers_hook, modules, wrappers
from multirank.oracle.layouts.pieces import Held, Piece, Tensors, wholes

__all__ = [
    "Held",
    "Piece",
    "Tensors",
    "casts",
    "held",
    "inside",
    "is_dtensor",
    "is_wrappers_hook",
    "local",
    "modules",
    "piece",
    "plain_class",
    "wholes",
    "wrappers",
]
