"""`meshfold opt`: runs named passes on the text of a Kernel.

Its output is the kernel, then what the lowering has made of it so far, which records the last pass and the plan.
So it can be edited, and given to the passes that follow.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from meshfold.cli.steering import settings_of
from meshfold.driver.planner import Planner
from meshfold.errors import Error, unknown
from meshfold.ir.module import Launch
from meshfold.ir.simplify import infer_combines, simplify_block
from meshfold.ir.text import from_text, to_text
from meshfold.ir.tile import Kernel
from meshfold.ir.verify import verify_kernel
from meshfold.lowering.pipeline import STAGES, run_stage
from meshfold.plan import file
from meshfold.plan.legality import check_plan
from meshfold.plan.pins import Pins, for_launch
from meshfold.search.result import PlannedLaunch
from meshfold.support.files import read_text, write_atomically
from meshfold.support.mlir_syntax import Reader

_ON_KERNELS = {"simplify": lambda kernel: simplify_block(kernel.body.block), "infer-combines": infer_combines}
_IMPLIED = (
    *("assign-registers", "assign-threads", "overlay-buffers", "legalize-transfers"),
    *("keep-in-place", "share-rings", "interleave-units", "insert-fences", "set-formats"),
)
"""These run where they are due, named or not."""
_AFTER, _PLAN = "meshfold.after", "meshfold.plan"


@dataclass(frozen=True)
class Flags:
    source: str
    passes: list[str] | None
    target: str | None
    steering: Mapping[str, Any]
    output: Path | None

    @property
    def name(self) -> str:
        return "<stdin>" if self.source == "-" else self.source


def optimise(flags: Flags) -> None:
    passes = [name.strip() for names in flags.passes or () for name in names.split(",")]
    for name in passes:
        if name not in (*_ON_KERNELS, *STAGES[1:]):
            raise unknown("pass", name, (*_ON_KERNELS, *STAGES[1:]), "--passes")
    name = flags.name
    text = read_text(Path(name), sys.stdin.buffer if flags.source == "-" else None)
    # xDSL's lexer takes exponential time over an unclosed string, so ours looks first.
    reader = Reader(text, name)
    while reader.advance().kind != "end":
        pass
    with _written_by_hand(name):
        ops = from_text(text, name)
        if ops and isinstance(ops[0], Kernel):
            verify_kernel(ops[0])
    result = "".join(map(to_text, _run(passes, ops, flags) if passes else ops))
    if flags.output:
        write_atomically(flags.output, result)
    else:
        print(result, end="")


@contextmanager
def _written_by_hand(name: str) -> Iterator[None]:
    """The passes trust what a front end or an earlier pass gives them. Edited text may break that trust."""
    try:
        yield
    except (AssertionError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise Error(
            f"{name}: this IR breaks a rule that the passes rely on ({error!r}). Undo the last edit."
        ) from error


def _run(passes: list[str], ops: list[Operation], flags: Flags) -> list[Operation]:
    if not 0 < len(ops) <= 2 or not isinstance(kernel := ops[0], Kernel):
        raise Error(
            f"{flags.source}: passes need one tile.kernel, as `emit --to mlir` writes it, or this command's output."
        )
    while passes and passes[0] in _ON_KERNELS and len(ops) == 1:
        _ON_KERNELS[passes.pop(0)](kernel)
    if not passes:
        return ops
    last, done = ops[-1], _recorded(ops[-1], _AFTER) or STAGES[0]
    expected = STAGES[STAGES.index(done) + 1 :] if done in STAGES and (len(ops) == 1) == (done == STAGES[0]) else ()
    reached = expected[: expected.index(passes[-1]) + 1] if passes[-1] in expected else ()
    if passes != [name for name in reached if name in passes or name not in _IMPLIED]:
        raise Error(f"--passes: each pass needs the one before it. After {done} come: {', '.join(expected) or 'none'}.")
    if not flags.target:
        raise Error(f"{passes[0]} needs a machine. Add -t TARGET.")
    planned = _planned(kernel, _recorded(last, _PLAN), flags.target, flags)
    plan, nest = planned.plan, check_plan(planned.problem, planned.plan)
    # A kernel has been verified. What the lowering made of it has rules that no verifier holds.
    with nullcontext() if last is kernel else _written_by_hand(flags.name):
        for name in reached:
            last = run_stage(name, last, nest)
    last.attributes |= {_AFTER: StringAttr(passes[-1]), _PLAN: StringAttr(" ".join(file.to_json([plan]).split()))}
    return [kernel, last]


def _planned(kernel: Kernel, recorded: str, target: str, flags: Flags) -> PlannedLaunch:
    """Once a pass has run, its plan holds. Pins may be given again, and change nothing."""
    settings, launch = settings_of(flags.steering), Launch.by_name(kernel)
    if not recorded:
        return Planner(target, settings).plan_launch(launch)
    replaying = replace(settings, plan=file.from_json(recorded, flags.source), pin=None)
    planned = Planner(target, replaying).plan_launch(launch)
    for key, value in for_launch(settings.pin or {}, 0).items():
        if Pins(planned.problem, {key: value}).impose(planned.plan) != planned.plan:
            warnings.warn(
                f"--pin {key}: the plan in {flags.name} differs, and holds. Pin at the first pass.", stacklevel=1
            )
    return planned


def _recorded(op: Operation, key: str) -> str:
    held = op.attributes.get(key)
    return held.data if isinstance(held, StringAttr) else ""
