"""A model's weights as the device's pages, and the integers that it was compiled with, in safetensors files."""

import numpy as np
from safetensors.numpy import save

from meshfold.backends.metalium.layouts import allocated_shape
from meshfold.backends.metalium.resources import EDGE, on_device
from meshfold.backends.request import Request
from meshfold.dtypes import EXPONENT_GROUP, Array, BlockFloat, fp8
from meshfold.ir.module import Role, Variable
from meshfold.ir.sharding import positions, shard_of
from meshfold.ir.storage import ROWS, Storage

_FACE = EDGE // 2


def tensor_files(request: Request) -> dict[str, bytes]:
    weights = {}
    for name, variable in request.module.variables.items():
        if not variable.value or starts_as_zeros(variable):
            continue
        weights[name] = _pages_on_chips(request, name, np.asarray(variable.value()))
    examples = {
        name: np.ascontiguousarray(values)
        for name, values in request.module.interface.examples.items()
        if values.dtype.kind in "iub" and name in request.module.parameters
    }
    contents = {"weights.safetensors": weights, "examples.safetensors": examples}
    return {file: save(arrays) for file, arrays in contents.items() if arrays}


def _pages_on_chips(request: Request, name: str, values: Array) -> Array:
    """On a mesh, its dimensions come first. Along one whose chips all have the same, there is only one shard."""
    storage, allocated = request.memory.storage[name], allocated_shape(request, name)
    if not request.mesh:
        return _as_pages(values, storage, allocated)
    share, sizes = request.module.shares[name], request.mesh.sizes
    distinct = tuple(size if run else 1 for size, run in zip(sizes, share.runs, strict=True))
    pages = [_as_pages(shard_of(values, share, sizes, each), storage, allocated) for each in positions(distinct)]
    return np.reshape(pages, (*distinct, *pages[0].shape))


def starts_as_zeros(variable: Variable) -> bool:
    """Such state, as a cache is, need not be in the file."""
    return variable.role is Role.STATE and variable.value is not None and not variable.value().any()


def _as_pages(values: Array, storage: Storage, allocated: tuple[int, ...]) -> Array:
    """A page to a row: a padded row of the tensor, or a tile's four faces."""
    count, rows, columns = storage.matrices
    matrices = values.astype(storage.dtype.numpy, copy=False).reshape(count, rows, columns)
    if storage.format == ROWS:
        pages = np.pad(matrices.reshape(-1, columns), [(0, 0), (0, allocated[-1] - columns)])
    else:
        padded = np.pad(matrices, [(0, 0), (0, -rows % EDGE), (0, -columns % EDGE)])
        # By row of tiles, half of a tile's rows and row; then likewise for the columns.
        faces = padded.reshape(-1, 2, _FACE, padded.shape[2] // EDGE, 2, _FACE)
        pages = faces.transpose(0, 3, 1, 4, 2, 5).reshape(-1, EDGE * EDGE)
    held = on_device(storage.dtype)
    if isinstance(held, BlockFloat):
        # A page has its exponents, and then its mantissas.
        encoded, exponents = held.encode(pages), pages.size // EXPONENT_GROUP
        return np.hstack([part.reshape(len(pages), -1) for part in (encoded[:exponents], encoded[exponents:])])
    return np.ascontiguousarray(pages.view(np.uint8) if storage.dtype is fp8 else pages)
