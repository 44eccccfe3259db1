"""Types and attributes, as they are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


@dataclass(frozen=True)
class Type:
    """`f16`, `memref<?x64xf16, "L1">`, `!dialect.name<4xindex, key = ...>`, or a `function` of inputs and results."""

    name: str
    shape: tuple[int | None, ...] = ()
    """None stands for `?`."""
    element: Type | None = None
    parameters: tuple[Attribute, ...] = ()

    def __str__(self) -> str:
        if self.element is None:
            return self.name
        dimensions = "".join("?x" if size is None else f"{size}x" for size in self.shape)
        return f"{self.name}<{dimensions}{self.element}>"


class Word(str):
    """A bare keyword where an attribute stands, as in `#ktdp.memory_space<global>`."""


class Symbol(str):
    """A reference such as `@name`, without its `@`."""


class Pair(NamedTuple):
    """`key = value` or `key -> value` among the parameters of a type or attribute."""

    key: Attribute
    value: Attribute


@dataclass(frozen=True)
class Parametric:
    """`#dialect.name<...>`, named with its `#`, or `strided<...>`."""

    name: str
    parameters: tuple[Attribute, ...] = ()


@dataclass(frozen=True)
class Constant:
    """A number with its type, or `dense<...>`, whose value is one number or nested tuples of them."""

    value: Any
    type: Type


Attribute: TypeAlias = Any
"""A bool, int, float, str, tuple (for `[...]` and `array<...>`), dict, None (for `?`), an affine map or set, or
one of the classes above. A unit attribute is True.
"""
