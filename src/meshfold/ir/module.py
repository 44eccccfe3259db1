"""The Module: what happens between launches. Every front end makes one.

It names the tensors that a source takes, owns and makes, and lists the launches that bind them to kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array, Tensor
from meshfold.errors import Error, unknown
from meshfold.ir.expr import TRUE, Expr, dim, expr
from meshfold.ir.lengths import Lengths, Size, dims_of, in_words
from meshfold.ir.ranges import simplify
from meshfold.ir.sharding import Collective, Share
from meshfold.ir.storage import Strides
from meshfold.ir.tile import Kernel
from meshfold.support.forking import cached_property


class Role(Enum):
    INPUT = "the caller passes it, and a launch may write it"
    WEIGHT = "the Module owns it, and it never changes"
    STATE = "it outlives a call, and may change between calls"
    TEMPORARY = "it passes from one launch to others. Any element that none writes is zero"
    OUTPUT = "it is made as a temporary is, and returned"


@dataclass(frozen=True)
class Variable:
    tensor: Tensor
    role: Role
    value: Callable[[], Array] | None = None
    """Gives the present contents of a weight or of state. Planning never asks, so they may be absent."""
    layout: str = ""
    """Where the source itself says that it lives, in the words of `--layout`."""
    is_written_whole: bool = False
    """Whether its source promises that launches write all of it, so that it need not start as zeros."""
    source_name: str = ""
    """What the source calls it, if that is something else. Patterns of storage types match this."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    bound: Mapping[str, str]
    """The variable for each of the kernel's tensors, which may see it in another shape."""
    variants: tuple[Kernel, ...] = ()
    """Kernels with other fixed blocks, which the source says give the same result."""
    labels: tuple[str, ...] = ()
    """The operators of a model that it carries out, its own first."""
    views: Mapping[str, Strides] = field(default_factory=dict)
    """For those of the kernel's tensors that are slices or transposes of their variables."""
    when: Expr = TRUE
    """The lengths for which it is made. Launches that follow each other share out the range of one."""
    entry: str = ""
    beside: int = 0
    """It starts with the launch so many before it."""

    @property
    def written(self) -> set[str]:
        return {self.bound[own] for own in self.kernel.outputs}

    def is_made_at(self, lengths: Lengths) -> bool:
        """A length that is left out is at its maximum."""
        return bool(self.when.with_dims(lengths).at({}))

    def seen(self, own: str, whole: Array) -> Array:
        """One of the kernel's tensors, from the whole of its variable."""
        shape, view = self.kernel.tensors[own].shape, self.views.get(own)
        if not view:
            return whole.reshape(shape)
        strides = [step * whole.itemsize for step in view.steps]
        raw = np.ascontiguousarray(whole).view(np.uint8)
        return np.ndarray(shape, whole.dtype, buffer=raw, offset=view.start * whole.itemsize, strides=strides)

    @staticmethod
    def by_name(kernel: Kernel) -> "Launch":
        """For a kernel whose tensors have the names of their variables."""
        return Launch(kernel, {name: name for name in kernel.tensors})


class View(NamedTuple):
    """All the elements of a variable, in row-major order, in some shape."""

    name: str
    shape: tuple[Size, ...]


class Entry(NamedTuple):
    """One of several functions that share a Module's weights and state."""

    parameters: tuple[str, ...]
    returned: list[View]


class Lifetime(NamedTuple):
    """The numbers of the first and the last launch that need a variable."""

    first: int
    last: int


@dataclass(frozen=True)
class Module:
    name: str
    parameters: Mapping[str, Any]
    """In the order of the source's signature: a Tensor for each input, and the value of anything else."""
    variables: Mapping[str, Variable]
    launches: Sequence[Launch]
    returned: View | list[View] | None = None
    is_hosted: bool = False
    """Whether the source's own code runs between the launches, where it may read or change any variable."""
    examples: Mapping[str, Array] = field(default_factory=dict)
    """Inputs as they were when the source was compiled, and typical temporaries. Lookups are timed on them."""
    assumed: tuple[str, ...] = ()
    """The examples whose values decided a shape, and so must be the same in every call."""
    addresses: Mapping[str, Expr] = field(default_factory=dict)
    """Where the source itself says a variable starts, in elements, as an expression of its parameters."""
    conditions: tuple[Expr, ...] = ()
    """What its source took for granted of the run-time lengths."""
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """If there are several. The parameters, the launches and the results are then those of all."""
    whole: "Module | None" = None
    """If this is what every chip of a mesh runs, on shards of its own: the Module that they run together."""
    shares: Mapping[str, Share] = field(default_factory=dict)
    """For the variables that are shards of the whole's."""
    collectives: Sequence[Collective] = ()

    @property
    def interface(self) -> "Module":
        """The Module as its caller knows it."""
        return self.whole or self

    def entry(self, name: str) -> "Module":
        """One entry point, as a Module of its own."""
        own = self.entries[name]
        launches = [launch for launch in self.launches if launch.entry == name]
        collectives = [each for each in self.collectives if each.entry == name]
        used = {*own.parameters, *(view.name for view in own.returned)}
        used.update(variable for launch in launches for variable in launch.bound.values())
        used.update(end for each in collectives for end in (each.source, each.result))
        entered = replace(
            self,
            name=name,
            parameters={key: self.parameters[key] for key in own.parameters},
            variables={key: variable for key, variable in self.variables.items() if key in used},
            launches=launches,
            returned=own.returned,
            conditions=(),
            entries={},
            whole=self.whole and self.whole.entry(name),
            collectives=collectives,
        )
        return replace(entered, conditions=tuple(x for x in self.conditions if x.dims.keys() <= entered.dims.keys()))

    @cached_property
    def dims(self) -> dict[str, int]:
        """The lengths that each call chooses, with their maxima."""
        found = dims_of(size for tensor in self.tensors.values() for size in tensor.sizes)
        for launch in self.launches:
            found |= {name: max(most, found.get(name, 0)) for name, most in launch.kernel.dims.items()}
        return found

    @cached_property
    def requirements(self) -> list[Expr]:
        """All that a call's lengths must satisfy within their ranges. No axis may be empty."""
        whole = {name: dim(name, most) for name, most in self.dims.items()}
        axes = (length.with_dims(whole) > 0 for launch in self.launches for length in launch.kernel.lengths.values())
        return [test for test in dict.fromkeys([*self.conditions, *axes]) if simplify(test, {}) != TRUE]

    @cached_property
    def sources_of_lengths(self) -> dict[str, tuple[str, int]]:
        """For each length, the first parameter and dimension that has it."""
        found: dict[str, tuple[str, int]] = {}
        for key, tensor in self.parameters.items():
            for dimension, size in enumerate(tensor.sizes if isinstance(tensor, Tensor) else ()):
                call = expr(size).call
                if call and call.dim:
                    found.setdefault(call.dim, (key, dimension))
        return found

    def allows(self, lengths: Lengths) -> bool:
        return all(test.with_dims(lengths).at({}) for test in self.requirements)

    def check_lengths(self, lengths: Lengths) -> None:
        for name, length in lengths.items():
            if name not in self.dims:
                raise unknown("length", name, self.dims, self.name)
            if not isinstance(length, Integral) or not 1 <= length <= self.dims[name]:
                remedy = "Compile it with a larger maximum." if isinstance(length, Integral) and length > 0 else ""
                raise Error(f"{name} is {length!r}, and {self.name} takes 1 to {self.dims[name]:,}. {remedy}".strip())
        for test in self.requirements:
            if not test.with_dims(lengths).at({}):
                given = " and ".join(f"{name} is {lengths.get(name, self.dims[name])}" for name in test.dims)
                raise Error(f"{given}, and {self.name} needs {in_words(test)}. Compile it for these very shapes.")

    def having(self, *roles: Role) -> dict[str, Tensor]:
        return {name: variable.tensor for name, variable in self.variables.items() if variable.role in roles}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.having(*Role)

    @property
    def made(self) -> dict[str, Tensor]:
        """The variables that each call makes afresh."""
        return self.having(Role.TEMPORARY, Role.OUTPUT)

    @property
    def arguments(self) -> dict[str, Any]:
        """What emitted code takes: the parameters, then what the Module owns."""
        return {**self.parameters, **self.having(Role.WEIGHT, Role.STATE)}

    @property
    def results(self) -> list[View]:
        return [self.returned] if isinstance(self.returned, View) else self.returned or []

    def with_results(self, changed: Callable[[View], View]) -> "Module":
        returned = self.returned
        return replace(
            self,
            returned=changed(returned) if isinstance(returned, View) else returned and list(map(changed, returned)),
            entries={key: Entry(x.parameters, list(map(changed, x.returned))) for key, x in self.entries.items()},
        )

    @property
    def written(self) -> list[str]:
        return list(dict.fromkeys(launch.bound[name] for launch in self.launches for name in launch.kernel.outputs))

    def names_of(self, launch: Launch) -> list[str]:
        """What a pattern may know it by: its weights, its operators and its kernel."""
        variables = map(self.variables.__getitem__, launch.bound.values())
        owned = (variable.source_name for variable in variables if variable.role in (Role.WEIGHT, Role.STATE))
        return [*owned, *launch.labels, launch.kernel.title.data]

    def require_values(self, verb: str) -> None:
        if not all(self.variables[name].value for name in self.having(Role.WEIGHT, Role.STATE)):
            raise Error(
                f"{self.name}'s weights are on the meta device, and have no values, so it cannot be {verb}. "
                "Load them, and compile it again."
            )

    @property
    def groups(self) -> dict[int, list[int]]:
        """The numbers of the launches that start together, by the first of them."""
        groups: dict[int, list[int]] = {}
        for number, launch in enumerate(self.launches):
            groups.setdefault(number - launch.beside, []).append(number)
        return groups

    @cached_property
    def collectives_after(self) -> dict[int, list[Collective]]:
        """By the last launch that writes what they move. An input's come before the first launch of their entry."""
        ready = {name: number for number, launch in enumerate(self.launches) for name in launch.written}
        starts: dict[str, int] = {}
        for number, launch in enumerate(self.launches):
            starts.setdefault(launch.entry, number - 1)
        found: dict[int, list[Collective]] = {}
        for each in self.collectives:
            ready[each.result] = ready.get(each.source, starts.get(each.entry, -1))
            found.setdefault(ready[each.result], []).append(each)
        return found

    @cached_property
    def exchanged(self) -> dict[str, int]:
        """The variables that collectives read or write, each with the launch that those follow."""
        found = {}
        for number, collectives in self.collectives_after.items():
            for each in collectives:
                found[each.source] = found[each.result] = number
        return found

    def awaited_by(self, launch: Launch) -> list[int]:
        """The launches that must have ended, and then their collectives, before this one starts."""
        received = (name for name in launch.bound.values() if name in self._received)
        return [self.exchanged[name] for name in received]

    @cached_property
    def _received(self) -> set[str]:
        return {each.result for each in self.collectives}

    @property
    def lifetimes(self) -> dict[str, Lifetime]:
        """Of the variables that some launch or collective uses. Only a temporary is ever let go."""
        uses: dict[str, list[int]] = {}
        for number, launch in enumerate(self.launches):
            for name in launch.bound.values():
                uses.setdefault(name, []).extend([number - launch.beside, number])
        for name, number in self.exchanged.items():
            uses.setdefault(name, []).append(max(number, 0))
        end, found = len(self.launches) - 1, {}
        for name, numbers in uses.items():
            role = self.variables[name].role
            first = min(numbers) if role in (Role.TEMPORARY, Role.OUTPUT) else 0
            found[name] = Lifetime(first, max(numbers) if role is Role.TEMPORARY else end)
        return found


def variables_for(given: Mapping[str, Any], made: Mapping[str, Tensor], results: Sequence[View]) -> dict[str, Variable]:
    """For a source that owns nothing: the tensors among its arguments, then those that it makes."""
    returned = {view.name for view in results}
    inputs = {name: Variable(value, Role.INPUT) for name, value in given.items() if isinstance(value, Tensor)}
    return inputs | {
        name: Variable(tensor, Role.OUTPUT if name in returned else Role.TEMPORARY) for name, tensor in made.items()
    }
