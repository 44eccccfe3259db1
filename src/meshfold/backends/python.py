"""The head and the end of an emitted Python function that stands for a Module."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from meshfold.backends.names import identifiers, literal, plain
from meshfold.dtypes import Tensor
from meshfold.ir.expr import TRUE, ExprLike, expr, var
from meshfold.ir.lengths import Size, in_words
from meshfold.ir.module import Launch, Module, Role, View

_BUILTINS_FOR_LENGTHS = ("min", "max", "ValueError")
"""What the statements that compute and check run-time lengths call."""


def variable_names(module: Module, taken: Iterable[str]) -> dict[str, str]:
    """An identifier for each argument and each tensor that is made. None hides what the function's body needs."""
    builtins = _BUILTINS_FOR_LENGTHS if module.dims else ()
    return identifiers([*module.arguments, *module.made], [*taken, *builtins])


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class Lengths:
    """Spells a Module's run-time lengths, each of which is a local variable."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names

    @staticmethod
    def of(module: Module, taken: Iterable[str]) -> "Lengths":
        return Lengths(identifiers(module.dims, [*taken, *_BUILTINS_FOR_LENGTHS]))

    def text(self, value: ExprLike) -> str:
        """An expression's own text is Python."""
        return str(expr(value).with_dims({name: var(identifier) for name, identifier in self.names.items()}))

    def shape(self, sizes: Iterable[Size]) -> str:
        parts = list(map(self.text, sizes))
        return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"

    def reading(self, module: Module, tensors: Mapping[str, str]) -> Iterator[str]:
        """The statements that take them from the arguments' shapes, and check them."""
        for name, (key, dimension) in module.sources_of_lengths.items():
            yield f"{self.names[name]} = _length({name!a}, {tensors[key]}, {dimension}, {module.dims[name]})"
        for test in module.requirements:
            yield f"if not ({self.text(test)}):"
            yield f"    raise ValueError({plain(f'this was planned for {in_words(test)}.')!r})"

    def launching(self, launch: Launch, statement: str) -> list[str]:
        return [statement] if launch.when == TRUE else [f"if {self.text(launch.when)}:", f"    {statement}"]


def entries_of(module: Module) -> dict[str, Module]:
    """By the name that their launches have. Each takes all that the Module owns, so that one call loads it for all."""
    if not module.entries:
        return {"": module}
    owned = {name: module.variables[name] for name in module.having(Role.WEIGHT, Role.STATE)}
    entries = {name: module.entry(name) for name in module.entries}
    return {name: replace(each, variables={**owned, **each.variables}) for name, each in entries.items()}


def parameters(module: Module, names: Mapping[str, str]) -> str:
    """What follows the last tensor defaults to the value that it was planned with."""
    arguments = module.arguments
    tensor_positions = [position for position, value in enumerate(arguments.values()) if isinstance(value, Tensor)]
    last_tensor = max(tensor_positions, default=-1)
    return ", ".join(
        f"{names[key]}={literal(value)}" if position > last_tensor else names[key]
        for position, (key, value) in enumerate(arguments.items())
    )


def returning(module: Module, spell: Callable[[View], str]) -> list[str]:
    """The return statement, if one is needed."""
    if module.returned is None:
        return []
    if isinstance(module.returned, View):
        return [f"return {spell(module.returned)}"]
    return [f"return ({' '.join(f'{spell(view)},' for view in module.returned)})"]
