"""One plan's files: a source for each engine, and the table that tells the runtime what to set up."""

from collections.abc import Iterable, Iterator

from meshfold.backends.c import scalars
from meshfold.backends.c.compute import accumulator_bytes
from meshfold.backends.c.engine import engine_function
from meshfold.backends.c.writer import Writer
from meshfold.backends.code import enclosed
from meshfold.backends.names import plain
from meshfold.backends.request import Version
from meshfold.ir import flow, tile
from meshfold.ir.expr import select
from meshfold.machine.machine import COMPUTE
from meshfold.plan.problem import Problem

_ROLES = {flow.ReserveOp: "MF_WRITER", flow.PushOp: "MF_WRITER", flow.WaitOp: "MF_READER", flow.PopOp: "MF_READER"}


def program_files(problem: Problem, version: Version, symbol: str) -> dict[str, str]:
    """`symbol` names the `mf_program`. Its tensors are the kernel's, in order."""
    code = Writer(version.program, problem)
    _check(code)
    # The machine file names the movers, and no name of a user's chooses a path.
    engines = {
        COMPUTE if op.engine.data.name == COMPUTE else f"mover{number}": op
        for number, op in enumerate(version.program.engines)
    }
    heads = {stem: f"void {symbol}_{stem}(mf_engine *self, const mf_position *at)" for stem in engines}
    files = {"program.h": _header(code, version, heads.values()), "program.c": _table(code, symbol, engines)}
    for stem, op in engines.items():
        title = f"// The {op.engine.data.name} engine of each {op.engine.data.level}, written by meshfold."
        files[f"{stem}.c"] = [title, '#include "program.h"', "", *engine_function(code, op, heads[stem])]
    return {name: "\n".join(lines) + "\n" for name, lines in files.items()}


def _check(code: Writer) -> None:
    for buffer in code.buffers.values():
        if buffer.dtype not in scalars.ELEMENTS:
            raise tile.refuse(code.program, f"{buffer.name} is {buffer.dtype}, which the C back end lacks. Use bf16.")
        size = buffer.dtype.nbytes(1)
        if buffer.address % size:
            raise tile.refuse(
                code.program,
                f"{buffer.name} is at byte {buffer.address}, and C needs a multiple of {size}. Make "
                f"{buffer.level}.memory.alignment a multiple of 8.",
            )


def _header(code: Writer, version: Version, heads: Iterable[str]) -> list[str]:
    numbered = [
        [code.name(name, "level") for name in code.machine.names],
        [code.name(name, "tensor") for name in code.homes],
        [code.buffer(name) for name in code.declared],
        [code.name(name, "semaphore") for name in code.program.semaphores],
    ]
    return [
        *(f"// {plain(line)}" for line in version.description.split("\n")),
        *('#include "meshfold_numbers.h"', '#include "meshfold_runtime.h"', ""),
        *(f"enum {{ {', '.join(names)} }};" for names in numbered if names),
        "",
        *(f"{head};" for head in heads),
    ]


def _table(code: Writer, symbol: str, engines: dict[str, flow.EngineOp]) -> list[str]:
    machine, level = code.machine, {name: code.name(name, "level") for name in code.machine.names}
    arrays = {name: machine.array(name).shape if machine.depth(name) else (1, 1) for name in machine.names}
    homes = {name: (level[home.level], *home.page, home.pitch) for name, home in code.homes.items()}
    lines = ["// What the runtime sets up for this plan, written by meshfold.", '#include "program.h"', ""]
    lines += _array("mf_level levels", (_row(level[name], shape) for name, shape in arrays.items()))
    lines += _array("mf_home homes", (_row(code.name(name, "tensor"), home) for name, home in homes.items()))
    lines += _array("mf_buffer buffers", _buffers(code))
    kinds = []
    for stem, op in engines.items():
        engine = op.engine.data
        code.locate(engine.level)
        code.line(f"return (int){enclosed(code.text(select(engine.active, engine.network, -1)))};")
        lines += [*code.function(f"static int {stem}_network(const mf_position *at)"), ""]
        lines += [f"static const unsigned char {stem}_roles[{len(code.declared)}] = {{{_roles(code, op)}}};", ""]
        stack = sum(accumulator_bytes(code, each) for each in tile.find(op, flow.ComputeOp))
        kinds.append(f"{{{level[engine.level]}, {symbol}_{stem}, {stem}_network, {stem}_roles, {stack}}},")
    lines += _array("mf_kind kinds", kinds)
    counts = {"level": len(arrays), "tensor": len(homes), "buffer": len(code.declared), "kind": len(kinds)}
    counts["semaphore"] = len(code.program.semaphores)
    return [
        *lines,
        f"const mf_program {symbol} = {{",
        *(f"    .{what}_count = {count}," for what, count in counts.items()),
        *(f"    .{table} = {table}," for table in ("levels", "homes", "buffers", "kinds")),
        "};",
    ]


def _buffers(code: Writer) -> Iterator[str]:
    for name, buffer in code.declared.items():
        fields = (code.name(buffer.level, "level"), scalars.tag(buffer.dtype), hex(buffer.address), buffer.slot_bytes)
        shape = " x ".join(f"{axis} {size}" for axis, size in zip(buffer.layout, buffer.shape, strict=True))
        yield f"{_row(code.buffer(name), (*fields, buffer.slots))}  // {plain(shape)}"


def _roles(code: Writer, engine: flow.EngineOp) -> str:
    roles: dict[str, set[str]] = {}
    for op in tile.find(engine, flow.CountingOp):
        if role := _ROLES.get(type(op)):
            roles.setdefault(op.subject.data, set()).add(role)
    return ", ".join(f"[{code.buffer(name)}] = {' | '.join(sorted(own))}" for name, own in roles.items()) or "0"


def _array(declaration: str, rows: Iterable[str]) -> list[str]:
    return [f"static const {declaration}[] = {{", *(f"    {row}" for row in rows), "};", ""]


def _row(index: str, fields: Iterable[object]) -> str:
    return f"[{index}] = {{{', '.join(map(str, fields))}}},"
