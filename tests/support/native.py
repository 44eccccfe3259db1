"""Runs kernels natively between guard bytes, against the reference interpreter."""

import math
import random

import numpy as np

from meshfold.backends.cpu import INSTRUCTIONS
from meshfold.backends.cpu.executable import Executable
from meshfold.driver.intercepting import intercepting
from meshfold.dtypes import f32
from meshfold.errors import Error
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge
from meshfold.machine.load import load_machine
from meshfold.plan.legality import check_plan
from meshfold.plan.native import packings
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import Problem

GUARD = 256
THREADS = {"chip.array.shape": [3, 1]}


def machine(lanes=None, target="cpu"):
    """LLVM splits vectors that are wider than the computer's, so each width's code runs anywhere."""
    width = (
        {"core.vector.lanes": lanes, "core.datapath.registers": 128 * lanes, "core.matrix.shape": [1, 2 * lanes, 1]}
        if lanes
        else {}
    )
    return load_machine(target, THREADS | width)


def run_guarded(executable, tensors):
    """The guards are NaN to whatever reads them, and show whatever writes them."""
    rooms = {name: np.full(array.nbytes + 2 * GUARD, 0xFF, np.uint8) for name, array in tensors.items()}
    placed = {name: rooms[name][GUARD:-GUARD].view(array.dtype).reshape(array.shape) for name, array in tensors.items()}
    for name, array in tensors.items():
        placed[name][...] = array
    references = interpret(executable.problem.kernel, tensors, f32)
    executable.run(placed)
    for name, room in rooms.items():
        assert (room[:GUARD] == 0xFF).all() and (room[-GUARD:] == 0xFF).all(), f"wrote outside {name}"
        if name in references:
            verdict = judge(placed[name], *references[name], executable.problem.tensors[name].dtype)
            assert verdict.ok, (name, verdict)
            tensors[name][...] = placed[name]
        else:
            assert placed[name].tobytes() == tensors[name].tobytes(), f"changed {name}"


def natively(function, arguments, machine, choose_plan):
    """Calls a kernel or a host function, with each launch planned by `choose_plan(problem)`."""

    def launch(kernel, tensors, variants=None):
        problem = Problem.of(kernel, machine, instructions=INSTRUCTIONS)
        plan = choose_plan(problem)
        try:
            run_guarded(Executable.of(problem, plan), tensors)
        except AssertionError as error:
            error.add_note(str(plan))
            raise

    with intercepting(launch):
        return function(**arguments)


def random_plan(problem, seed):
    """Drawn from all that a processor allows, independently of the search."""
    draw = random.Random(seed)
    while True:
        spread = draw.sample([*problem.kernel.grid, *problem.splittable], draw.randint(0, 1))
        fold = tuple(MeshDimension(axis, draw.randint(2, 3)) for axis in spread)
        moves = {
            name: Move(
                "copy",
                depth=draw.randint(1, 2),
                hold="" if named.is_store else draw.choice(["", "", *problem.kernel.grid[-2:], *named.loops]),
                pack=draw.choice(packings(problem, named)),
            )
            for name, named in problem.accesses.items()
        }
        level = LevelPlan(
            blocks={axis: _block(draw, problem, axis) for axis in problem.axes},
            order=tuple(draw.sample(problem.kernel.grid, len(problem.kernel.grid))),
            fold=fold,
            width=3,
            deal=draw.choice(["blocked", "cyclic", "snake"]),
            combine=draw.choice(["chain", "tree"]),
            registers=draw.choice([None, (2, 1), (3, 2), (2, 3)]),
            moves=moves,
        )
        plan = Plan("any", {"core": level}, {name: problem.default_placement(name) for name in problem.tensors})
        try:
            check_plan(problem, plan)
        except Error:
            continue
        return plan


def _block(draw, problem, axis):
    granule = problem.granules[axis]
    units = 1 if problem.kernel.axes[axis].block else math.ceil(problem.extents[axis] / granule)
    return granule * draw.choice([units, draw.randint(1, units)])
