"""Runs in the processes that the driver starts: guard, importers, parents and ranks.

The way in is `boot.py`, which is run by its path.
"""
