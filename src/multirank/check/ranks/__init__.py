"""The half of a check that runs on each rank.

`run` sets the `hooks`, through the `gate`. They tell the `recorder` of each `forward` pass, and of
the gradients that `backward` brings to its outputs. At an optimizer's step the ranks hold a
`meeting`, where the `watcher` has those passes replayed on the reference (`replay`), compares the
`gradients`, and repeats the step (`updates`). What is cheap goes on after that: `steps`, `samples`
and `collectives`. On the run with one rank, the `witness` takes the watcher's place.
"""
