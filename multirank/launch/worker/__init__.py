"""Runs in the processes that the driver starts: the guard, the parents and the ranks.

The way in is `boot.py`, which is run by its path.
"""
