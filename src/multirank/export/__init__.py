"""Turns one test into a folder that runs under plain torchrun."""
