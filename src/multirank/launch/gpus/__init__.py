"""Finding, leasing and sharing GPUs. `staged` and `probes` run on ranks, the rest in the driver."""
