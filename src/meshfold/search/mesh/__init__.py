"""Shares a Module between the chips of a mesh. Each chip then runs one smaller Module, which is planned as any other.

1. `ways` lists how each launch can be split, and what shard map each way needs of each tensor.
2. `routes` finds the quickest collectives from one map of a tensor to another.
3. `choice` picks a way for every launch at once, by `elimination`, within a chip's memory.
4. `building` writes the Module of one chip.

Nothing here knows data, tensor, sequence or expert parallelism. Those are the axes that a kernel happens to split.
"""
