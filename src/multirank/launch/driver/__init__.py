"""Runs in pytest, or in a command: starts jobs, follows calls, and decides which rank to blame.

The ways in are `fixture.Torchrun` and, below it, `launcher.Launcher`.
"""
