"""The grid and loops of a DSL function.

A loop's body runs once, to be recorded. To learn what it carries round, the function's source is rewritten
so that each `for` shows the loop the variables that its body assigns, and lets the loop replace them.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

from xdsl.ir import Block

from meshfold.dtypes import boolean
from meshfold.errors import Error
from meshfold.frontends.dsl.trace import current, refuse
from meshfold.frontends.dsl.values import Index, Tile, arithmetic_type, as_tile, index_expr
from meshfold.ir import tile
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.simplify import retype

Combine = Callable[..., Any]


class Grid:
    def __init__(self, axes: Mapping[str, int]) -> None:
        self.axes = axes

    def __iter__(self) -> Iterator[Any]:
        trace = current()
        if trace.grid is not None:
            raise refuse("a kernel has one mf.grid. Call a second kernel from a plain function.")
        for name, extent in self.axes.items():
            trace.declare(name, extent)
        trace.grid, indices = tuple(self.axes), tuple(Index(var(name)) for name in self.axes)
        trace.open_blocks.append(trace.body)
        yield indices[0] if len(indices) == 1 else indices
        trace.open_blocks.pop()


@dataclass
class Loop:
    axis: str
    stop: Expr
    combine: Combine | None
    initial: dict[str, Tile] = field(default_factory=dict)
    carried: dict[str, Tile] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        raise refuse("mf.loop must stand directly in a `for` statement of the @mf.kernel function.")

    def enter(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Opens the body. Every number or tile that the body assigns is carried round."""
        trace, self.block, self.before = current(), Block(), variables
        for name, value in variables.items():
            usable = not isinstance(value, Tile) or _block_of(value) in trace.open_blocks
            if isinstance(value, Tile | float | int) and usable:
                self.initial[name] = first = as_tile(value)
                argument = self.block.insert_arg(first.value.type, len(self.block.args))
                self.carried[name] = Tile(argument, first.axes)
        trace.open_blocks.append(self.block)
        return self.carried

    def leave(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        trace = current()
        for name, before in self.before.items():
            if (
                isinstance(before, list | tuple | dict | Index)
                and variables[name] is not before
                and _holds_values(before)
            ):
                raise refuse(f"{name} changes in this loop, and only a tile or a number can be carried round.")
        results = {name: as_tile(variables[name]) for name in self.carried}
        for argument, (name, result) in zip(self.block.args, results.items(), strict=True):
            first, then = self.carried[name].dtype, result.dtype
            if then is first or then is boolean:
                continue
            # The body has been recorded in the arithmetic of the first type, which must hold what the value becomes.
            wide = arithmetic_type([first, then])
            if first is boolean or wide is not arithmetic_type([first]):
                start = "0.0" if then.is_float else f"mf.zeros(axes, '{then}')"
                raise refuse(f"{name} starts as {first} and becomes {then}. Start it as {start}.")
            retype(argument, tile.axes_of(argument), wide)
        # A variable that is assigned before it is read, and has this loop's axis, was only a temporary.
        for position, name in reversed(list(enumerate(results))):
            if self.axis in results[name].axes and self.block.args[position].first_use is None:
                self.block.erase_arg(self.block.args[position])
                del results[name]
        trace.emit(tile.YieldOp([result.value for result in results.values()]))
        trace.open_blocks.pop()
        initial = [self.initial[name].value for name in results]
        loop = trace.emit(tile.ForOp(self.axis, self.stop, initial, self.block, self._trace_combine(results)))
        for name, final in zip(results, loop.final, strict=True):
            final.name_hint = name if name.isascii() else None
        return {name: Tile(final, results[name].axes) for name, final in zip(results, loop.final, strict=True)}

    def _trace_combine(self, results: Mapping[str, Tile]) -> Block | None:
        if self.combine is None:
            return None
        trace, names, block = current(), list(results), Block(arg_types=[*self.block.arg_types] * 2)
        tiles = [Tile(argument, results[name].axes) for argument, name in zip(block.args, names * 2, strict=True)]
        sides = [_State(zip(names, half, strict=True)) for half in (tiles[: len(names)], tiles[len(names) :])]
        outer, trace.open_blocks = trace.open_blocks, [block]
        merged = self.combine(*sides)
        if not isinstance(merged, Mapping) or set(merged) != set(names):
            raise refuse(f"this loop's combine must return a dict with the keys {', '.join(names)}.")
        trace.emit(tile.YieldOp([as_tile(merged[name]).value for name in names]))
        trace.open_blocks = outer
        return block


class _State(dict[str, Tile]):
    """A loop's carried variables, as attributes."""

    def __getattr__(self, name: str) -> Tile:
        if name not in self:
            raise refuse(f"the loop carries {', '.join(self)}; it has no {name}.")
        return self[name]


def _block_of(value: Tile) -> Block | None:
    owner = value.value.owner
    return owner if isinstance(owner, Block) else owner.parent


def _holds_values(container: Any) -> bool:
    if isinstance(container, list | tuple | dict):
        return any(map(_holds_values, container.values() if isinstance(container, dict) else container))
    return isinstance(container, Tile | Index)


def grid(**axes: int) -> Grid:
    """Parallel axes, by name and extent. `for m, n in mf.grid(m=M, n=N)` visits each block once."""
    return Grid(axes)


def loop(
    *, stop: Index | Tile | int | None = None, combine: Combine | None = None, block: int = 0, **axis: int
) -> Loop:
    """One axis whose blocks are visited in order. The result must not depend on their size, unless `block` fixes it.

    Blocks that begin at or after `stop` may be skipped, so they must change nothing. `combine(a, b)` takes
    the carried variables of two runs over disjoint blocks, as attributes, and returns a dict of those of one
    run over both; it lets cores share the loop. Plain sums and maxima need none.
    """
    if len(axis) != 1:
        raise refuse("mf.loop takes one axis, as in mf.loop(k=K). Nest loops for more.")
    ((name, extent),) = axis.items()
    current().declare(name, extent, block)
    end, axes = expr(int(extent)) if stop is None else index_expr(stop), current().axes
    for other in (other for found in end.lookups for other in found.args[0].variables):
        axes[other] = axes[other]._replace(block=1)  # A block must have one end.
    return Loop(name, end, combine)


class _Steps:
    """Drives one `for` statement: a Loop is recorded once, and anything else is iterated as usual."""

    def __init__(self, iterable: Iterable[Any], names: Sequence[str]) -> None:
        self.iterable, self.names = iterable, names
        self.updates: Mapping[str, Any] = {}
        self.finished = not isinstance(iterable, Loop)

    def __iter__(self) -> Iterator[Any]:
        return iter([Index(var(self.iterable.axis))] if isinstance(self.iterable, Loop) else self.iterable)

    def enter(self, variables: Mapping[str, Any]) -> None:
        if isinstance(self.iterable, Loop):
            self.updates = self.iterable.enter({name: variables[name] for name in variables if name in self.names})

    def leave(self, variables: Mapping[str, Any]) -> None:
        if isinstance(self.iterable, Loop):
            self.updates, self.finished = self.iterable.leave(variables), True

    def close(self) -> None:
        if not self.finished:
            raise refuse("break and continue cannot leave an mf.loop. Use its `stop`, or mf.where.")


class _CarryVariables(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        stored = (n for s in node.body for n in ast.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        names = sorted({name.id for name in stored})
        self.generic_visit(node)
        steps = f"_steps_{node.lineno}"
        updates = [f"if {name!r} in {steps}.updates: {name} = {steps}.updates[{name!r}]" for name in names]

        def code(*lines: str) -> list[ast.stmt]:
            statements = ast.parse("\n".join(lines)).body
            for inner in (inner for statement in statements for inner in ast.walk(statement)):
                ast.copy_location(inner, node.target)
            return statements

        start, handle = code(f"{steps} = _meshfold_steps(None, {names!r})", steps)
        assert isinstance(start, ast.Assign) and isinstance(start.value, ast.Call) and isinstance(handle, ast.Expr)
        start.value.args[0], node.iter = node.iter, handle.value
        entering, leaving = (code(f"{steps}.{end}(locals())", *updates) for end in ("enter", "leave"))
        node.body = [*entering, *node.body, *leaving]
        return [start, node, *code(f"{steps}.close()")]


def with_carried_variables(function: Callable[..., Any]) -> Callable[..., Any]:
    assert isinstance(function, FunctionType)
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise Error(f"the source of {function.__name__} cannot be read. Define it in a file.") from None
    definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    ast.increment_lineno(definition, first_line - 1)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells["_meshfold_steps"] = CellType(_Steps)
    # Compiled inside a function of its free variables, so that it can take the original's cells.
    module = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    assert isinstance(module.body[0], ast.FunctionDef)
    module.body[0].body = [_CarryVariables().visit(definition)]
    code = compile(module, function.__code__.co_filename, "exec")
    for name in ("enclosing", definition.name):
        code = next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten
