"""A row of `operators.csv` as a Program: TTNN's own for attention and element-wise work, and no reuse for softmax."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import meshfold as mf
from meshfold.ir.flow import Options
from meshfold.library import attention, softmax
from meshfold.lowering.pipeline import lower
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.baselines.naive import naive
from meshfold.search.baselines.ttnn_attention import attention_plan, prefill_plan
from meshfold.search.placements import Boundary, sharded
from silicon.measurements import Experiment, Row, machine_for, preset_of
from silicon.transfers import p100

FUNCTIONS = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"relu": lambda x: mf.maximum(x, 0), "recip": lambda x: 1 / x, "neg": operator.neg, "exp": mf.exp, "erf": mf.erf},
    "add_one": lambda x: x + 1,
}
MEMORIES = {"x": "memory", "other": "other_memory", "y": "out_memory"}
TILE = 32


@mf.kernel
def elementwise(functions, x, other=None):
    y = mf.empty(x.shape, x.dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        values = [t[m if t.shape[0] > 1 else 0, n] for t in (x, other) if t]
        for function in functions.split():
            values = [FUNCTIONS[function](*values)]
        y[m, n] = values[0]
    return y


def as_tiles(shape: tuple[int, ...], dtype: str) -> mf.Tensor:
    """TTNN walks an element-wise operator's tiles in the order of their pages, so they are one column here."""
    return mf.Tensor(
        (math.prod(shape[:-2]) * ceil_div(shape[-2], TILE) * ceil_div(shape[-1], TILE) * TILE, TILE), dtype
    )


def tile_by_tile(problem: Problem, row: Row) -> Plan:
    """Each core takes an equal run of tiles, one at a time, through queues of two."""
    array, tiles = problem.machine.array("core"), problem.extents["m"] // TILE
    cores = ceil_div(tiles, ceil_div(tiles, math.prod(array.shape)))
    moves = {name: Move("writer" if name == "y" else "reader", 2) for name in problem.accesses}
    level = LevelPlan(
        {"m": TILE, "n": TILE}, ("m", "n"), (MeshDimension("m", cores),), width=min(array.shape[0], cores), moves=moves
    )
    tensors = {}
    for name in problem.tensors:
        memory, paged = row[MEMORIES[name]], problem.default_placement(name)
        is_sharded = memory == "l1"
        tensors[name] = (
            sharded(problem, name, {"m": cores}) if is_sharded else replace(paged, memory=memory.partition("_")[0])
        )
    return Plan("elementwise", {"core": level}, tensors)


def fitted_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["operator"] == "attention"][::3]


def experiment(row: Row, target: str = "") -> Experiment:
    target = target or preset_of(row)
    setup = p100(target) if row["chip"] == "blackhole_p100" else {}
    if cores := int(row["cores"] or 0):
        most_columns, most_rows = machine_for(target, ()).array("core").shape
        rows = max(n for n in range(1, min(most_rows, math.isqrt(cores)) + 1) if cores % n == 0)
        setup["chip.array.shape"] = (min(cores // rows, most_columns), rows)
    machine = machine_for(target, tuple(setup.items()))
    shapes = [tuple(map(int, row[column].split("x"))) for column in ("shape", "other_shape") if row[column]]
    if row["operator"] == "attention":
        q, k = (mf.Tensor(shape, row["dtype"]) for shape in shapes)
        traced = attention.trace({"q": q, "k": k, "v": k, "causal": row["causal"] == "1"})
    elif row["operator"] == "softmax":
        traced = softmax.trace({"x": mf.Tensor(shapes[0], row["dtype"])})
    else:
        tensors = {"x": as_tiles(shapes[0], row["dtype"])}
        if shapes[1:]:
            other = row["other_dtype"]
            tensors["other"] = as_tiles(shapes[1], other) if shapes[0] == shapes[1] else mf.Tensor((1, TILE), other)
        traced = elementwise.trace({"functions": row["operator"], **tensors})
    exp = "fast" if row["operator"] == "attention" else "accurate"
    problem = Problem.of(traced.kernel, machine, Options(row["fidelity"], row["accumulate"], exp))
    if row["operator"] == "softmax":
        plan = naive(problem, Boundary())
    elif row["operator"] != "attention":
        plan = tile_by_tile(problem, row)
    elif row["q_chunk"]:
        plan = prefill_plan(problem, int(row["q_chunk"]), int(row["k_chunk"]))
    else:
        plan = attention_plan(problem)
    program = lower(problem, plan)
    return Experiment(row, program, tuple(setup.items()), lambda trace: machine.seconds(trace.cycles) * 1e9)
