"""The declarations by which a mover's kernel reaches tensors: their pages, their elements, and lookups in them."""

from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.resources import (
    EDGE,
    is_dealt_in_order,
    page_bytes,
    type_in_cpp,
)
from meshfold.dtypes import boolean
from meshfold.ir.expr import product, var
from meshfold.ir.flow import PlacedTensor
from meshfold.ir.storage import ROWS, flat_offset, index_at
from meshfold.plan.tiling import ceil_div
from meshfold.plan.transfers import STAGING

_LINES = 16
"""`Staging::LINES`, each of which caches a piece of a table. Tables beyond so many share them."""


class Tensors:
    """Each method gives an identifier, which it declares on first use."""

    def __init__(self, writer: EngineWriter) -> None:
        self.writer, self.code, self.resources = writer, writer.code, writer.resources
        self.accessed: list[str] = []
        """Those whose accessors are the kernel's compile-time arguments, in order."""

    def pages(self, name: str) -> str:
        identifier, layout = self.code.name(name, "tensor"), self.code.name(name, "layout")
        home, address = self.resources.homes[name], self.resources.address_of(name)
        if is_dealt_in_order(home, self.resources.machine):
            self.writer.includes.append("meshfold_shards.h")
            self._declare(identifier, f"const {self._shards(home)} {identifier}{{{address}}}, {layout}{{}};")
        elif name not in self.accessed:
            start = "0"
            if self.accessed:
                start = f"{self.code.name(self.accessed[-1], 'layout')}.next_compile_time_args_offset()"
            self._declare(layout, f"constexpr auto {layout} = TensorAccessorArgs<{start}>();")
            accessor = f"TensorAccessor({layout}, {address}, {page_bytes(home)})"
            self._declare(identifier, f"const auto {identifier} = {accessor};")
            self.accessed.append(name)
        return identifier

    def _shards(self, home: PlacedTensor) -> str:
        """The type of its accessor. A shard of rows counts as one long page."""
        _, rows, columns = home.stored.matrices
        sides = [ceil_div(side, EDGE) for side in (rows, columns, *home.page)]
        if home.stored.format == ROWS:
            sides = [ceil_div(rows, home.page[0]), 1, 1, 1]
        numbers = *self.resources.addressed, *sides, home.pitch, page_bytes(home)
        return f"Shards<{self.cores()}, {', '.join(map(str, numbers))}>"

    def cores(self) -> str:
        first = len(self.resources.tensors)
        return self._declare("cores", f"using cores = Cores<{first}, {first + self.resources.addressed[0]}>;")

    def elements(self, name: str) -> str:
        storage, pages = self.resources.homes[name].stored, self.pages(name)
        count, rows, columns = storage.matrices_in_call
        size = count * rows * columns
        if storage.format == ROWS:
            columns *= self.resources.homes[name].page[0]
        sizes = ", ".join(map(self.code.text, (rows, columns, size)))
        kind = f"{self.element_type(name)}, Format::{storage.format.upper()}"
        arguments = f"{self.code.name(name, 'layout')}, {pages}, {sizes}"
        identifier = self.code.name(name, "elements")
        return self._declare(identifier, f"const auto {identifier} = stored<{kind}>({arguments});")

    def element_type(self, name: str) -> str:
        home = self.resources.homes[name]
        is_truth_in_bytes = home.dtype is boolean and home.stored.dtype is not boolean
        return "ByteTruth" if is_truth_in_bytes else type_in_cpp(home.stored.dtype)

    def staging(self) -> str:
        self.writer.includes.append("meshfold_runs.h")
        own = list(self.resources.machine.core.movers).index(self.writer.engine.engine.data.name)
        address = f"get_write_ptr({self.writer.cb(STAGING)}) + {own * self.resources.buffers[STAGING].slot_bytes}"
        return self._declare("staging", f"Staging& staging = Staging::at({address});")

    def table(self, name: str) -> str:
        home, code = self.resources.homes[name], self.code
        identifier, line = code.name(name, "table"), self.resources.tensors.index(name) % _LINES
        offset = var("table.offset")
        stored = flat_offset(index_at(offset, home.shape), home.shape, home.stored.view) if home.stored.view else offset
        entry = f"{self.elements(name)}.look_up({code.text(stored)}, {self.staging()}, {line})"
        is_outside = code.text((offset < 0) | (offset >= product(self.writer.problem.tensors[name].sizes)))
        function = f"[&](int64_t {code.text(offset)}) {{ return {is_outside} ? OUTSIDE : {entry}; }}"
        return self._declare(identifier, f"const auto {identifier} = {function};")

    def _declare(self, identifier: str, declaration: str) -> str:
        self.writer.declarations.setdefault(identifier, declaration)
        return identifier
