"""A Hypothesis strategy for kernels that copy between drawn accesses, each with what NumPy makes of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import meshfold as mf
from support.cases import normal
from support.plans import draw_plan

SIZES = st.sampled_from([1, 3, 16, 32, 33, 40])
FORMS = st.sampled_from(["whole", "whole", "shifted", "strided", "backwards", "window", "looked up"])
FILL = 2


class Side(NamedTuple):
    """How one axis indexes one dimension of a tensor."""

    form: str
    extent: int
    number: int

    @property
    def size(self):
        reach = {"whole": self.extent, "strided": self.extent * 3, "window": self.extent // 3 * 2 + 3}
        return reach.get(self.form, self.extent + self.number)

    def index(self, lanes, table):
        if self.form == "looked up":
            return table[lanes]
        return {
            "whole": lanes,
            "shifted": lanes + self.number,
            "strided": lanes * 3 + 1,
            "backwards": self.size - 1 - lanes,
            "window": lanes // 3 * 2 + lanes % 3 - 1,  # It starts outside the tensor.
        }[self.form]


class Drawn(NamedTuple):
    kernel: object
    inputs: dict
    in_numpy: Callable
    layout: dict


def draw_copy(draw):
    extents = [draw(st.sampled_from([1, 1, 2, 3])), draw(SIZES), draw(SIZES)]
    source, target = (_draw_sides(draw, extents, forms) for forms in (FORMS, FORMS.filter("window".__ne__)))
    order = draw(st.sampled_from([(0, 1, 2), (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)]))
    dtype = draw(st.sampled_from(["bf16", "bf16", "bf16", "f16", "fp8", "i8", "i32", "i64"]))
    x = normal([source[axis].size for axis in order], dtype)
    random, shape = np.random.default_rng(0), [side.size for side in target]
    tables = [random.permutation(side.size)[: side.extent].astype(np.int32) for side in (*source, *target)]

    def indices(lanes, tables):
        found = [side.index(at, table) for side, at, table in zip((*source, *target), lanes * 2, tables, strict=True)]
        return tuple(found[axis] for axis in order), tuple(found[3:])

    @mf.kernel
    def copy(x, b_from, m_from, n_from, b_to, m_to, n_to):
        y = mf.empty(shape, x.dtype, "y")
        for lanes in mf.grid(**dict(zip("bmn", extents, strict=True))):
            read, written = indices(tuple(lanes), (b_from, m_from, n_from, b_to, m_to, n_to))
            y[written] = x.load(read, fill=FILL) if any(side.form == "window" for side in source) else x[read]
        return y

    def in_numpy(x, **tables):
        read, written = indices(tuple(np.indices(extents)), tables.values())
        y = np.zeros(shape, x.dtype)
        y[written] = np.pad(x, 1, constant_values=FILL)[tuple(at + 1 for at in read)]
        return y

    names = [f"{axis}_{end}" for end in ("from", "to") for axis in "bmn"]
    layout = {name: draw(st.sampled_from(["dram", "dram", "rows"])) for name in "xy"}
    return Drawn(copy, {"x": x, **dict(zip(names, tables, strict=True))}, in_numpy, layout)


def _draw_sides(draw, extents, forms):
    return [Side(draw(forms), extent, draw(st.sampled_from([1, 8, 32]))) for extent in extents]


def under_a_drawn_plan(draw, drawn, **steering):
    """Raises Infeasible if the plan does not fit."""
    searched = mf.compile(drawn.kernel, **drawn.inputs, layout=drawn.layout, **steering)
    plan = replace(draw_plan(draw, searched._launches[0].problem), tensors=searched.plan.tensors)
    return mf.compile(drawn.kernel, **drawn.inputs, layout=drawn.layout, plan=plan, **steering)
