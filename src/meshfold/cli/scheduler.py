"""`meshfold dataflow-scheduler`: KTIR in and Dataflow IR out, with the flags of IBM's driver of that name."""

import difflib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshfold.cli.steering import settings_of
from meshfold.driver.compile import compile_source
from meshfold.driver.inputs import described, pairs, parse_input
from meshfold.driver.planner import Planner
from meshfold.driver.sources import file_and_function, open_ktir
from meshfold.errors import Error, unknown
from meshfold.frontends.ktir import is_ktir
from meshfold.ir.text import to_text
from meshfold.lowering.pipeline import STAGES, lower
from meshfold.report.words import describe_launch
from meshfold.search.result import PlannedLaunch
from meshfold.support.files import read_text, write_atomically

_SEARCH, _EMIT = "search", "emit-dfir"
_IBM_PASSES = {
    "kernel": "ktir-legality-check compute-group-extraction reduction-dim-chunking reduction-loop-exposure",
    _SEARCH: "tile-size-selection parallelize-loops-across-instances",
    "specialize": "normalize-scf-for-loops map-reduction-partials",
    "schedule-compute": "construct-three-stage-pipeline scalar-broadcast-legalization",
    "distribute": "tile-scf-for-loops strip-mine-scf-for-loops normalize-grid-to-1d subsume-linearize-index "
    "affine-min-canonicalization",
    "insert-transfers": "path-expansion double-buffering broadcast-promotion stage-coarsening",
    "assign-addresses": "address-assignment",
    "split-engines": "ktdf-to-ktdflowering",
    _EMIT: "ktdflowering-to-dfir wrap-program-dfir split-dfir-output emit-split-dfir",
}
"""IBM's passes, under the one of ours that does their work."""
_PASSES = {name: name for name in (*STAGES, _SEARCH, _EMIT)}
_PASSES |= {theirs: ours for ours, names in _IBM_PASSES.items() for theirs in names.split()}


@dataclass(frozen=True)
class Flags:
    source: Path
    emit: bool
    device: str | None
    folder: Path | None
    output: str
    print_before: bool
    print_after: bool
    debug_only: list[str] | None
    inputs: list[str] | None
    steering: Mapping[str, Any]
    ignored: bool


def schedule(flags: Flags) -> None:
    if not flags.emit:
        raise Error("no pipeline was named. Add -kEmitDFIR.")
    file = Path(file_and_function(os.fspath(flags.source))[0])
    if not is_ktir(file.name):
        raise Error(f"{flags.source}: a KTIR file's name ends in .mlir or .ktir.")
    traced = [name.strip() for names in flags.debug_only or () for name in names.split(",")]
    for name in traced:
        if name not in _PASSES:
            raise unknown("pass", name, _PASSES, "--debug-only")
    source, text = open_ktir(os.fspath(flags.source), may_shift=True), read_text(file)
    if not flags.device and "ktdf_arch.device" not in text:
        raise Error(f"{file} names no device. Add --device=FILE, or --device=spyre.")
    assert source
    planner = Planner(flags.device or file, settings_of(flags.steering))
    given = {name: parse_input(name, value) for name, value in pairs("-i", flags.inputs).items()}
    compiled = compile_source(source, source.bind((), described(given)), planner)

    dumps = _Dumps(flags, {_PASSES[name] for name in traced})
    if flags.print_before or flags.print_after or traced:
        for launch in compiled._launches:
            dumps.lowering(launch, text)
    dumps.before(_EMIT, "".join(to_text(launch.program) for launch in compiled._launches))
    final = "// -----\n".join(map(read_text, compiled.emit("dfir", flags.folder or file.parent)))
    dumps.after(_EMIT, "", final)
    if flags.output == "-":
        print(final, end="")
    else:
        write_atomically(Path(flags.output), final)


@dataclass(frozen=True)
class _Dumps:
    """On standard error, under MLIR's headings. To trace a pass is to show the lines that it changed."""

    flags: Flags
    traced: set[str]

    def lowering(self, launch: PlannedLaunch, text: str) -> None:
        if _SEARCH in self.traced:
            self._trace(_SEARCH, iter(describe_launch(launch).splitlines()))
        stages: dict[str, str] = {}
        lower(launch.problem, launch.plan, lambda stage, op: stages.update({stage: to_text(op)}))
        for stage, following in stages.items():
            self.before(stage, text)
            self.after(stage, text, following)
            text = following

    def before(self, stage: str, text: str) -> None:
        if self.flags.print_before:
            print(f"// -----// IR Dump Before {stage} //----- //\n{text}", file=sys.stderr)

    def after(self, stage: str, old: str, new: str) -> None:
        if stage in self.traced:
            self._trace(
                stage, difflib.unified_diff(old.splitlines(), new.splitlines(), "before", "after", n=0, lineterm="")
            )
        if self.flags.print_after:
            print(f"// -----// IR Dump After {stage} //----- //\n{new}", file=sys.stderr)

    def _trace(self, stage: str, lines: Iterator[str]) -> None:
        for line in list(lines) or ["changed nothing"]:
            print(f"[{stage}] {line}", file=sys.stderr)
