"""The `known_bug` marker, version ranges and verdicts: pure functions on plain data."""
