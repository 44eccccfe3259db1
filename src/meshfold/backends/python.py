"""The head and the end of an emitted Python function that stands for a Module."""

from collections.abc import Callable, Mapping

from meshfold.backends.names import literal
from meshfold.dtypes import Tensor
from meshfold.ir.module import Module, View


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
