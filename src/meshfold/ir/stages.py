"""Writes a Module's like layers as a pipeline, whose stages are then one more axis that chips can split.

    y = f(g(x))      =>      [a0, _ ] = [g, f]([x0, _ ])
                             [a1, y0] = [g, f]([x1, a0])
                             [_,  y1] = [g, f]([_,  a1])

The stages' weights are stacked, and one launch does the same step of every stage, each on another microbatch. Between
two ticks, what the stages hand on moves up by one. This is the pipeline of GSPMD (Xu and others, 2021).
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array, Tensor
from meshfold.errors import verifying
from meshfold.ir import tile
from meshfold.ir.copying import EACH, copy_kernel
from meshfold.ir.expr import Expr, expr, lookup, var
from meshfold.ir.module import Launch, Module, Role, Variable
from meshfold.ir.parts import Indivisible, by_need_of_inputs, in_parts
from meshfold.ir.simplify import widen_types
from meshfold.ir.tile import Axis, Kernel, SignatureAttr
from meshfold.ir.verify import verify_kernel

STAGE = "pipeline"
"""The axis."""


class _Layers(NamedTuple):
    """A stretch of one microbatch's launches, which falls into like stages. Tensors go by the first stage's names."""

    start: int
    length: int
    """Of a stage."""
    names: Mapping[str, tuple[str, ...]]
    """What each stage has in a tensor's place."""
    handed_on: Mapping[str, str]
    """For each tensor that a stage is given, the one that it gives the next."""


def pipelined(module: Module, stages: int, microbatches: int) -> Module:
    """Raises Indivisible if the batch cannot be cut so, or the Module has no like layers."""
    parted = in_parts(module, microbatches)
    once, repeated, _ = by_need_of_inputs(module)
    starts = (len(once) + part * len(repeated) for part in range(microbatches))
    runs = [parted.launches[start : start + len(repeated)] for start in starts]
    layers = next(_like_layers(parted, runs, stages), None)
    if not layers or any(not launch.labels for launch in repeated):
        raise Indivisible(
            microbatches,
            f"apart from those that read an input or write a result, {module.name} has no {stages} like stretches "
            "of layers in a row, each of which feeds only the next",
        )
    return _Pipeline(parted, runs, layers, stages).write(once)


def _like_layers(module: Module, runs: Sequence[Sequence[Launch]], stages: int) -> Iterator[_Layers]:
    """The longest first. A launch that reads an input, or writes an output, differs from one microbatch to the next."""
    launches = runs[0]
    # Such a launch is like no other.
    kinds = [
        first.kernel if first.kernel is last.kernel else object()
        for first, last in zip(launches, runs[-1], strict=True)
    ]
    for length in range(len(launches) // stages, 0, -1):
        for start in range(len(launches) - length * stages + 1):
            end = start + length * stages
            is_periodic = kinds[start : end - length] == kinds[start + length : end]
            if is_periodic and (layers := _wired_alike(module, runs, start, length, stages)):
                yield layers


def _wired_alike(
    module: Module, runs: Sequence[Sequence[Launch]], start: int, length: int, stages: int
) -> _Layers | None:
    launches, end = runs[0], start + length * stages
    names: dict[str, tuple[str, ...]] = {}
    per_batch = set[str]()
    for number in range(start, start + length):
        for own, name in launches[number].bound.items():
            by_stage = tuple(launch.bound[own] for launch in launches[number:end:length])
            if names.setdefault(name, by_stage) != by_stage:
                return None
            if runs[-1][number].bound[own] != name:
                per_batch.add(name)
    written = {name for launch in launches[start : start + length] for name in launch.written}
    # What no stage changes, such as a mask, goes along with its microbatch.
    unchanged = {name for name in per_batch if len(set(names[name])) == 1}
    # Each stage but the first is given what the stage before it has under the giver's name.
    givers = {names[name][:-1]: name for name in (*sorted(written), *sorted(unchanged))}
    handed_on = {name: givers.get(names[name][1:], "") for name in sorted(per_batch - written)}
    if not all(handed_on.values()) or not written <= per_batch:
        return None

    lasting = [names[name] for name in names.keys() - per_batch if len(set(names[name])) > 1]
    are_weights = all(module.variables[name].role is Role.WEIGHT for each in lasting for name in each)
    are_alike = all(len({module.variables[name].tensor for name in each}) == 1 for each in names.values())
    earlier = {name for each in written for name in names[each][:-1]}
    is_skipped = any(name in earlier for launch in launches[end:] for name in launch.bound.values())
    is_shared = any(name in written for launch in launches[:start] for name in launch.bound.values())
    is_pipeline = are_weights and are_alike and not is_skipped and not is_shared
    return _Layers(start, length, names, handed_on) if is_pipeline else None


class _Pipeline:
    def __init__(self, module: Module, runs: Sequence[Sequence[Launch]], layers: _Layers, stages: int) -> None:
        self.module, self.runs, self.layers, self.stages = module, runs, layers, stages
        self.body = runs[0][layers.start : layers.start + layers.length]
        self.written = {name for launch in self.body for name in launch.written}
        self.variables = dict(module.variables)
        self.launches: list[Launch] = []
        self._staged = cache(_with_stages)

    def write(self, once: Sequence[Launch]) -> Module:
        layers, stages, last = self.layers, self.stages, len(self.runs) - 1
        weights = {
            name: self._stacked_weight(name, each)
            for name, each in layers.names.items()
            if self.variables[name].role is Role.WEIGHT and len(set(each)) > 1
        }
        self.launches += once
        before: dict[str, str] = {}
        for tick in range(last + stages):
            if tick <= last:
                self.launches += self.runs[tick][: layers.start]
            now = {name: self._stack(name, tick) for name in sorted({*layers.handed_on, *self.written})}
            for name, giver in layers.handed_on.items():
                self._hand_on(self._of_microbatch(name, min(tick, last)), before.get(giver), now[name])
            for launch in self.body:
                self._on_all_stages(launch, weights | now)
            done = tick - stages + 1
            if done >= 0:
                self._finish(done, now)
            before = now
        used = {name for launch in self.launches for name in launch.bound.values()}
        used.update(self.module.parameters, (view.name for view in self.module.results))
        variables = {name: variable for name, variable in self.variables.items() if name in used}
        return replace(self.module, variables=variables, launches=self.launches)

    def _on_all_stages(self, launch: Launch, stacks: Mapping[str, str]) -> None:
        stacked = {own: stacks[name] for own, name in launch.bound.items() if name in stacks}
        kernel = self._staged(launch.kernel, frozenset(stacked), self.stages)
        self.launches.append(replace(launch, kernel=kernel, bound={**launch.bound, **stacked}))

    def _hand_on(self, fresh: str, earlier: str | None, stack: str) -> None:
        """At first every stage takes the first microbatch, so that none computes on nothing."""
        tensor, stages = self.variables[fresh].tensor, self.stages
        self._copy(copy_kernel(tensor, 1 if earlier else stages, target=(stages, EACH)), fresh, stack)
        if earlier:
            self._copy(copy_kernel(tensor, stages - 1, (stages, EACH), (stages, EACH + 1)), earlier, stack)

    def _finish(self, microbatch: int, stacks: Mapping[str, str]) -> None:
        rest = self.runs[microbatch][self.layers.start + self.layers.length * self.stages :]
        needed = {name for launch in rest for name in launch.bound.values()}
        for name in sorted(self.written):
            result = self._of_microbatch(self.layers.names[name][-1], microbatch)
            if result in needed:
                kernel = copy_kernel(self.variables[name].tensor, source=(self.stages, expr(self.stages - 1)))
                self._copy(kernel, stacks[name], result)
        self.launches += rest

    def _of_microbatch(self, name: str, microbatch: int) -> str:
        """What stands for one of the first microbatch's tensors."""
        pairs = zip(self.runs[0], self.runs[microbatch], strict=True)
        return next(other.bound[own] for first, other in pairs for own, each in first.bound.items() if each == name)

    def _copy(self, kernel: Kernel, source: str, target: str) -> None:
        self.launches.append(Launch(kernel, {"x": source, "y": target}, labels=("between stages",)))

    def _stack(self, name: str, tick: int) -> str:
        variable = self.variables[name]
        is_whole = variable.is_written_whole or name not in self.written
        return self._added(f"{name}_tick{tick}", replace(variable, is_written_whole=is_whole))

    def _stacked_weight(self, name: str, by_stage: Sequence[str]) -> str:
        values = list(filter(None, (self.variables[each].value for each in by_stage)))
        value = _Stacked(values) if len(values) == self.stages else None
        return self._added(f"{name}_stages", replace(self.variables[name], value=value))

    def _added(self, name: str, variable: Variable) -> str:
        while name in self.variables:
            name += "_"
        stacked = Tensor((self.stages, *variable.tensor.shape), variable.tensor.dtype)
        self.variables[name] = replace(variable, tensor=stacked)
        return name


@dataclass(frozen=True, eq=False)
class _Stacked:
    values: Sequence[Callable[[], Array]]

    def __call__(self) -> Array:
        return np.stack([value().reshape(-1) for value in self.values])


def _with_stages(kernel: Kernel, stacked: Collection[str], stages: int) -> Kernel:
    staged, signature, stage = kernel.clone(), kernel.signature.data, var(STAGE)

    def own_table(table: str, offset: Expr) -> Expr:
        return lookup(table, offset + stage * kernel.tensors[table].size if table in stacked else offset)

    tile.rewrite(
        staged,
        lambda value: value.with_lookups(own_table),
        lambda access: replace(access, index=(stage, *access.index)) if access.tensor in stacked else access,
    )
    widen_types(staged.body.block)
    tensors = tuple(x._replace(shape=(stages, *x.shape)) if x.name in stacked else x for x in signature.tensors)
    axes, grid = (Axis(STAGE, stages, block=1), *signature.axes), (STAGE, *signature.grid)
    staged.signature = SignatureAttr(replace(signature, tensors=tensors, axes=axes, grid=grid))
    with verifying("making stages"):
        verify_kernel(staged)
    return staged
