"""Planned kernels as object code in this process, and lists of them bound to arrays."""

import ctypes
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from meshfold.backends.cpu.module import Needs, build_module
from meshfold.backends.cpu.pool import STEP_WORDS, address_of, shared_pool
from meshfold.backends.cpu.rebasing import rebase
from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.lengths import Lengths, varies
from meshfold.machine.host import lacking
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.support import jit
from meshfold.support.forking import cached_property
from meshfold.support.slabs import aligned_bytes


def _is_dense(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


@dataclass(frozen=True)
class ObjectCode:
    code: bytes
    needs: Needs

    @staticmethod
    def build(problem: Problem, plan: Plan) -> "ObjectCode":
        text, needs = build_module(problem, plan)
        processor = problem.machine.processor
        return ObjectCode(jit.object_code(text, processor.triple, processor.model, processor.features), needs)

    def to_bytes(self) -> bytes:
        return json.dumps(astuple(self.needs)).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(content: bytes) -> "ObjectCode":
        header, _, code = content.partition(b"\n")
        instances, workspace_bytes, packed, *others = json.loads(header)
        return ObjectCode(code, Needs(instances, workspace_bytes, tuple(packed), *others))


class Executable:
    def __init__(self, problem: Problem, compiled: ObjectCode, skipped_bytes: tuple[int, ...]) -> None:
        """The code is that of the problem once it is rebased, which skips so many bytes of each tensor."""
        self.problem, self.compiled, self.skipped_bytes = problem, compiled, skipped_bytes
        self.needs = compiled.needs
        self.lengths = problem.kernel.dims
        """The values that a run passes for its run-time lengths."""

    def at(self, problem: Problem, lengths: Lengths) -> "Executable":
        """The same code, for a problem in which the lengths are these numbers."""
        bound = Executable(problem, self.compiled, self.skipped_bytes)
        vars(bound).update(lengths={name: lengths[name] for name in self.lengths}, loaded=self.loaded)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        """The code is loaded again on first use."""
        return Executable, (self.problem, self.compiled, self.skipped_bytes)

    @staticmethod
    def of(
        problem: Problem, plan: Plan, build: Callable[[Problem, Plan], ObjectCode] = ObjectCode.build
    ) -> "Executable":
        rebased, skipped_bytes = rebase(problem)
        return Executable(problem, build(rebased, plan), skipped_bytes)

    @cached_property
    def loaded(self) -> jit.Loaded:
        machine = self.problem.machine
        if missing := lacking(machine.processor.triple, machine.processor.features):
            raise Error(f"{machine.name} needs {', '.join(missing)}, which this computer lacks. Use the target cpu.")
        return jit.Loaded(self.compiled.code, ["kernel", "pack"])

    @cached_property
    def outputs(self) -> list[str]:
        return self.problem.kernel.outputs

    def run(self, tensors: Mapping[str, Array]) -> None:
        """Runs once on arrays of any strides. Those that are not dense are copied."""
        laid = {name: self._laid_out(name, array) for name, array in tensors.items()}
        Schedule([(self, {name: whole for name, (whole, _) in laid.items()})]).run()
        for name in self.outputs:
            _, elements = laid[name]
            if elements is not tensors[name]:
                tensors[name][...] = elements

    def _laid_out(self, name: str, array: Array) -> tuple[Array, Array]:
        """The memory that the code takes, and the array's elements in it. For a slice, that is all of its variable."""
        storage = self.problem.transfers.storage.get(name)
        if not storage or not storage.view:
            dense = array if _is_dense(array) else array.copy()
            return dense, dense
        start, steps = storage.view.start, storage.view.steps
        reach = sum((size - 1) * step for size, step in zip(array.shape, steps, strict=True))
        whole, strides = np.empty(start + reach + 1, array.dtype), [step * array.itemsize for step in steps]
        elements = np.ndarray(array.shape, array.dtype, whole.view(np.uint8), start * array.itemsize, strides)
        elements[...] = array
        return whole, elements

    def check(self, tensors: Mapping[str, Array]) -> None:
        title = self.problem.kernel.title.data
        for name, tensor in self.problem.tensors.items():
            array = tensors[name]
            is_slice = self.problem.transfers.storage[name].view is not None
            fits = is_slice or (array.size >= tensor.size if varies(tensor.sizes) else array.size == tensor.size)
            if not fits or array.dtype != tensor.dtype.numpy:
                raise Error(
                    f"{title} was compiled for {name} as {tensor}, and is given {array.shape} of {array.dtype}."
                )
            if not _is_dense(array):
                raise Error(f"{title}: {name} has the strides {array.strides}. Pass a contiguous copy.")
        for name in self.outputs:
            shared = (other for other in self.problem.tensors if np.may_share_memory(tensors[other], tensors[name]))
            if not tensors[name].flags.writeable or set(shared) - {name}:
                raise Error(f"{title} writes {name}, which is read-only or overlaps another tensor. Pass a copy.")

    def fault(self, number: int) -> Error:
        named = list(self.problem.accesses.values())[number - 1]
        tensor = named.access.tensor
        return tile.refuse(
            named.sites[0], f"an index is outside {tensor}, which is {self.problem.tensors[tensor]}. Mask the access."
        )


class Schedule:
    """Launches that are bound to their arrays once, and then run in order by one native call.

    An operand that a plan packs `once` is packed here, so later changes to it are not seen.
    """

    def __init__(self, launches: Iterable[tuple[Executable, Mapping[str, Array]]]) -> None:
        self.executables: list[Executable] = []
        self.tables: list[ctypes.Array[ctypes.c_void_p]] = []
        """For each launch, the addresses of its kernel's tensors, in order."""
        self._arrays: list[Array] = []
        self._lengths: dict[tuple[tuple[str, int], ...], Array] = {}
        for executable, tensors in launches:
            executable.check(tensors)
            arrays = [*(tensors[name] for name in executable.problem.tensors), *self._own_arrays(executable)]
            self.executables.append(executable)
            self.tables.append((ctypes.c_void_p * len(arrays))(*map(address_of, arrays)))
            self._arrays += arrays
            for slot, name in enumerate(executable.problem.tensors):
                self.bind(len(self.tables) - 1, slot, tensors[name])
        self.pool = shared_pool()
        self._threads = max((each.needs.threads for each in self.executables), default=1)
        self._workspace_bytes = max((each.needs.workspace_bytes for each in self.executables), default=0)
        self._kernels = self._steps("kernel")
        self._address = ctypes.addressof(self._kernels)
        if any(each.needs.packed for each in self.executables):
            packs = self._steps("pack")
            with self.pool.lock:
                self.pool.run(ctypes.addressof(packs), len(self.executables), self._threads, 0)

    def _own_arrays(self, executable: Executable) -> Iterator[Array]:
        """What follows the tensors in a launch's table. Launches with the same lengths share their array of those."""
        needs, lengths = executable.needs, executable.lengths
        yield from map(aligned_bytes, needs.packed)
        if needs.shared_bytes:
            yield aligned_bytes(needs.shared_bytes)
        if lengths:
            yield self._lengths.setdefault(tuple(lengths.items()), np.array([*lengths.values()], np.int64))

    def bind(self, launch: int, slot: int, array: Array) -> None:
        """Gives a launch another array for one of its tensors. The caller keeps that alive."""
        self.tables[launch][slot] = address_of(array) + self.executables[launch].skipped_bytes[slot]

    def choose(self, lengths: Lengths) -> None:
        """Sets the run-time lengths of all the launches."""
        for longest, array in self._lengths.items():
            array[:] = [lengths[name] for name, _ in longest]

    def _steps(self, function: str) -> "ctypes.Array[ctypes.c_uint64]":
        words = []
        for executable, table in zip(self.executables, self.tables, strict=True):
            words += [executable.loaded.addresses[function], ctypes.addressof(table), executable.needs.instances]
        return (ctypes.c_uint64 * len(words))(*words)

    def run(self) -> None:
        with self.pool.lock:
            self.run_locked()

    def run_packing_each(self) -> None:
        """For operands that are packed `once` and yet change: each launch's are packed again just before it."""
        packs, step_bytes = self._steps("pack"), STEP_WORDS * 8
        with self.pool.lock:
            for number, executable in enumerate(self.executables):
                for steps in (ctypes.addressof(packs), self._address):
                    if fault := self.pool.run(steps + number * step_bytes, 1, self._threads, self._workspace_bytes):
                        raise executable.fault(fault[1])

    def run_locked(self) -> None:
        """For a caller that holds the pool's lock, so as to change `tables` first."""
        if fault := self.pool.run(self._address, len(self.executables), self._threads, self._workspace_bytes):
            raise self.executables[fault[0]].fault(fault[1])
