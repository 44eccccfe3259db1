"""Rows of other operators, each mapped as TTNN maps it: attention by its chunks, and the rest tile by tile."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from meshfold.calibration.replay import Replay, Run, machine_with, part_of, require_tensix
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.dtypes import Tensor
from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef
from meshfold.ir.flow import Options
from meshfold.ir.storage import ROWS, Storage
from meshfold.ir.tile import Kernel
from meshfold.library import KERNELS
from meshfold.machine.machine import Machine
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Placement, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.baselines.ttnn_attention import attention_plan, prefill_plan
from meshfold.search.baselines.ttnn_matmul import TILE, divisors

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "relu": lambda x: mf.maximum(x, 0),
    "recip": lambda x: 1 / x,
    "add_one": lambda x: x + 1,
    "exp": mf.exp,
    "erf": mf.erf,
    "copy": lambda x: x,
}
_BINARY = ("add", "sub", "mul", "div")
_TILES_IN_FLIGHT = 16
_BY_ROWS = ("softmax", "rms_norm", "layer_norm", "mean")
_COLUMNS = {"x": "", "other": "other_", "y": "out_", "out": "out_"}
"""How the columns that describe each tensor begin."""


@mf.kernel
def elementwise(functions: str, dtype: str, x: TensorRef, other: TensorRef | None = None) -> TensorRef:
    y = mf.empty(x.shape, dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        values = [each[m, n] for each in (x, other) if each]
        for function in functions.split():
            values = [_FUNCTIONS[function](*values)]
        y[m, n] = values[0]
    return y


@mf.kernel
def column_means(x: TensorRef) -> TensorRef:
    y = mf.empty(x.shape[1:], x.dtype, "y")
    for n in mf.grid(n=x.shape[1]):
        total = mf.zeros((n,))
        for m in mf.loop(m=x.shape[0]):
            total += x[m, n].sum(m)
        y[n] = total * (1 / x.shape[0])
    return y


def label(row: Row) -> str:
    name = row.word("operator")
    if name == "copy":
        return "tilise and untilise" if ROWS in row.word("memory") + row.word("out_memory") else "reshard"
    if name in _BY_ROWS:
        return "norms and reductions"
    return name if name in ("attention", "decode") else "element-wise"


def replay(row: Row, target: str) -> Replay:
    setup = part_of(target, row, _grid(row, machine_with(target, part_of(target, row))))
    machine, name = machine_with(target, setup), row.word("operator")
    require_tensix(row, machine)
    if name in ("attention", "decode"):
        return Replay([_attention(row, machine, name)], setup)
    return Replay([_by_rows(row, machine, name) if name in _BY_ROWS else _elementwise(row, machine)], setup)


def _grid(row: Row, machine: Machine) -> tuple[int, ...]:
    """A count of cores is a grid of its own if it is nearly square, and otherwise the first rows of the array."""
    cores, (columns, rows) = row.count("cores", 0), machine.array(machine.leaf).shape
    if cores <= 1:
        return ()
    down = math.isqrt(cores)
    across, left_over = divmod(cores, down)
    is_nearly_square = not left_over and across - down <= 1
    return (across, down) if is_nearly_square and across <= columns and down <= rows else ()


def _as_matrix(row: Row) -> tuple[int, int]:
    """The height and the width of a row's tensor, with the matrices of its stack padded to tiles, one below another."""
    if not (sides := row.sides("shape")):
        raise row.refusal("shape", "Give sizes, such as 8x8.")
    *stack, rows, columns = (1, *sides)
    return math.prod(stack) * ceil_div(rows, TILE) * TILE, columns


def _problem(row: Row, kernel: Kernel, machine: Machine, exp: str = "accurate") -> Problem:
    return Problem.of(kernel, machine, Options(row["fidelity"], row["accumulate"] or "bf16", row.word("exp") or exp))


def _attention(row: Row, machine: Machine, name: str) -> Run:
    q = Tensor(row.sides("shape"), row["dtype"])
    k = Tensor(row.sides("other_shape"), row["other_dtype"] or row["dtype"])
    causal = {"causal": row.holds("causal")} if name == "attention" else {}
    problem = _problem(row, KERNELS[name].trace({"q": q, "k": k, "v": k, **causal}).kernel, machine, "fast")
    if not row["q_chunk"]:
        return Run.of(problem, attention_plan(problem))
    chunks = row.count("q_chunk"), row.count("k_chunk")
    return Run.of(problem, prefill_plan(problem, *chunks, is_even=True, chains=row.holds("chains")))


def _by_rows(row: Row, machine: Machine, name: str) -> Run:
    """A core takes whole rows, a tile high. A mean down the columns takes them a tile at a time."""
    height, columns = _as_matrix(row)
    x = Tensor((height, columns), row["dtype"])
    vectors = {"rms_norm": ["weight"], "layer_norm": ["weight", "bias"]}.get(name, [])
    tensors = {"x": x, **dict.fromkeys(vectors, Tensor((columns,), row["dtype"]))}
    problem = _problem(row, (column_means if name == "mean" else KERNELS[name]).trace(tensors).kernel, machine)
    (spread,), (loop,) = problem.kernel.grid, problem.loop_axes
    blocks = {spread: TILE, loop: TILE if name == "mean" else problem.extents[loop]}
    cores = min(row.count("cores", machine.instances(machine.leaf)), ceil_div(problem.extents[spread], TILE))
    return Run.of(problem, _plan(problem, row, blocks, {spread: cores}))


def _elementwise(row: Row, machine: Machine) -> Run:
    functions = row.word("operator").split()
    for name in sorted(set(functions or [""]) - _FUNCTIONS.keys()):
        raise Unrebuildable(f"{row}: meshfold has no replay of the operator '{name}'.")
    if set(functions[1:]) & set(_BINARY):
        raise row.refusal("operator", "Only the first function may take two operands.")
    if (functions[0] in _BINARY) != bool(row["other_shape"]):
        raise row.refusal("other_shape", f"Give it for {', '.join(_BINARY)}, and for no other operator.")
    height, columns = _as_matrix(row)
    in_rows = [name for name, start in _COLUMNS.items() if row.word(f"{start}memory").endswith(ROWS)]
    shard = row.sides("shard", 2) or row.sides("out_shard", 2)
    # Interleaved tiles are walked in the order of their pages, so they are one column here.
    shape = (height, columns) if shard or in_rows else (height * ceil_div(columns, TILE), TILE)
    tensors = {"x": Tensor(shape, row["dtype"])}
    if row["other_shape"]:
        if row.sides("other_shape") != row.sides("shape"):
            raise Unrebuildable(f"{row}: TTNN broadcasts an operand with its mover's processor, and no plan does.")
        tensors["other"] = Tensor(shape, row["other_dtype"] or row["dtype"])
    arguments = {"functions": row.word("operator"), "dtype": row["out_dtype"] or row["dtype"], **tensors}
    problem = _problem(row, elementwise.trace(arguments).kernel, machine)
    storage = {name: Storage.of(x, ROWS) for name, x in problem.tensors.items() if name in in_rows}
    problem = replace(problem, given_storage=storage)
    if shard:
        spread = {"m": ceil_div(shape[0], shard[0]), "n": ceil_div(shape[1], shard[1])}
    else:
        strips, cores = shape[0] // TILE, row.count("cores", machine.instances(machine.leaf))
        spread = {"m": ceil_div(strips, ceil_div(strips, cores))}
    blocks = _batch_of(shard) if shard else {"m": TILE, "n": shape[1]}
    return Run.of(problem, _plan(problem, row, blocks, spread))


def _batch_of(shard: tuple[int, ...]) -> dict[str, int]:
    """As many strips of a shard as TTNN has in flight."""
    across = ceil_div(shard[1], TILE)
    fitting = (strips for strips in divisors(ceil_div(shard[0], TILE)) if strips * across <= _TILES_IN_FLIGHT)
    return {"m": TILE * next(fitting, 1), "n": shard[1]}


def _plan(problem: Problem, row: Row, blocks: dict[str, int], spread: dict[str, int]) -> Plan:
    machine, (reader, writer) = problem.machine, problem.machine.core.movers
    level = LevelPlan(
        blocks=blocks,
        order=problem.kernel.grid,
        fold=tuple(MeshDimension(*each) for each in spread.items()),
        width=machine.array(machine.leaf).shape[0],
        moves={name: Move(writer if named.is_store else reader) for name, named in problem.accesses.items()},
    )
    tensors = {name: _placement(problem, row, name) for name in problem.tensors}
    return Plan(problem.kernel.title.data, {machine.leaf: level}, tensors)


def _placement(problem: Problem, row: Row, tensor: str) -> Placement:
    """A memory is `dram`, `l1_interleaved` or `l1`, which is sharded. The first two may end in `_rows`."""
    start, default = _COLUMNS.get(tensor, "none_"), problem.default_placement(tensor)
    memory, local = row.word(f"{start}memory"), problem.machine.memory(problem.machine.leaf).name
    if memory != "l1":
        return replace(default, memory=local) if memory.startswith("l1") else default
    if len(page := row.sides(f"{start}shard") or row.sides("shard")) != 2:
        raise Unrebuildable(f"{row}: it does not give the shape of {tensor}'s shards.")
    return Placement(local, (page[0], page[1]), ceil_div(problem.padded_shape(tensor)[2], page[1]), "tiles")
