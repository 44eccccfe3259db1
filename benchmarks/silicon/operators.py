"""A row of `operators.csv` as a Program: TTNN's split for attention, and for the rest a plan with no reuse."""

import math
import operator
from collections.abc import Sequence

import meshfold as mf
from meshfold.ir.flow import Options
from meshfold.library import attention, softmax
from meshfold.lowering.pipeline import lower
from meshfold.plan.problem import Problem
from meshfold.search.baselines.naive import naive
from meshfold.search.baselines.ttnn_attention import attention_plan, prefill_plan
from meshfold.search.placements import Boundary
from silicon.measurements import Experiment, Row, machine_for, preset_of
from silicon.transfers import p100

FUNCTIONS = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"relu": lambda x: mf.maximum(x, 0), "recip": lambda x: 1 / x, "neg": operator.neg, "exp": mf.exp, "erf": mf.erf},
}


@mf.kernel
def elementwise(function, x, other=None):
    y = mf.empty(x.shape, x.dtype, "y")
    for indices in mf.grid(**dict(zip("bmn", x.shape, strict=True))):
        operands = [t[*(i if n > 1 else 0 for i, n in zip(indices, t.shape, strict=True))] for t in (x, other) if t]
        y[indices] = FUNCTIONS[function](*operands)
    return y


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
    else:
        tensors = [mf.Tensor((math.prod(shape[:-2]), *shape[-2:]), row["dtype"]) for shape in shapes]
        arguments = dict(zip(("x", "other"), tensors, strict=False))
        traced = (
            softmax.trace(arguments)
            if row["operator"] == "softmax"
            else elementwise.trace({"function": row["operator"], **arguments})
        )
    exp = "fast" if row["operator"] == "attention" else "accurate"
    problem = Problem.of(traced.kernel, machine, Options(row["fidelity"], row["accumulate"], exp))
    if row["operator"] != "attention":
        plan = naive(problem, Boundary({"*": row["memory"], "y": row["out_memory"]}))
    elif row["q_chunk"]:
        plan = prefill_plan(problem, int(row["q_chunk"]), int(row["k_chunk"]))
    else:
        plan = attention_plan(problem)
    # These programs ran, so give them room, as TTNN shares buffers in ways of its own.
    setup["core.memory.size"] = "4 MiB"
    program = lower(Problem(problem.kernel, machine_for(target, tuple(setup.items())), problem.options), plan)
    return Experiment(row, program, tuple(setup.items()), lambda trace: machine.seconds(trace.cycles) * 1e9)
