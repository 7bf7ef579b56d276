"""Follows a run that we did not write, on each of its ranks. docs/check.md has the method.

`run` sets the `hooks`, through the `gate`. They tell the `recorder` of each `forward` pass, and of
the gradients that `backward` brings to its outputs. At an optimizer's step, the `watcher` has those
passes replayed on the reference (`replay`), compares the `gradients`, and repeats the step
(`updates`).
"""
