"""A Compiled: what can be done with a source once it is planned."""

import html
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshfold.backends.output import write_files
from meshfold.backends.request import Item, Request, Version, Wiring
from meshfold.dtypes import Array, BlockFloat, Tensor
from meshfold.errors import Error, unknown
from meshfold.files import write_atomically
from meshfold.forking import cached_property
from meshfold.frontends.dsl.function import KernelFunction
from meshfold.frontends.launching import as_array, describe, is_tensor
from meshfold.ir.tile import Kernel
from meshfold.lowering.pipeline import lower
from meshfold.plan import file
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.planner import PathLike, Planner, text_of
from meshfold.report import words
from meshfold.search.cache import Ranked
from meshfold.search.launch import Launch, Timing, total_timing
from meshfold.search.placements import EVERY_TENSOR
from meshfold.simulator.values.run import run_values
from meshfold.sources import Source
from meshfold.wiring import find_wiring

if TYPE_CHECKING:
    from meshfold.backends.cpu.calls import QuickCall

Execute = Callable[[Launch, Mapping[str, Array]], None]
BACKENDS = {
    "metalium": "meshfold.backends.metalium",
    "c": "meshfold.backends.c",
    "dfir": "meshfold.backends.dfir",
    "llvm": "meshfold.backends.cpu",
    "triton": "meshfold.backends.gpu",
    "mlir": "meshfold.backends.mlir",
}


class Compiled(ABC):
    """A source planned for one machine and one set of shapes. Call it to run it, natively or on the simulator."""

    def __init__(self, name: str, declared: Mapping[str, Any], launches: Sequence[Launch]) -> None:
        self._name, self._declared, self._launches = name, declared, tuple(launches)

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def plan(self) -> Plan | tuple[Plan, ...]:
        """The Plan, or one for each launch if there are several. `compile` replays it."""
        plans = tuple(launch.plan for launch in self._launches)
        return plans[0] if len(plans) == 1 else plans

    @property
    def timing(self) -> Timing:
        return total_timing(self._launches)

    def __str__(self) -> str:
        parts = [words.describe_launch(launch) for launch in self._launches]
        if len(parts) > 1:
            parts.append(f"{len(parts)} launches: {self.timing.cycles:,} cycles, {words.duration(self.timing.seconds)}")
        return "\n\n".join(parts)

    def save_plan(self, path: PathLike) -> None:
        write_atomically(Path(path), file.to_json([launch.plan for launch in self._launches]))

    def report(self, path: PathLike) -> None:
        """Writes a page that shows the plan, the chip and where the time goes. It needs no network."""
        write_atomically(Path(path), self._page())

    def trace(self, path: PathLike) -> None:
        """Writes each engine's timeline as JSON, for Perfetto."""
        from meshfold.report.perfetto import trace_json

        write_atomically(Path(path), trace_json(self._launches, self._labels))

    def _repr_html_(self) -> str:
        page = html.escape(self._page())
        return f'<iframe style="width:100%;height:900px;border:0" sandbox="allow-scripts" srcdoc="{page}"></iframe>'

    def _page(self) -> str:
        from meshfold.report.page import render

        return render(self._name, self._launches, self._labels)

    @property
    def _labels(self) -> list[str]:
        return [launch.plan.kernel for launch in self._launches]

    def emit(self, to: str, folder: PathLike, top: int | None = None) -> list[Path]:
        """Writes each launch's best `top` plans (by default 1; 3 in Triton) in a back end's language."""
        if to not in BACKENDS:
            raise unknown("back end", to, BACKENDS)
        backend = import_module(BACKENDS[to])
        top = getattr(backend, "TOP", 1) if top is None else top
        if top < 1:
            raise Error(f"top is {top}, which would emit nothing. Use 1 or more.")
        items = []
        for launch in self._launches:
            lowered = [(launch.plan, launch.program, launch.trace.cycles)]
            others = _distinct(launch, getattr(backend, "distinction", lambda problem, plan: repr(plan)))
            lowered += [(plan, lower(launch.problem, plan), cycles) for plan, cycles, _ in others[: top - 1]]
            versions = [Version(*each, words.describe_plan(launch.problem, *each[:2])) for each in lowered]
            items.append(Item(launch.problem, versions))
        return write_files(Path(folder), backend.emit(Request(self._name, items, self._wiring)) | self._data_files())

    @abstractmethod
    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute) -> Any:
        """A call in which `execute` carries out each launch."""

    @abstractmethod
    def _wiring(self) -> Wiring: ...

    def _data_files(self) -> dict[str, bytes]:
        return {}


class CompiledFunction(Compiled):
    def __init__(
        self, source: Source, declared: Mapping[str, Any], kernels: Sequence[Kernel], launches: Sequence[Launch]
    ) -> None:
        """`kernels` are as the source launches them. A launch may be of a variant."""
        super().__init__(source.name, declared, launches)
        self._source, self._kernels = source, kernels

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (quick := self._quick) and (result := quick.run(args, kwargs)) is not None:
            return result
        return self._run(args, kwargs, execute)

    @cached_property
    def _quick(self) -> "QuickCall | None":
        """A DSL kernel's native code, without tracing it again."""
        launch = self._launches[0]
        if not launch.executable or not isinstance(self._source.function, KernelFunction):
            return None
        from meshfold.backends.cpu.calls import QuickCall

        with suppress(Error):
            return QuickCall.of(launch.executable, self._wiring())
        return None

    def _wiring(self) -> Wiring:
        return find_wiring(self._source, self._declared, self._kernels)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute) -> Any:
        positional = dict(zip(self._source.signature.parameters, args, strict=False))
        scalars = {
            name: value for name, value in self._declared.items() if not is_tensor(value) and name not in positional
        }
        arguments = self._source.bind(args, scalars | dict(kwargs))
        for name in dict.fromkeys([*self._declared, *arguments]):
            default = self._source.signature.parameters[name].default
            check_argument(name, arguments.get(name, default), self._declared.get(name, default))
        by_text = dict(zip(map(text_of, self._kernels), self._launches, strict=True))

        def launcher(kernel: Kernel, tensors: Mapping[str, Array]) -> None:
            if (launch := by_text.get(text_of(kernel))) is None:
                raise Error(
                    f"{kernel.title.data} is launched with other shapes, strides or scalars than it was compiled for. "
                    "Compile it with these tensors, or use mf.on if its launches depend on data."
                )
            execute(launch, tensors)

        return self._source.call(arguments, self._declared, launcher)


def compile_function(planner: Planner, source: Source, arguments: Mapping[str, Any]) -> Compiled:
    kernels = source.kernels(arguments)
    planner.check_steering(source.name, kernels)
    if source.ktir and EVERY_TENSOR not in planner.layouts and planner.machine.staged == (planner.machine.leaf,):
        planner.layouts = dict.fromkeys(source.ktir.in_scratchpads(arguments), "l1") | planner.layouts
    declared = {name: describe(value) if is_tensor(value) else value for name, value in arguments.items()}
    # Only a DSL kernel's tensors are sure to be its arguments, as they are now.
    arrays = {name: as_array(x) for name, x in arguments.items() if is_tensor(x) and not isinstance(x, Tensor)}
    known = arrays if isinstance(source.function, KernelFunction) else {}
    return CompiledFunction(source, declared, kernels, [planner.add(kernel, tensors=known) for kernel in kernels])


def execute(
    launch: Launch, tensors: Mapping[str, Array], seed: int = 0, advance: Callable[[float], None] = lambda share: None
) -> None:
    """Computes a launch's values: natively on a processor, and otherwise on the simulator."""
    if launch.executable:
        launch.executable.run(tensors)
    else:
        run_values(launch.program, launch.problem.machine, tensors, seed, advance)


def _distinct(launch: Launch, distinction: Callable[[Problem, Plan], Hashable]) -> list[Ranked]:
    """The runners-up that a back end would spell otherwise than every better plan."""
    firsts: dict[Hashable, Ranked | None] = {distinction(launch.problem, launch.plan): None}
    for ranked in launch.runners_up:
        firsts.setdefault(distinction(launch.problem, ranked.plan), ranked)
    return [ranked for ranked in firsts.values() if ranked]


def check_argument(name: str, given: Any, declared: Any) -> None:
    if isinstance(given, Tensor):
        raise Error(f"{name} is an mf.Tensor, which has no data. Pass an array.")
    if is_tensor(given):
        given = describe(given)
        if isinstance(declared, Tensor) and isinstance(declared.dtype, BlockFloat) and given.dtype.is_float:
            given = Tensor(given.shape, declared.dtype)
    if given != declared and repr(given) != repr(declared):  # NaN is unequal to itself.
        shown = reprlib.repr(given) if isinstance(given, list | tuple) else given
        raise Error(f"{name} is {shown}, but this was compiled for {declared}. Compile it again.")
