"""The IR after one stage of the lowering, and short ways to look at it."""

import meshfold as mf
from meshfold.ir import flow, tile
from meshfold.lowering.pipeline import lower
from meshfold.plan.legality import check_plan

TWO_BY_TWO = {"target": "wormhole", "set": {"chip.array.shape": "2x2"}, "tune": False}


def bf16(*shape):
    return mf.Tensor(shape, "bf16")


def nest_of(source, *tensors, **keywords):
    (launch,) = mf.compile(source, *tensors, **TWO_BY_TWO | keywords)._launches
    return check_plan(launch.problem, launch.plan)


def around(stage, source, *tensors, **keywords):
    """The IR before and after a stage."""
    (launch,) = mf.compile(source, *tensors, **TWO_BY_TWO | keywords)._launches
    seen = {}
    lower(launch.problem, launch.plan, lambda name, op: seen.update({name: op.clone()}))
    names = list(seen)
    return seen[names[names.index(stage) - 1]], seen[stage]


def after(stage, source, *tensors, **keywords):
    return around(stage, source, *tensors, **keywords)[1]


def matmul_around(stage, pin=None, **keywords):
    """128 by 256 by 128, on four cores, in four steps along k."""
    plain = {"fold": "m:2 n:2", "blocks.m": 64, "blocks.n": 64, "blocks.k": 64, "moves.a.hold": "", "moves.b.hold": ""}
    return around(stage, "matmul", bf16(128, 256), bf16(256, 128), pin=plain | (pin or {}), **keywords)


def all_of(root, kind):
    return list(tile.find(root, kind))


def loops_around(op):
    parent = op.parent_op()
    if parent is None:
        return []
    return loops_around(parent) + ([parent.variable.data] if isinstance(parent, flow.ForOp) else [])


def elementwise(function, result="bf16"):
    """A kernel that stores `function` of a block of each of its two arguments."""

    @mf.kernel
    def mapped(x, y):
        out = mf.empty(x.shape, result)
        for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
            out[m, n] = function(x[m, n], y[m, n] if len(y.shape) == 2 else y[n])
        return out

    return mapped
