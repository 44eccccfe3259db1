"""Gives a Module's own tensors the storage types that the user asks for.

Arithmetic stays as wide as it was, so a tensor is rounded where it is stored and widened where it is used. A role's
type goes to the tensors that products read, which is where it saves time, and the role's others get bf16.
A processor lacks the narrowest floats. It holds their values in bf16, and rounds them by a launch of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DTYPES, EXPONENT_GROUP, Array, BlockFloat, DType, Tensor, bf16
from meshfold.ir import tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE
from meshfold.ir.flow import Options
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.module import Launch, Module, Role, Variable
from meshfold.ir.simplify import retype
from meshfold.ir.storage import Storage
from meshfold.ir.tile import Kernel, SignatureAttr
from meshfold.machine.machine import Machine
from meshfold.plan.memory import as_seen
from meshfold.plan.precision import INTEGERS, ROLES, Precision, check_patterns
from meshfold.plan.problem import Problem
from meshfold.search.rounding import rounding_kernel
from meshfold.support.forking import cached_property


class Use(NamedTuple):
    launch: Launch
    own: str
    """The kernel's name for the variable."""

    @property
    def sites(self) -> list[tile.LoadOp | tile.StoreOp]:
        return [op for op in self.launch.kernel.accesses if op.access.data.tensor == self.own]


Uses = list[Use]


def narrowed(module: Module, machine: Machine, precision: Precision, owns_state: bool = True) -> Module:
    types = _new_types(module, machine, precision, owns_state)
    if not types:
        return module
    held = {name: bf16 if machine.is_native and dtype.bits < 16 else dtype for name, dtype in types.items()}
    variables = {name: _retyped_variable(module.variables[name], types[name], held[name]) for name in types}
    retyped = cache(lambda kernel, changes: _retyped_kernel(kernel, dict(changes)))  # Like launches keep one kernel.
    launches = []
    for launch in module.launches:
        changes = tuple((own, held[name]) for own, name in launch.bound.items() if name in held)
        launches.append(replace(launch, kernel=retyped(launch.kernel, changes)) if changes else launch)
        for name in (launch.bound[own] for own in launch.kernel.outputs):
            if name in types and types[name] is not held[name]:
                kernel = rounding_kernel(variables[name].tensor.size, types[name])
                launches.append(replace(launch, kernel=kernel, bound={"x": name}, labels=(f"round to {types[name]}",)))
    return replace(module, variables={**module.variables, **variables}, launches=launches)


def _new_types(module: Module, machine: Machine, precision: Precision, owns_state: bool) -> dict[str, DType]:
    """For the variables whose type changes."""
    own = {name: variable for name, variable in module.variables.items() if variable.role in ROLES.values()}
    check_patterns("storage", precision.patterns, [*(variable.source_name for variable in own.values()), *own])
    uses, types = uses_in(module), {}
    for name, variable in own.items():
        dtype = variable.tensor.dtype
        if owns_state or variable.role is not Role.STATE:
            dtype = _wanted(name, variable, uses[name], precision) or dtype
        if isinstance(dtype, BlockFloat) and not _can_share_exponents(variable, uses[name], machine):
            dtype = bf16
        if dtype is not variable.tensor.dtype:
            types[name] = dtype
    return types


def uses_in(module: Module) -> Mapping[str, Uses]:
    uses: defaultdict[str, Uses] = defaultdict(list)
    for launch in module.launches:
        for own, name in launch.bound.items():
            uses[name].append(Use(launch, own))
    return uses


def is_multiplied(uses: Uses) -> bool:
    def reaches_product(value: SSAValue) -> bool:
        users = [(use.operation, use.index) for use in value.uses]
        copies = (op for op, _ in users if isinstance(op, tile.MapOp) and op.function.data == "copy")
        is_operand = any(isinstance(op, tile.DotOp) and side < 2 for op, side in users)
        return is_operand or any(reaches_product(op.result) for op in copies)

    return any(reaches_product(op.result) for use in uses for op in use.sites if isinstance(op, tile.LoadOp))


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
    for use in uses:
        launch, own = use
        seen = as_seen(Storage.of(variable.tensor), launch, own, machine)
        transfers = Problem(launch.kernel, machine, Options(), given_storage={own: seen}).transfers
        for op in use.sites:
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
    """Calls change it, so it is always the same array."""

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
