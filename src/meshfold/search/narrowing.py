"""Gives a Module's own tensors the storage types that the user asks for.

Arithmetic stays as wide as it was, so a tensor is rounded where it is stored and widened where it is used. A role's
type goes to the tensors that products read, which is where it saves time, and the role's others get bf16.
A processor lacks the narrowest floats. It holds their values in bf16, and rounds them by a launch of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from xdsl.ir import Block, SSAValue

from meshfold.dtypes import DTYPES, EXPONENT_GROUP, Array, BlockFloat, DType, Tensor, bf16, f32
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import TRUE, var
from meshfold.ir.flow import Options
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.module import Launch, Module, Role, Variable
from meshfold.ir.simplify import retype
from meshfold.ir.storage import Storage
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature, SignatureAttr
from meshfold.machine.machine import Machine
from meshfold.plan.memory import as_seen
from meshfold.plan.precision import INTEGERS, ROLES, Precision, check_patterns
from meshfold.plan.problem import Problem
from meshfold.support.forking import cached_property

Uses = list[tuple[Launch, str]]
"""A variable's launches, each with its own name for it."""


def narrowed(module: Module, machine: Machine, precision: Precision, owns_state: bool = True) -> Module:
    own = {name: x for name, x in module.variables.items() if x.role in ROLES.values()}
    check_patterns("storage", precision.patterns, [*(x.source_name for x in own.values()), *own])
    uses, types = uses_in(module), dict[str, DType]()
    can_hold = cache(lambda name: _can_share_exponents(module.variables[name], uses[name], machine))
    for name, variable in own.items():
        dtype = (
            _wanted(name, variable, uses[name], precision) if owns_state or variable.role is not Role.STATE else None
        )
        dtype = dtype or variable.tensor.dtype
        if (
            dtype := bf16 if isinstance(dtype, BlockFloat) and not can_hold(name) else dtype
        ) is not variable.tensor.dtype:
            types[name] = dtype
    if not types:
        return module
    held = {name: bf16 if machine.is_native and dtype.bits < 16 else dtype for name, dtype in types.items()}
    variables = {name: _retyped_variable(module.variables[name], types[name], held[name]) for name in types}
    launches, retyped = [], cache(lambda kernel, changes: _retyped_kernel(kernel, dict(changes)))
    for launch in module.launches:
        changes = {own: held[name] for own, name in launch.bound.items() if name in held}
        launches.append(replace(launch, kernel=retyped(launch.kernel, tuple(changes.items()))) if changes else launch)
        for name in (launch.bound[own] for own in launch.kernel.outputs):
            if name in types and types[name] is not held[name]:
                rounding = _rounding_kernel(variables[name].tensor.size, types[name])
                launches.append(
                    replace(launch, kernel=rounding, bound={"x": name}, labels=(f"round to {types[name]}",))
                )
    return replace(module, variables={**module.variables, **variables}, launches=launches)


def uses_in(module: Module) -> Mapping[str, Uses]:
    uses: defaultdict[str, Uses] = defaultdict(list)
    for launch in module.launches:
        for own, name in launch.bound.items():
            uses[name].append((launch, own))
    return uses


def is_multiplied(uses: Uses) -> bool:
    def reaches_product(value: SSAValue) -> bool:
        users = [(use.operation, use.index) for use in value.uses]
        copies = (op for op, _ in users if isinstance(op, tile.MapOp) and op.function.data == "copy")
        is_operand = any(isinstance(op, tile.DotOp) and side < 2 for op, side in users)
        return is_operand or any(reaches_product(op.result) for op in copies)

    return any(reaches_product(op.result) for op in _sites(uses) if isinstance(op, tile.LoadOp))


def _sites(uses: Uses) -> Iterator[tile.LoadOp | tile.StoreOp]:
    return (op for launch, own in uses for op in launch.kernel.accesses if op.access.data.tensor == own)


def _wanted(name: str, variable: Variable, uses: Uses, precision: Precision) -> DType | None:
    by_pattern, tensor = precision.by_pattern([variable.source_name, name]), variable.tensor
    choice = by_pattern or precision.roles.get(variable.role)
    is_our_constant = variable.role is Role.WEIGHT and not variable.source_name
    if not choice or choice in INTEGERS or tensor.dtype.bits < 16 or not tensor.dtype.is_float or is_our_constant:
        return None
    if is_multiplied(uses):
        return DTYPES[choice]
    if any(_compares(launch.kernel) and own not in launch.kernel.outputs for launch, own in uses):
        return None  # An element would no longer equal the maximum that was found for it.
    is_matrix = sum(size > 1 for size in tensor.shape) > 1
    return DTYPES[choice] if DTYPES[choice].bits >= 16 or (by_pattern and is_matrix) else bf16


def _compares(kernel: Kernel) -> bool:
    tests = (op for op in tile.find(kernel, tile.MapOp) if FUNCTIONS[op.function.data].gives_truth)
    return any(tile.dtype_of(op.arguments[0]).is_float for op in tests)


def _can_share_exponents(variable: Variable, uses: Uses, machine: Machine) -> bool:
    """Whether every access leaves each group of neighbours whole."""
    if machine.is_native:
        return variable.role is Role.WEIGHT or variable.tensor.shape[-1] % EXPONENT_GROUP == 0
    for launch, own in uses:
        seen = as_seen(Storage.of(variable.tensor), launch, own, machine)
        transfers = Problem(launch.kernel, machine, Options(), given_storage={own: seen}).transfers
        for op in _sites([(launch, own)]):
            access = op.access.data
            if access.layout[-1] == UNIT or access.combine or (access.valid != TRUE and access.fill != 0):
                return False
            if not transfers.keeps_groups(access, isinstance(op, tile.StoreOp)):
                return False
    return True


def rounded(values: Array, dtype: DType) -> Array:
    """What is too large for a float without infinities becomes its largest."""
    saturates = not dtype.has_infinity and not isinstance(dtype, BlockFloat)
    wide = values.astype(np.float32, copy=False)
    return dtype.round(np.clip(wide, -dtype.range[1], dtype.range[1]) if saturates else wide)


@dataclass(frozen=True, eq=False)
class _Rounded:
    source: Callable[[], Array]
    shape: tuple[int, ...]
    dtype: DType
    held: DType

    def __call__(self) -> Array:
        values = self.source()
        if not values.any():  # A cache then takes no memory until it is written.
            return np.zeros(self.shape, self.held.numpy)
        return rounded(values.reshape(self.shape), self.dtype).astype(self.held.numpy)


class _RoundedState(_Rounded):
    def __call__(self) -> Array:
        return self._lasting

    @cached_property
    def _lasting(self) -> Array:
        return super().__call__()


def _retyped_variable(variable: Variable, dtype: DType, held: DType) -> Variable:
    kind = _RoundedState if variable.role is Role.STATE else _Rounded
    value = variable.value and kind(variable.value, variable.tensor.shape, dtype, held)
    return replace(variable, tensor=Tensor(variable.tensor.sizes, held), value=value)


def _retyped_kernel(kernel: Kernel, types: Mapping[str, DType]) -> Kernel:
    kernel, signature = kernel.clone(), kernel.signature.data
    tensors = tuple(each._replace(dtype=types.get(each.name, each.dtype)) for each in signature.tensors)
    kernel.signature = SignatureAttr(replace(signature, tensors=tensors))
    for load in tile.find(kernel, tile.LoadOp):
        if dtype := types.get(load.access.data.tensor):
            retype(load.result, tile.axes_of(load.result), dtype)
    return kernel


@cache
def _rounding_kernel(size: int, dtype: DType) -> Kernel:
    """In place. Each element becomes a whole number of the steps that its exponent, or its group's, gives."""
    is_grouped, block = isinstance(dtype, BlockFloat), Block()
    shape = (size // EXPONENT_GROUP, EXPONENT_GROUP) if is_grouped else (size,)
    axes = tuple(map(Axis, "mn", shape))

    def made(op: tile.ValueOp) -> SSAValue:
        block.add_op(op)
        return op.result

    def f(function: str, *operands: SSAValue | float, kind: DType = f32) -> SSAValue:
        values = [x if isinstance(x, SSAValue) else made(tile.ConstantOp(x, f32)) for x in operands]
        return made(tile.MapOp(function, values, kind))

    access = Access("x", tuple(var(axis.name) for axis in axes))
    x = made(tile.LoadOp(access, bf16))
    top = made(tile.ReduceOp("max", f("abs", x), "n", f32)) if is_grouped else f("abs", x)
    # The values have 8 bits. So a nudge lifts the logarithm of a power of two clear of it, and rounding gives one back.
    nudged = f("mul", f("max", top, 2.0**-100 if is_grouped else dtype.range[0]), 1 + 2**-10)
    exponent = f("floor", f("mul", f("log", nudged), 1 / math.log(2)))
    step = f("mul", f("exp", f("mul", exponent, math.log(2)), kind=bf16), 2.0 ** (1 - dtype.significand))
    most = f("mul", step, 2**dtype.significand - 1) if is_grouped else made(tile.ConstantOp(dtype.range[1], f32))
    nearest = f("mul", f("rint", f("div", x, step)), step)
    block.add_op(tile.StoreOp(f("max", f("min", nearest, most), f("neg", most)), access))
    return Kernel("round", Signature((Parameter("x", shape, bf16),), axes, ("m",)), block)
