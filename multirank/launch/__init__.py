"""function -> torchrun -> ranks -> return values or one failure.

    pytest -> guard -> torchrun -> one parent for each rank -> the rank, forked for one call

Warm and cold differ only in whether the parents import ahead and outlive the call.
docs/launching.md explains the rest.
"""
