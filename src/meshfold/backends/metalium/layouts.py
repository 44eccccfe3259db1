"""How a Module's tensors lie on the device, as ttnn allocates them."""

from meshfold.backends.coverage import turns
from meshfold.backends.metalium.resources import EDGE, tile_bytes
from meshfold.backends.request import Request
from meshfold.ir.lengths import Size
from meshfold.ir.module import Role
from meshfold.ir.storage import ROWS, Storage
from meshfold.plan.tiling import ceil_div, round_up


def allocated_shape(request: Request, name: str) -> tuple[Size, ...]:
    """The rows of a Module's own tensor are padded, so that its pages are one size in DRAM and in L1."""
    storage, module = request.memory.storage[name], request.module
    if storage.format != ROWS or storage.lengths or module.variables[name].role in (Role.INPUT, Role.OUTPUT):
        return storage.sizes
    machine = request.items[0].problem.machine
    lanes = machine.memory(machine.leaf).alignment * 8 // storage.dtype.bits
    return *storage.shape[:-1], round_up(storage.shape[-1], lanes)


def page_counts(storage: Storage, allocated: tuple[int, ...]) -> tuple[int, int]:
    """How many pages a tensor has, and how many words of 32 bits each of them."""
    count, rows, columns = storage.matrices
    if storage.format == ROWS:
        return count * rows, storage.dtype.nbytes(allocated[-1]) // 4
    return count * ceil_div(rows, EDGE) * ceil_div(columns, EDGE), tile_bytes(storage.dtype) // 4


def offsets_in_arena(request: Request) -> dict[str, int]:
    """How far below the top of L1 each resident tensor starts. One that must be cleared is a tensor of ttnn's."""
    resident = request.memory.resident
    cleared = {name for turn in turns(request.module) for name in turn.cleared}
    return {name: resident.end_of(name) for name in resident.offsets if name not in cleared}
