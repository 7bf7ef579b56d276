"""Follows a run that we did not write. docs/check.md has the method.

`answer` starts it, with its `files` kept apart, and a `follower` reads what the `ranks` write in
their `journal`. It looks there for `hangs` and for `drift`, holds the `scale` of the loss against a
run on one rank, and compares a run that is `resumed`. `findings` words the result.
"""
