"""A function or a script -> torchrun -> ranks -> return values or one failure.

    pytest -> guard -> torchrun -> one parent for each rank -> the rank, forked for one call
    driver/   `------------------------ worker/ -----------------------------------------'

`driver` and `worker` never import each other. They share the messages in `protocol`, which
`channel` carries, and the pickles of `payload`. `gpus` decides which devices a call gets.
Warm parents outlive the call, and are forks of two importers, which have imported ahead.
"""
