"""A time that no plan can beat: the larger of required work at peak rate and compulsory traffic."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, as_tables
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem

_MOST_COUNTED = 1 << 24
"""The positions of an irregular index that are tried one by one."""


class Bound(NamedTuple):
    matrix_cycles: float
    """The products that the result needs, padding excluded, on all cores at the chosen fidelity."""
    dram_cycles: float
    dram_bytes: int
    """Each element that is read or written, once."""
    products: float
    """The multiply-adds that the result needs."""

    @property
    def cycles(self) -> float:
        return max(self.matrix_cycles, self.dram_cycles)


def lower_bound(problem: Problem, placements: Mapping[str, Placement]) -> Bound:
    machine = problem.machine
    matrix_cycles = products = 0.0
    for dot in tile.find(problem.kernel, tile.DotOp):
        axes = tile.axes_of(dot.lhs, dot.rhs)
        needed = math.prod(_visited_share(problem, loop) for loop in tile.loops_around(dot) if loop.axis.data in axes)
        steps = math.prod(problem.extents[axis] for axis in axes) * needed / math.prod(machine.matrix.shape)
        products += steps * math.prod(machine.matrix.shape)
        matrix_cycles += steps * problem.units.product_cycles(tile.dtype_of(dot.lhs), tile.dtype_of(dot.rhs))
    touched: dict[tuple[str, bool], int] = {}
    for named in problem.accesses.values():
        tensor = named.access.tensor
        if problem.level_of(placements[tensor]) == machine.home:
            nbytes = problem.tensors[tensor].dtype.nbytes(_distinct_elements(problem, named.access))
            touched[tensor, named.is_store] = max(touched.get((tensor, named.is_store), 0), nbytes)
    nbytes = sum(touched.values())
    units = machine.instances(machine.leaf) * machine.core.datapath.count
    return Bound(matrix_cycles / units, nbytes / machine.peak_bandwidth, nbytes, products)


def _stops(problem: Problem, loop: tile.ForOp) -> np.ndarray:
    """Where the loop ends, for each position along the axes that its end depends on."""
    if not loop.stop.data.tables <= problem.integers.keys():
        return np.asarray(problem.extents[loop.axis.data])
    axes = sorted(loop.stop.data.variables)
    lanes = dict(zip(axes, np.ix_(*(np.arange(problem.extents[axis]) for axis in axes)), strict=True))
    return np.asarray(
        np.clip(loop.stop.data.evaluate(lanes | as_tables(problem.integers)), 0, problem.extents[loop.axis.data])
    )


def _visited_share(problem: Problem, loop: tile.ForOp) -> float:
    return float(_stops(problem, loop).mean()) / problem.extents[loop.axis.data]


def _distinct_elements(problem: Problem, access: Access) -> int:
    """At least how many elements an access touches. A predicate that resists counting gives 0."""
    extents = dict(problem.extents)
    for loop in tile.find(problem.kernel, tile.ForOp):
        extents[loop.axis.data] = min(extents[loop.axis.data], int(_stops(problem, loop).max()))
    tests, count, seen = access.valid.conjuncts(), 1, set[str]()
    for index in access.index:
        if index.variables & seen or index.lookups:
            continue
        axes = sorted(index.variables)
        own = [test for test in tests if test.variables <= index.variables and not test.lookups]
        seen |= index.variables
        if len(axes) == 1 and index.is_affine and not own:
            count *= extents[axes[0]]
        elif math.prod(extents[axis] for axis in axes) <= _MOST_COUNTED:
            count *= _distinct_values(index, math.prod(own, start=TRUE), tuple((axis, extents[axis]) for axis in axes))
        else:
            return 0
        tests = [test for test in tests if test not in own]
    return 0 if tests else count


@lru_cache(maxsize=1024)
def _distinct_values(index: Expr, valid: Expr, extents: tuple[tuple[str, int], ...]) -> int:
    lanes = dict(zip(dict(extents), np.ix_(*(np.arange(extent) for _, extent in extents)), strict=True))
    values, is_valid = np.broadcast_arrays(index.evaluate(lanes), valid.evaluate(lanes))
    values = values[is_valid != 0]
    if not values.size or np.ptp(values) > 8 * _MOST_COUNTED:
        return len(np.unique(values))
    is_touched = np.zeros(np.ptp(values) + 1, bool)  # This is many times quicker than sorting.
    is_touched[values - values.min()] = True
    return int(is_touched.sum())
