"""Rows of matmul tables, as the programs of Tenstorrent's that they name."""

import sys
from collections.abc import Callable
from dataclasses import replace

from meshfold.calibration.replay import Replay, Run, machine_with, part_of, require_tensix
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.dtypes import Tensor
from meshfold.ir.flow import Options
from meshfold.library import KERNELS
from meshfold.plan.pins import changed
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.baselines import expert_matmul as experts
from meshfold.search.baselines.sweep import fastest
from meshfold.search.baselines.ttnn_matmul import (
    Config,
    default_matmul_plan,
    divisors,
    fits,
    matmul_plan,
    tiles_of,
)
from meshfold.search.placements import sharded

_USUAL_DEPTH = 8
"""The most that Tenstorrent's compiler takes, for a row that gives none."""
_MINIMAL_BLOCK = 8
"""`minimal_matmul`'s own default, along each axis."""
MAX_BLOCK = 1 << 16
"""Tiles along a side. No scratchpad holds as many."""
_SETTINGS = {"", "in0_block_w", "in0_cores", "packer_l1_acc", "per_core", "per_core_m", "per_core_n", "out_block"}
_SETTINGS |= {"subblock", "m_block", "k_block", "n_block", "block_mnk", "parts_mnk"}
_MAY_RELOAD = ("1d_mcast_in0", "1d_mcast_in1", "2d_mcast", "ttnn_default", "ttnn_auto_v2")
"""Asking these for f32 takes a compute config, in which the packer does not add unless that is asked for too."""


def with_blocks(row: Row, target: str) -> Replay:
    """A multicast program in one type, with a column for each of its blocks. Its time is the math thread's."""
    setup = part_of(target, row, (row.count("grid_x"), row.count("grid_y")))
    problem = _problem(row, target, setup, [row["dtype"]] * 3, "bf16")
    if (program := row.word("program")) not in ("mcast_2d", "mcast_1d_in0", "mcast_1d_in1"):
        raise Unrebuildable(f"{row}: meshfold has no plan for the program '{row['program']}'.")
    share = row.count("per_core_m"), row.count("per_core_n")
    block = row.count("out_block_h"), row.count("out_block_w")
    config = Config(program, share, block, row.count("in0_block_w"))  # type: ignore[arg-type]
    in_l1 = frozenset(name for name, key in zip("abc", ("in0", "in1", "out"), strict=True) if _is_in_l1(row[key]))
    subblock = tuple(row.count(column) for column in ("out_subblock_h", "out_subblock_w") if row[column])
    plan = _with_subblock(problem, _multicast_plan(problem, row, config, in_l1), subblock)
    return Replay([Run.of(problem, plan)], setup, lambda trace: trace.math_cycles)


def with_config(row: Row, target: str) -> Replay:
    """Any of the programs, with its settings in one cell. Those that it leaves out are the program's usual ones."""
    if (program := row.word("program")) not in _PROGRAMS:
        raise Unrebuildable(f"{row}: meshfold has no plan for the program '{row['program']}'.")
    setup, a_dtype = part_of(target, row, row.sides("grid", 2)), row["a_dtype"] or "bf16"
    is_wide = row.holds("fp32_acc") if row["fp32_acc"] else program in ("minimal_matmul", "small_m_matmul")
    types = [a_dtype, row["b_dtype"] or a_dtype, row["out_dtype"] or a_dtype]
    given = row.settings("config")
    if _is_in_l1(row["b_memory"]):
        raise Unrebuildable(f"{row}: meshfold has no replay of '{row['program']}' with its weights in L1.")
    for key in sorted(given.cells.keys() - _SETTINGS):
        print(f"warning: {row}: meshfold does not know the setting '{key}', and leaves it out.", file=sys.stderr)
    if row.holds("fp32_acc") and program in _MAY_RELOAD and given.cells.get("packer_l1_acc", "0") == "0":
        setup[f"{machine_with(target, {}).leaf}.datapath.reloads_sums"] = True
    problem = _problem(row, target, setup, types, "f32" if is_wide else "bf16")
    plan = _with_subblock(problem, _PROGRAMS[program](problem, row, given), given.sides("subblock", 2))
    leaf = problem.machine.leaf
    spread = {axis: plan.levels[leaf].spread(axis) for axis in problem.axes}
    shards = {
        name: sharded(problem, name, spread)
        for name, key in (("a", "a_memory"), ("c", "out_memory"))
        if _is_in_l1(row[key])
    }
    return Replay([Run.of(problem, replace(plan, tensors=plan.tensors | shards))], setup)


def _multicast_plan(problem: Problem, row: Row, config: Config, in_l1: frozenset[str] = frozenset()) -> Plan:
    if max(config.block) > MAX_BLOCK:
        raise Unrebuildable(f"{row}: its block has {max(config.block):,} tiles a side, and the limit is {MAX_BLOCK:,}.")
    return matmul_plan(problem, config, in_l1)


def _with_subblock(problem: Problem, plan: Plan, sides: tuple[int, ...]) -> Plan:
    return changed(plan, ("levels", problem.machine.leaf, "registers"), sides) if len(sides) == 2 else plan


def _is_in_l1(memory: str) -> bool:
    return memory.upper().startswith("L1")


def _problem(row: Row, target: str, setup: dict[str, object], types: list[str], accumulate: str) -> Problem:
    m, k, n = map(row.count, "mkn")
    tensors = {"a": Tensor((m, k), types[0]), "b": Tensor((k, n), types[1]), "out_dtype": types[2]}
    machine = machine_with(target, setup)
    require_tensix(row, machine)
    return Problem.of(KERNELS["matmul"].trace(tensors).kernel, machine, Options(row["fidelity"], accumulate))


def _usual_depth(problem: Problem, block: tuple[int, int]) -> int:
    depths = (depth for depth in divisors(tiles_of(problem)[1]) if depth <= _USUAL_DEPTH)
    return next((depth for depth in depths if fits(problem, *block, depth)), 1)


def _one_dimensional(problem: Problem, row: Row, given: Row) -> Plan:
    m, _, n = tiles_of(problem)
    cores = row.count("cores", problem.machine.instances(problem.machine.leaf))
    shares_weights = row.word("program").endswith("in1")
    if shares_weights:
        share = given.count("per_core_m", ceil_div(m, cores)), n
    else:
        share = m, given.count("per_core_n", ceil_div(n, cores))
    depth = given.count("in0_block_w", _usual_depth(problem, share))
    config = Config("mcast_1d_in1" if shares_weights else "mcast_1d_in0", share, share, depth)
    return _multicast_plan(problem, row, config)


def _two_dimensional(problem: Problem, row: Row, given: Row) -> Plan:
    (m, _, n), (x, y) = tiles_of(problem), problem.machine.array(problem.machine.leaf).shape
    usual = given.count("per_core_m", ceil_div(m, y)), given.count("per_core_n", ceil_div(n, x))
    rows, columns = given.sides("per_core", 2) or usual
    height, width = given.sides("out_block", 2) or (rows, columns)
    depth = given.count("in0_block_w", _usual_depth(problem, (height, width)))
    return _multicast_plan(problem, row, Config("mcast_2d", (rows, columns), (height, width), depth))


def _dram_sharded(problem: Problem, row: Row, given: Row) -> Plan:
    """Its depth is by default what each core has of the activations."""
    banks, k = problem.machine.banks(problem.machine.home), tiles_of(problem)[1]
    held = ceil_div(k, given.count("in0_cores", _USUAL_DEPTH))
    usual = next(depth for depth in divisors(held) if depth <= _USUAL_DEPTH)
    readers = max(1, row.count("cores", banks) // banks)
    return experts.dram_sharded_plan(problem, given.count("in0_block_w", usual), readers)


def _minimal(problem: Problem, row: Row, given: Row) -> Plan:
    return experts.minimal_plan(problem, *(given.count(f"{axis}_block", _MINIMAL_BLOCK) for axis in "mkn"))


def _small_m(problem: Problem, row: Row, given: Row) -> Plan:
    """Its cores read slabs of the weights from the banks beside them. It picks its own blocks."""
    depths = [depth for depth in divisors(tiles_of(problem)[1]) if depth <= _USUAL_DEPTH]
    plans = (experts.dram_sharded_plan(problem, depth, readers) for depth in depths for readers in (1, 2, 3, 4, 6))
    return fastest(problem, plans, simulated=4)


def _summa(problem: Problem, row: Row, given: Row) -> Plan:
    if len(given.sides("block_mnk")) != 3 or len(given.sides("parts_mnk")) != 3:
        raise Unrebuildable(f"{row}: its config needs block_mnk and parts_mnk.")
    (height, width, depth), (down, across, ways) = given.sides("block_mnk"), given.sides("parts_mnk")
    m, _, n = tiles_of(problem)
    share = ceil_div(m, down * height) * height, ceil_div(n, across * width) * width
    plan = _multicast_plan(problem, row, Config("mcast_2d", share, (height, width), depth))
    return experts.with_split(plan, problem, ways) if ways > 1 else plan


_PROGRAMS: dict[str, Callable[[Problem, Row, Row], Plan]] = {
    "1d_mcast_in0": _one_dimensional,
    "1d_mcast_in1": _one_dimensional,
    "2d_mcast": _two_dimensional,
    "dram_sharded": _dram_sharded,
    "minimal_matmul": _minimal,
    "small_m_matmul": _small_m,
    "tt-lang_summa": _summa,
    "ttnn_default": lambda problem, row, given: default_matmul_plan(problem),
    "ttnn_auto_v2": lambda problem, row, given: matmul_plan(problem, experts.automatic_config(problem)),
}
