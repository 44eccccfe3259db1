"""A row of `gemm.csv` as TTNN's program with the given blocks."""

from collections.abc import Sequence

from meshfold.dtypes import Tensor
from meshfold.errors import unknown
from meshfold.ir.flow import Options
from meshfold.library import matmul
from meshfold.lowering.pipeline import lower
from meshfold.plan.problem import Problem
from meshfold.search.baselines.ttnn_matmul import Config, matmul_plan
from silicon.measurements import Experiment, Row, machine_for, preset_of

COLUMNS = (
    *("chip", "grid_x", "grid_y", "M", "K", "N", "dtype", "fidelity", "in0", "in1", "out", "program"),
    *("per_core_M", "per_core_N", "in0_block_w", "out_block_h", "out_block_w"),
)
PROGRAMS = ("mcast_2d", "mcast_1d_in0", "mcast_1d_in1")


def shape_of(row: Row) -> tuple[int, int, int]:
    return int(row["M"]), int(row["K"]), int(row["N"])


def config_of(row: Row) -> Config:
    if row["program"] not in PROGRAMS:
        raise unknown("program", row["program"], PROGRAMS)
    share, block = (
        (int(row[a]), int(row[b])) for a, b in (("per_core_M", "per_core_N"), ("out_block_h", "out_block_w"))
    )
    return Config(row["program"], share, block, int(row["in0_block_w"]))


def sharded_of(row: Row) -> frozenset[str]:
    return frozenset(
        name for name, column in zip("abc", ("in0", "in1", "out"), strict=True) if row[column].startswith("L1")
    )


def experiment(row: Row, target: str = "") -> Experiment:
    m, k, n = shape_of(row)
    setup = (("chip.array.shape", (int(row["grid_x"]), int(row["grid_y"]))),)
    kernel = matmul.trace({"a": Tensor((m, k), row["dtype"]), "b": Tensor((k, n), row["dtype"])}).kernel
    problem = Problem.of(kernel, machine_for(target or preset_of(row), setup), Options(row["fidelity"], "bf16"))
    program = lower(problem, matmul_plan(problem, config_of(row), sharded_of(row)))
    return Experiment(row, program, setup, lambda trace: trace.math_cycles)


def fitted_shapes(rows: Sequence[Row]) -> set[tuple[int, int, int]]:
    """Every other shape of one chip's rows, by size, short of the largest two. The rest only score."""
    shapes = sorted({shape_of(row) for row in rows}, key=lambda shape: (shape[0] * shape[1] * shape[2], shape))
    return set(shapes[:-2][::2])
