"""Lifts a program that is written for a GPU's blocks, as Triton's and TileLang's are, to a draft Kernel.

A front end interprets its own IR once, symbolically, with the steps here. `values` is what it knows of a value, and
`lifter` combines those element by element. `memory`, `loops`, `reductions` and `integers` have the other steps.
`launch` turns the draft into a Kernel, and hands that on.

A loop gets its counters from `induction` and its extent from `trips`, or else is one of the `searches`. An index that
is no expression is stored in one of the `tables` by an earlier launch.
"""
