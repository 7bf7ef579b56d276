"""Multi-rank PyTorch tests for pytest. Importing this package imports no torch."""

from multirank.base.current import device
from multirank.base.errors import LaunchError, RankError, RankTimeout
from multirank.check.checked import Checked
from multirank.oracle.mismatch import Finding, Mismatch, NotChecked

__version__ = "0.1.0"
__all__ = [
    "Checked",
    "Finding",
    "LaunchError",
    "Mismatch",
    "NotChecked",
    "RankError",
    "RankTimeout",
    "device",
]
