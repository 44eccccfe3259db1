"""Has Numba turn a function of the State into LLVM text that needs neither Python nor Numba to run."""

from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, typeof, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from meshfold.simulator.timing.tables import State

Function = TypeVar("Function")
_WORD = ir.IntType(64)
_HEADER_WORDS = 3
"""A table's address, its rows and its columns."""


_BARE: dict[str, Any] = {"_nrt": False, "no_rewrites": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Once for each set of types. Left to itself, Numba would compile it again for each constant that it is passed."""
    dispatcher = njit(error_model="numpy", **_BARE)(function)
    specialise = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, keywords: specialise(tuple(map(types.unliteral, args)), keywords)
    return cast(Function, dispatcher)


def to_llvm(function: Any, example: State, name: str) -> str:
    """It has Numba's own convention: it takes room for a result and for an exception, and returns a status.

    Then come the address of the tables' headers, and two integers.
    """
    arguments = _Headers(example), types.int64, types.int64
    function.compile(arguments)
    text: str = function.inspect_llvm(arguments)
    return text.replace(function.overloads[arguments].fndesc.llvm_func_name, name)


class _Headers(types.Type):  # type: ignore[misc]
    """A State as one pointer. As a tuple, it would be hundreds of words at each use, which take long to compile."""

    def __init__(self, example: State) -> None:
        self.tables = {name: typeof(table) for name, table in example._asdict().items()}
        super().__init__("State")


@register_model(_Headers)
class _AsPointer(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, headers: _Headers) -> None:
        super().__init__(manager, headers, _WORD.as_pointer())


@infer_getattr
class _TableTypes(AttributeTemplate):  # type: ignore[misc]
    key = _Headers

    def generic_resolve(self, headers: _Headers, name: str) -> Any:
        return headers.tables.get(name)


@lower_getattr_generic(_Headers)  # type: ignore[untyped-decorator]
def _table(context: Any, builder: Any, headers: _Headers, pointer: Any, name: str) -> Any:
    def word(number: int) -> Any:
        loaded = builder.load(builder.gep(pointer, [_WORD(State._fields.index(name) * _HEADER_WORDS + number)]))
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    kind = headers.tables[name]
    element = context.get_data_type(kind.dtype)
    size = _WORD(context.get_abi_sizeof(element))
    shape = [word(1 + dimension) for dimension in range(kind.ndim)]
    strides = [builder.mul(shape[1], size), size] if kind.ndim == 2 else [size]
    table = context.make_array(kind)(context, builder)
    populate_array(table, builder.inttoptr(word(0), element.as_pointer()), shape, strides, size, meminfo=None)
    return table._getvalue()
