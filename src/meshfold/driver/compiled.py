"""A Compiled: what can be done with a source once it is planned."""

import html
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshfold.backends import Backend, backend_named, usual_backend
from meshfold.backends.output import write_files
from meshfold.driver import emitting
from meshfold.driver.running import Execute
from meshfold.driver.settings import PathLike
from meshfold.errors import Error
from meshfold.ir.module import Module
from meshfold.machine.silicon import silicon_of
from meshfold.plan import file
from meshfold.plan.plan import Plan
from meshfold.report import words
from meshfold.report.confidence import accuracy_of
from meshfold.search.kernel import timed_again
from meshfold.search.module import PlannedModule
from meshfold.search.result import PlannedLaunch, Timing
from meshfold.support.files import write_atomically
from meshfold.support.forking import cached_property


class Compiled(ABC):
    """A source planned for one machine and for its shapes. Call it to run it, natively or on the simulator."""

    def __init__(self, planned: PlannedModule) -> None:
        self._planned = planned

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def plan(self) -> Plan | tuple[Plan, ...]:
        """The Plan, or one for each launch if there are several. `compile` replays it."""
        plans = tuple(self._planned.plans)
        return plans[0] if len(plans) == 1 else plans

    @property
    def timing(self) -> Timing:
        """Run-time lengths are at their maxima."""
        return self._longest.timing

    def timing_at(self, **lengths: int) -> Timing:
        """With these values for some of the `mf.Dim`s, by their names."""
        self._interface.check_lengths(lengths)
        planned = self._planned.at(lengths)
        launches = planned.launches
        distinct = {id(launch): launch for launch in launches}
        timed = {key: x if key in map(id, self._launches) else timed_again(x) for key, x in distinct.items()}
        return replace(planned, launches=tuple(timed[id(launch)] for launch in launches)).timing

    def __str__(self) -> str:
        rows = words.emission_rows(self._backend.name, self._obstacles, emitting.warnings(self._planned))
        lines = [self._describe(), *words.aligned(rows)]
        if self._backend.writes_host_code and emitting.has_unchecked_host(self._planned):
            lines += words.aligned(
                [("", "the tensors are large, so only emit checks that the host does no more than launch")]
            )
        return "\n".join(lines)

    def save_plan(self, path: PathLike) -> None:
        write_atomically(Path(path), file.to_json(self._planned.plans))

    def save(self, path: PathLike) -> None:
        """For a model on a processor: writes its weights and plans, which `mf.load` reads back without a search."""
        raise Error(f"{self._interface.name} is a function, which is run from its source. Use save_plan, and plan=.")

    def report(self, path: PathLike) -> None:
        """Writes a page that shows the plan, the chip and where the time goes. It needs no network."""
        write_atomically(Path(path), self._page())

    def trace(self, path: PathLike) -> None:
        """Writes each engine's timeline as JSON, for Perfetto."""
        from meshfold.report.perfetto import trace_json

        write_atomically(Path(path), trace_json(self._longest, self._labels))

    def emit(self, to: str, folder: PathLike, top: int | None = None) -> list[Path]:
        """Writes each launch's best `top` plans (by default 1; 3 in Triton) in a back end's language."""
        if warning := emitting.substitution(backend_named(to), self._planned):
            warnings.warn(warning, stacklevel=2)
        files = emitting.emit(backend_named(to), self._planned, self._standalone, top)
        return write_files(Path(folder), {**files, **self._files_beside(to)})

    def _files_beside(self, backend: str) -> dict[str, str]:
        return {}

    def _figures(self) -> dict[str, Any]:
        """What `--json` has beside the timing."""
        accuracy = {
            name: errors and dict(zip(("median", "p90"), errors, strict=True))
            for name, errors in accuracy_of(self._launches, self.timing.collective_cycles).items()
        }
        choices = [choice._asdict() for choice in self._planned.choices]
        machine = self._planned.machine
        silicon = {} if machine.is_native else {"estimated_silicon": silicon_of(machine).as_json()}
        return {"accuracy": accuracy, **silicon, **({"storage": choices} if choices else {})}

    def _repr_html_(self) -> str:
        page = html.escape(self._page())
        return f'<iframe style="width:100%;height:900px;border:0" sandbox="allow-scripts" srcdoc="{page}"></iframe>'

    @abstractmethod
    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], execute: Execute) -> Any:
        """A call in which `execute` carries out each launch."""

    @abstractmethod
    def _describe(self) -> str: ...

    def _standalone(self) -> Module:
        """The Module, with no host code beside it. Raises Error if the source does more than launch kernels."""
        return self._planned.module

    @property
    def _interface(self) -> Module:
        return self._planned.module.interface

    @property
    def _launches(self) -> tuple[PlannedLaunch, ...]:
        return self._longest.launches

    @cached_property
    def _longest(self) -> PlannedModule:
        return self._planned.serving({})

    @property
    def _backend(self) -> Backend:
        return usual_backend(self._planned.machine)

    @cached_property
    def _obstacles(self) -> list[str]:
        """Why the target's own back end cannot emit this."""
        return emitting.obstacles(self._backend, self._planned, self._standalone)

    @property
    def _labels(self) -> list[str]:
        pairs = zip(self._longest.module.launches, self._launches, strict=True)
        return [launch.labels[0] if launch.labels else planned.plan.kernel for launch, planned in pairs]

    def _page(self) -> str:
        from meshfold.report.page import render

        return render(self._longest, self._labels)
