"""IBM's KTIR.

`syntax` reads the text into operations. `lifter` interprets them once, with a handler for each from `elementwise`,
`shapes`, `structured`, `views`, `tiles`, `memory`, `control` or `programs`, and keeps the stores. A tensor is only a
recipe for its element at any index (`values`), so reshapes, slices and other programs' values cost nothing. `launches`
asks each store for its elements, which writes a draft Kernel, and `grid` frees that from the file's own grid.
`function` makes all this a callable source. `orders` inverts the maps that move elements, and `combiners` tells what a
reduction's region computes.
"""


def is_ktir(path: str) -> bool:
    return path.lower().endswith((".mlir", ".ktir"))
