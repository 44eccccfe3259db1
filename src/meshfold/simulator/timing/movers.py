"""A mover's transfers as the event loop's instructions: what it asks for, what that takes it, and what it awaits."""

import math
from collections.abc import Mapping

import numpy as np

from meshfold.dtypes import DType
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import Expr, ceil_div, expr, maximum, minimum, product, var
from meshfold.ir.storage import index_at
from meshfold.ir.walks import TileWalk, Walk
from meshfold.machine.machine import Machine
from meshfold.simulator.ticks import TICKS
from meshfold.simulator.timing.code import Code
from meshfold.simulator.timing.fabric import Fabric
from meshfold.simulator.timing.tables import TRANSFER, Cause, Kind, Op
from meshfold.simulator.timing.walks import REQUEST, Window, by_bands, by_runs, by_strips, by_tiles
from meshfold.simulator.timing.windows import scattered, windows
from meshfold.simulator.walking import price_walk


class Mover:
    def __init__(
        self,
        op: flow.EngineOp,
        buffers: Mapping[str, flow.Buffer],
        machine: Machine,
        fabric: Fabric,
        code: Code,
        transfers: list[np.void],
    ) -> None:
        """It appends to `code` and to `transfers`."""
        self.machine, self.fabric, self.homes, self.buffers = machine, fabric, code.homes, buffers
        self.code, self.transfers = code, transfers
        self._engine, self._places = op.engine.data.name, op.engine.data.places
        has_two_in_flight = any(each.transfers.data == "earlier" for each in tile.find(op, flow.AwaitOp))
        self._reads = code.register(("reads", self._engine)) if has_two_in_flight else code.value(Kind.READS.value)
        """The register that has the Kind of the latest read."""

    def await_(self, transfers: str) -> None:
        has_two_in_flight = self._reads != self.code.value(Kind.READS.value)
        if has_two_in_flight and transfers in ("earlier", "reads"):
            earlier = self.code.register("earlier reads")
            self._other_kind(earlier)
            self.code.emit(Op.AWAIT, 0, earlier)
        if transfers != "earlier":
            self.code.emit(
                Op.AWAIT, 0, self._reads if transfers == "reads" else self.code.value(Kind[transfers.upper()].value)
            )

    def _other_kind(self, register: int) -> None:
        """Sets it to the Kind of reads that the latest is not."""
        self.code.emit(Op.EQUAL, register, self._reads, self.code.value(Kind.READS.value))
        self.code.emit(Op.MULTIPLY, register, register, self.code.value(Kind.OTHER_READS.value))

    def to_peers(self, kind: Op, peers: flow.Peers, **fields: int) -> None:
        if self._places and kind is Op.SEND and peers.are_many:
            # It goes to the rectangle around scattered cores. The array's own endpoints lie before theirs.
            columns, rows = (max(line) + 1 for line in zip(*self._places, strict=True))
            before = self.fabric.first_instance[peers.level] - len(self.fabric.endpoints)
            peers = flow.Peers(peers.level, expr(before), expr(0), columns, rows)
        lattice = {"columns": peers.columns, "rows": peers.rows, "x_step": peers.x_step, "y_step": peers.y_step}
        level = self.machine.depth(peers.level)
        self._transfer(kind, level=level, x=self.code.value(peers.x), y=self.code.value(peers.y), **lattice, **fields)

    def tensor_transfer(self, op: flow.TensorTransferOp) -> None:
        access, dtype = op.access.data, self.buffers[op.slot.data.buffer].dtype
        lookups = dict.fromkeys(found for index in (*access.index, access.valid) for found in index.lookups)
        for found in lookups:
            table = self.homes[found.table]
            if op.how:
                self._fetch_lines(table, found.args[0], op)
            else:
                entries = Access(table.name, index_at(found.args[0], table.shape))
                self._access(Op.READ, entries, op.span.data, table.stored.dtype)
        if lookups:
            self.await_("reads")
        if isinstance(op, flow.ReadOp) and self._reads != self.code.value(Kind.READS.value):
            self._other_kind(self._reads)
        if op.how:
            self._walk(op, op.how.data)
            return
        if access.combine:
            self._access(Op.READ, access, op.span.data, dtype)
            self.await_("reads")
        self._access(Op.READ if isinstance(op, flow.ReadOp) else Op.WRITE, access, op.span.data, dtype)

    def _fetch_lines(self, table: flow.PlacedTensor, offset: Expr, op: flow.TensorTransferOp) -> None:
        """A mover that walks reads only the aligned line that has an entry, and keeps each table's last."""
        width = max(1, self.machine.memory(self.machine.leaf).alignment * 8 // table.stored.dtype.bits)
        plane = self.buffers[op.slot.data.buffer].layout[-2:]
        edges = dict(zip(plane, self.machine.tile, strict=True)) if isinstance(op.how, flow.TileWalkAttr) else {}
        loops, at = [], {}
        for axis, origin, size in (extent for extent in op.span.data if extent.axis in offset.variables):
            loops.append((f"{axis}.lane", ceil_div(size, edges.get(axis, 1))))
            at[axis] = origin + var(f"{axis}.lane") * edges.get(axis, 1)
        offset, entries = offset.substitute(at), math.prod(table.stored.shape)
        is_known = self.code.knows(offset.tables)
        offset = minimum(maximum(offset, 0), entries - 1) if is_known else scattered(offset, entries)
        matrix, row, column = index_at(offset, table.stored.matrices)
        fields = {"pages_down": -(-table.stored.matrices[1] // table.page[0]), "pitch": table.pitch}
        line = Window(
            matrix, (row, row + 1, column, column + 1), table.page, fields | {"tile_rows": 1, "tile_columns": width}
        )
        with self.code.loops(loops), self.code.if_changed(("line", self._engine, table.name), offset // width):
            self._windows(Op.READ, [line], table)

    def _walk(self, op: flow.TensorTransferOp, walk: Walk) -> None:
        access, slot, is_store = op.access.data, self.buffers[op.slot.data.buffer], isinstance(op, flow.WriteOp)
        home, is_known = self.homes[access.tensor], self.code.knows(access.tables)
        price = price_walk(self.machine, self._engine, access, walk, home.stored, math.prod(home.page), slot, is_store)
        if isinstance(walk, TileWalk):
            turn = by_tiles(op, walk, slot, home, self.machine.tile, is_known)
        elif walk.strip:
            turn = by_strips(op, walk, slot, home, self.machine.tile, self.code.ranges)
        elif walk.bands:
            turn = by_bands(op, walk, slot, price, self.code.ranges)
        else:
            turn = by_runs(op, walk, slot, home, price, self.code.ranges, is_known)

        self._issue(expr(math.ceil(math.prod(slot.shape) * price.per_filled_lane * TICKS)))
        with self.code.loops(turn.loops), self.code.only_if(self.code.at_worst(turn.valid)):
            if access.combine:
                self.await_("writes")
                self._windows(Op.READ, turn.windows, home)
                self.await_("reads")
            self._issue(turn.runs * round(price.per_run * TICKS) + turn.lanes * round(price.per_lane * TICKS))
            self._issue(turn.fills * round(self.machine.core.movers[self._engine].read_cycles * TICKS))
            self._windows(Op.WRITE if is_store else Op.READ, turn.windows, home)
        if price.is_staged and not is_store:
            self.await_("reads")

    def _windows(self, kind: Op, asked: list[Window], home: flow.PlacedTensor) -> None:
        for matrix, corners, page, fields, times in asked:
            with self.code.loops([] if times is None else [(REQUEST, times)]):
                self._window(kind, matrix, corners, page, home.stored.dtype, **self._banks_of(home.level), **fields)

    def _banks_of(self, level: str) -> dict[str, int]:
        """Those that a tensor is dealt over. A staged memory's are counted by instance, and not as the home's."""
        banks = {"first_bank": self.fabric.first_bank[level], "banks": self.machine.banks(level)}
        is_staged = level in self.machine.staged[:-1]
        return banks | ({"level": self.machine.depth(level), "banks_per_instance": banks["banks"]} if is_staged else {})

    def _issue(self, ticks: Expr) -> None:
        if ticks != expr(0):
            self.code.emit(Op.BUSY, Cause.ISSUE, self.code.value(ticks))

    def _access(self, kind: Op, access: Access, span: flow.Span, dtype: DType, **units: int) -> None:
        home = self.homes[access.tensor]
        found = windows(access, home, span, self.code.ranges, is_known=self.code.knows(access.tables))
        with self.code.loops(found.loops):
            self._window(
                kind,
                found.matrix,
                found.corners,
                home.page,
                dtype,
                pages_down=-(-(1, 1, *home.shape)[-2] // home.page[0]),
                pitch=home.pitch,
                **self._banks_of(home.level),
                **({"tile_rows": 1} if access.moves_by_rows else {}) | units,
            )
            self._issue(found.picked * TICKS)

    def staged_transfer(self, op: flow.StagedTransferOp) -> None:
        """An outer buffer is cut into pages of whole tiles, which are dealt over its memory's banks."""
        buffer = self.buffers[op.outer.data.buffer]
        memory, (height, width) = self.machine.memory(buffer.level), self.machine.tile
        sizes = {UNIT: expr(1)} | {axis: size for axis, _, size in op.span.data}
        tiles = product(sizes[axis] for axis in buffer.layout[:-2])
        tiles *= ceil_div(sizes[buffer.layout[-2]], height) * ceil_div(sizes[buffer.layout[-1]], width)
        per_page = max(1, memory.page_bytes // buffer.dtype.nbytes(height * width))
        self._window(
            Op.READ if isinstance(op, flow.CopyInOp) else Op.WRITE,
            expr(0),
            (expr(0), expr(height), expr(0), tiles * width),
            (height, per_page * width),
            buffer.dtype,
            first_bank=self.fabric.first_bank[buffer.level],
            banks=len(memory.banks),
            banks_per_instance=len(memory.banks),
            level=self.machine.depth(buffer.level),
        )

    def _window(
        self,
        kind: Op,
        matrix: Expr,
        corners: tuple[Expr, ...],
        page: tuple[int, ...],
        dtype: DType,
        **fields: float,
    ) -> None:
        sides = zip(
            ("piece_rows", "piece_columns", "tile_rows", "tile_columns"), (*page, *self.machine.tile), strict=True
        )
        usual = {**dict(sides), "element_bytes": dtype.bytes_per_element}
        self._transfer(
            kind,
            matrix=self.code.value(matrix),
            **dict(zip(("top", "bottom", "left", "right"), map(self.code.value, corners), strict=True)),
            **dict(zip(("page_rows", "page_columns"), page, strict=True)),
            **usual | fields,
        )

    def _transfer(self, kind: Op, **fields: float) -> None:
        row = np.zeros(1, TRANSFER)[0]
        for name, value in fields.items():
            row[name] = value
        self.code.emit(kind, len(self.transfers), self._reads)
        self.transfers.append(row)
