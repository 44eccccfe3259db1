"""Rewrites a DSL function so that each `for` can show its variables to an `mf.loop`, and let it replace them.

for k in LOOP:          steps = Steps(LOOP, ["total"])
    total += ...   =>   for k in steps:
                            steps.enter(locals()); total = steps.updates["total"]
                            total += ...
                            steps.leave(locals()); total = steps.updates["total"]
                        steps.close()
"""

import __future__

import ast
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from meshfold.errors import Error
from meshfold.frontends.dsl.loops import Loop
from meshfold.frontends.dsl.state import globals_of
from meshfold.frontends.dsl.trace import refuse

_PREFIX = "_meshfold_steps"


class _Steps:
    """Drives one `for` statement: a Loop is recorded, and anything else is iterated as usual."""

    def __init__(self, iterable: Iterable[Any], assigned: Collection[str], borrowed: Collection[str]) -> None:
        """The body `assigned` some variables. The function `borrowed` others from an enclosing one."""
        self.iterable, self.assigned, self.borrowed = iterable, assigned, borrowed
        self.loop = iterable if isinstance(iterable, Loop) else None
        self.updates: Mapping[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        return self.loop.passes() if self.loop else iter(self.iterable)

    def enter(self, variables: Mapping[str, Any]) -> None:
        if self.loop:
            caller = sys._getframe(1)
            self.updates = self.loop.enter(self._own(variables), self.assigned, lambda: self._shared(caller))

    def leave(self, variables: Mapping[str, Any]) -> None:
        if self.loop:
            self.updates = self.loop.leave(self._own(variables))

    def close(self) -> None:
        if self.loop and not self.loop.is_recorded:
            raise refuse("break and continue cannot leave an mf.loop. Use its `stop`, or mf.where.")

    def _shared(self, frame: FrameType) -> dict[str, Any]:
        variables = frame.f_locals.items()
        borrowed = {name: value for name, value in variables if name in self.borrowed and name not in self.assigned}
        return globals_of(frame.f_code, frame.f_globals) | borrowed

    def _own(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in variables.items()
            if not name.startswith(_PREFIX) and (name in self.assigned or name not in self.borrowed)
        }


class _CarryVariables(ast.NodeTransformer):
    def __init__(self, borrowed: Collection[str]) -> None:
        self.borrowed = tuple(borrowed)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        names = (inner for statement in node.body for inner in ast.walk(statement) if isinstance(inner, ast.Name))
        assigned = sorted({name.id for name in names if isinstance(name.ctx, ast.Store)})
        self.generic_visit(node)
        steps = f"{_PREFIX}_{node.lineno}"
        updates = [f"if {name!r} in {steps}.updates: {name} = {steps}.updates[{name!r}]" for name in assigned]

        def code(*lines: str) -> list[ast.stmt]:
            statements = ast.parse("\n".join(lines)).body
            for inner in (inner for statement in statements for inner in ast.walk(statement)):
                ast.copy_location(inner, node.target)
            return statements

        start, handle = code(f"{steps} = {_PREFIX}(None, {assigned!r}, {self.borrowed!r})", steps)
        assert isinstance(start, ast.Assign) and isinstance(start.value, ast.Call) and isinstance(handle, ast.Expr)
        start.value.args[0] = node.iter
        node.iter = handle.value
        entering = code(f"{steps}.enter(locals())", *updates)
        leaving = code(f"{steps}.leave(locals())", *updates)
        node.body = [*entering, *node.body, *leaving]
        return [start, node, *code(f"{steps}.close()")]


def with_carried_variables(function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
        raise Error(f"mf.kernel takes a function that is written with `def`, not {function!r}.")
    original = function.__code__
    definition = _CarryVariables(original.co_freevars).visit(_definition_of(function))
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[_PREFIX] = CellType(_Steps)
    code = _compiled(definition, cells, original)
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def _definition_of(function: FunctionType) -> ast.FunctionDef:
    """Without its decorators, and with the line numbers of its file."""
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise Error(f"the source of {function.__name__} cannot be read. Define it in a file.") from None
    # An indented definition is parsed under an `if`. To dedent it would fail at any comment or string in the margin.
    opening = "if True:\n" if lines[0][0].isspace() else "\n"
    module = ast.increment_lineno(ast.parse(opening + "".join(lines)), first_line - 2)
    definition = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    definition.decorator_list = []
    return definition


def _compiled(definition: ast.FunctionDef, free: Collection[str], original: CodeType) -> CodeType:
    """It is compiled inside a function of its `free` variables, so that it can take the original's cells."""
    module = ast.parse(f"def enclosing({', '.join(free)}): pass")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    # Under its own name, it would be a variable of `enclosing`, and hide what that name means to its body.
    name, definition.name = definition.name, f"{_PREFIX}_kernel"
    enclosing.body = [definition]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, original.co_filename, "exec", flags)
    for function in (enclosing, definition):
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == function.name)
    return code.replace(co_name=name, co_qualname=original.co_qualname)
