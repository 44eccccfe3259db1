"""The Triton front end: a launch is traced to TTIR, lifted to named axes, and freed of its GPU blocks.

`intercept` takes over launches, and `ttir` asks Triton for their IR. `lift` interprets that by the steps of `lanes`,
with a handler for each operation from `elementwise`, `shapes`, `memory`, `atomics`, `reductions` or `control`.
`variants` traces a launch again with other blocks, and `helion` generates the Triton of Helion's kernels.
"""
