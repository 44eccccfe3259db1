"""Reads an expression's text, which is Python's syntax."""

import ast
import operator
from collections.abc import Callable
from functools import reduce

from meshfold.ir.expr import Expr, apply, dim, expr, lookup, var

_OPERATORS: dict[type[ast.AST], Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: lambda a, b: apply("<<", a, b),
    ast.Lt: operator.lt,
    ast.Eq: Expr.equals,
    ast.And: operator.and_,
    ast.Or: operator.or_,
}


def parse(text: str) -> Expr:
    """Reads the text form. Raises ValueError for anything else."""
    try:
        return _from_ast(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, TypeError):
        raise ValueError(f"'{text}' is not an index expression") from None


def _from_ast(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(value=int(value)):
            return expr(value)
        case ast.Name() | ast.Attribute():
            return var(ast.unparse(node))
        case ast.Subscript(value=ast.Name(id=table), slice=offset):
            return lookup(table, _from_ast(offset))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_from_ast(operand)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_from_ast(left), _from_ast(right))
        case ast.Compare(left, [comparison], [right]):
            return _OPERATORS[type(comparison)](_from_ast(left), _from_ast(right))
        case ast.BoolOp(connective, operands):
            return reduce(_OPERATORS[type(connective)], map(_from_ast, operands))
        case ast.Call(func=ast.Name(id="dim"), args=[ast.Constant(value=str(name)), ast.Constant(value=int(most))]):
            return dim(name, most)
        case ast.Call(func=ast.Name(id="min" | "max" | "select" as name), args=args):
            return apply(name, *map(_from_ast, args))
    raise SyntaxError
