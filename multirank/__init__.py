"""Multi-rank PyTorch tests for pytest. Importing this package imports no torch."""

from multirank.errors import LaunchError, RankError, RankTimeout
from multirank.launch.current import device

__all__ = ["LaunchError", "RankError", "RankTimeout", "device"]
