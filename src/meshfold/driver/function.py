"""A compiled function. A call runs the function again, and each kernel that it launches by its plan."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from typing import TYPE_CHECKING, Any

from meshfold.driver import running
from meshfold.driver.arguments import check_argument, described, holds_tensors, lengths_in
from meshfold.driver.compiled import Compiled
from meshfold.driver.plain_hosts import library_of_plain
from meshfold.driver.running import Execute, Runner
from meshfold.driver.sources import DslSource, Source
from meshfold.dtypes import Array, DType, Tensor
from meshfold.errors import Error
from meshfold.frontends.launching import Variants, as_array, as_torch, check_written, is_tensor, is_torch, no_variants
from meshfold.ir.lengths import Lengths
from meshfold.ir.module import Module, Role
from meshfold.ir.text import text_of
from meshfold.ir.tile import Kernel
from meshfold.report import words
from meshfold.report.mesh import mesh_rows
from meshfold.search.module import PlannedModule
from meshfold.search.result import PlannedLaunch
from meshfold.support.forking import cached_property

if TYPE_CHECKING:
    from meshfold.backends.cpu.calls import QuickCall


class CompiledFunction(Compiled):
    def __init__(self, planned: PlannedModule, source: Source, arguments: Mapping[str, Any]) -> None:
        super().__init__(planned)
        self._source, self._declared = source, described(arguments)
        if isinstance(source, DslSource):  # It is traced once, so a later change to a list must be noticed.
            self._declared |= {name: deepcopy(x) for name, x in self._declared.items() if isinstance(x, list | dict)}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._planned, self._source, self._declared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (quick := self._quick) and (result := quick.run(args, kwargs)) is not None:
            return result
        return self._run(args, kwargs, None)

    @cached_property
    def _quick(self) -> "QuickCall | None":
        """A lone kernel's native code, without tracing it or running its host again."""
        executable, source = self._launches[0].executable, self._source
        if not executable or self._planned.module.dims or len(self._launches) > 1:
            return None
        if not all(map(_cannot_change, self._declared.values())):
            return None
        library = ""
        if not isinstance(source, DslSource) and not (library := self._library_of_plain_host()):
            return None
        from meshfold.backends.cpu.calls import QuickCall

        with suppress(Error):
            return QuickCall.of(executable, self._standalone(), library)
        return None

    def _library_of_plain_host(self) -> str:
        """The extents of loops may come from a host's integers, so those are traced again."""
        module, (launch,) = self._planned.module, self._planned.module.launches
        tensors = [name for name, value in self._declared.items() if isinstance(value, Tensor)]
        are_floats = all(tensor.dtype.is_float for tensor in module.tensors.values())
        return library_of_plain(self._source.function, tensors) if are_floats and not launch.views else ""

    def _standalone(self) -> Module:
        return self._source.standalone(self._planned.module, self._declared)

    def _describe(self) -> str:
        pairs = zip(self._planned.module.launches, self._planned.launches, strict=True)
        parts = [words.describe_range(launch.when) + words.describe_launch(planned) for launch, planned in pairs]
        if self._planned.on_mesh:
            parts.append("\n".join(words.aligned(list(mesh_rows(self._longest)))))
        if len(self._launches) > 1:
            parts.append(
                f"{len(self._launches)} launches: {self.timing.cycles:,} cycles, {words.duration(self.timing.seconds)}"
            )
        return "\n\n".join(parts)

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute | None) -> Any:
        arguments, lengths = self._checked(args, kwargs)
        if lengths or self._planned.on_mesh:
            return self._run_module(arguments, lengths, execute)
        by_text = defaultdict[str, list[PlannedLaunch]](list)
        for launch, planned in zip(self._planned.module.launches, self._launches, strict=True):
            by_text[text_of(launch.kernel)].append(planned)

        def launcher(kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants) -> None:
            if not (waiting := by_text[text_of(kernel)]):
                raise Error(
                    f"{kernel.title.data} is launched with other shapes, strides or scalars than it was compiled for, "
                    "or with larger integers in its tables. "
                    "Compile it with these tensors, or use mf.on if its launches depend on data."
                )
            # Launches of one kernel may have different plans. The last serves any more that this call makes.
            planned = waiting.pop(0) if len(waiting) > 1 else waiting[0]
            (execute or running.execute)(planned, tensors)

        return self._source.call(arguments, self._declared, launcher)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._planned)

    def _run_module(self, arguments: Mapping[str, Any], lengths: Lengths, execute: Execute | None) -> Any:
        """Tracing the function again would not give the kernels of this length or chip, so its Module stands for it."""
        module = self._standalone().interface
        arrays = {name: as_array(arguments[name]) for name in module.having(Role.INPUT)}
        for name in arrays.keys() & module.written:
            check_written(name, arrays, module.name)
        results = self._runner.run(arrays, execute, lengths)
        results = [
            arrays.get(view.name, result).reshape(result.shape)
            for view, result in zip(module.results, results, strict=True)
        ]
        returned = list(map(as_torch, results)) if any(map(is_torch, arguments.values())) else results
        return tuple(returned) if isinstance(module.returned, list) else next(iter(returned), None)

    def _checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Lengths]:
        """The arguments by name. One that is no tensor may be left out, and is then as it was compiled."""
        parameters = self._source.signature.parameters
        scalars = {name: x for name, x in self._declared.items() if not is_tensor(x) and not holds_tensors(x)}
        arguments = self._source.bind(args, kwargs, scalars)
        lengths = lengths_in(self._interface, arguments)
        for name in dict.fromkeys([*self._declared, *arguments]):
            default = parameters[name].default
            check_argument(name, arguments.get(name, default), self._declared.get(name, default), lengths)
        return arguments, lengths


def _cannot_change(argument: object) -> bool:
    """A list or a dict may be the very one that was compiled for, and hold something else by now."""
    if isinstance(argument, tuple):
        return all(_cannot_change(each) and not isinstance(each, Tensor) for each in argument)
    return argument is None or callable(argument) or isinstance(argument, Tensor | DType | Real | str)
