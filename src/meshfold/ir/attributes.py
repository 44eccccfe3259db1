"""Attributes that hold plain immutable records, and the one text form that they share.

A record prints as keyword arguments, such as `<"tensor=a, index=[m, k]">`, without its defaults.
"""

from __future__ import annotations

import ast
import dataclasses
import keyword
from types import UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Data, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from meshfold.dtypes import DTYPES, DType
from meshfold.ir import expr, expr_syntax
from meshfold.ir.access import Access
from meshfold.ir.expr import Expr

Record = TypeVar("Record")


class RecordAttr(Data[Record], Generic[Record]):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Record:
        with parser.in_angle_brackets():
            text = parser.parse_str_literal()
        kind = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
        try:
            source = f"dict({text})" if _is_record(kind) else text
            record: Record = _read(ast.parse(source, mode="eval").body, kind)
        except (SyntaxError, ValueError, KeyError, TypeError):
            parser.raise_error(f"cannot read '{text}' as {cls.name}")
        return record

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string_literal(_write(self.data))


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind) and not issubclass(kind, Expr | DType)


def _write(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isidentifier() and not keyword.iskeyword(value) else repr(value)
    if isinstance(value, tuple):
        items = ", ".join(map(_write_within, value[:-1] if _ends_without_lengths(value) else value))
        return f"({items})" if hasattr(value, "_fields") else f"[{items}]"
    if _is_record(type(value)):
        fields = dataclasses.fields(value)
        given = [field.name for field in fields if not _is_default(getattr(value, field.name), field)]
        return ", ".join(f"{name}={_write_within(getattr(value, name))}" for name in given)
    return repr(value)


def _ends_without_lengths(value: tuple[Any, ...]) -> bool:
    """Most axes and tensors have none, and leave that field out."""
    last = getattr(value, "_fields", [""])[-1]
    return last in ("length", "lengths") and value[-1] in ((), expr.ZERO)


def _write_within(value: Any) -> str:
    """A record within another value is written with the name of its kind."""
    return f"{type(value).__name__}({_write(value)})" if _is_record(type(value)) else _write(value)


def _is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
    """By their text, as 0.0 equals -0.0."""
    return field.default is not dataclasses.MISSING and repr(value) == repr(field.default)


def _read(node: ast.expr, kind: Any) -> Any:
    text = ast.unparse(node)
    match node:
        case _ if kind is Expr:
            return expr_syntax.parse(text)
        case ast.Name() if kind in (str, DType):
            return text if kind is str else DTYPES[text]
        case ast.Call(func=ast.Name(id=name)) if isinstance(kind, UnionType):
            return _read(node, {each.__name__: each for each in get_args(kind)}[name])
        case ast.Call(keywords=keywords) if _is_record(kind):
            hints = get_type_hints(kind)
            return kind(**{str(k.arg): _read(k.value, hints[str(k.arg)]) for k in keywords})
        case ast.List(items) if get_origin(kind) is tuple:
            return tuple(_read(item, get_args(kind)[0]) for item in items)
        case ast.Tuple(items) if hasattr(kind, "_fields"):
            return kind(*map(_read, items, get_type_hints(kind).values()))
        case _ if kind is float:
            return int(text) if text.lstrip("-").isdigit() else float(text)
    value = ast.literal_eval(node)
    if type(value) is not kind:
        raise TypeError(text)
    return value


@irdl_attr_definition
class ExprAttr(RecordAttr[Expr]):
    name = "tile.expr"


@irdl_attr_definition
class NumberAttr(RecordAttr[float]):
    name = "tile.number"


@irdl_attr_definition
class NamesAttr(RecordAttr[tuple[str, ...]]):
    name = "tile.names"


@irdl_attr_definition
class AccessAttr(RecordAttr[Access]):
    name = "tile.access"


def location(file: str, line: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(1))


def place_of(op: Operation) -> str:
    """The source line of an operation, or of the nearest one around it, as `file:line`."""
    if isinstance(op.location, FileLineColLoc):
        return f"{op.location.filename.data}:{op.location.line.data}"
    parent = op.parent_op()
    return place_of(parent) if parent else "<kernel>"


Op = TypeVar("Op", bound=Operation)


def like(source: Operation, op: Op) -> Op:
    """`op`, placed at the source line of `source`."""
    op.location = source.location
    return op
