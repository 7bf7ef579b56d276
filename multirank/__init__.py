"""Multi-rank PyTorch tests for pytest. Importing this package imports no torch."""

from multirank.errors import LaunchError, RankError, RankTimeout
from multirank.launch.current import device

__version__ = "0.1.0"
__all__ = ["LaunchError", "RankError", "RankTimeout", "device"]
