"""All that makes a CPU with gloo act as a GPU with NCCL does. docs/hardware.md lists it.

`needed` chooses among the stand-ins, for the suite and for `check`. Each probes whether this rank
needs it, and tells `active` once it is in use, so that the answer can name it.
"""
