"""Short ways to plan and run a case."""

import json
import os
import subprocess
import sys

from meshfold.ir.flow import Options
from meshfold.plan.pins import Pins
from meshfold.plan.problem import Problem
from meshfold.search.placements import Boundary
from meshfold.search.search import search
from support import machines
from support.cases import verdict


def examples(usual):
    """How many a property test draws. Set MESHFOLD_EXAMPLES for a long spell."""
    return int(os.environ.get("MESHFOLD_EXAMPLES", usual))


def best(example, target, pins=None, layouts=None, **options):
    machine = machines.machine(target) if isinstance(target, str) else target
    problem = Problem.of(example.kernel, machine, Options(**options))
    return problem, search(problem, Pins(problem, pins or {}), Boundary(layouts or {}))[0]


def checked(example, target, pins=None, layouts=None, **options):
    """Plans a case, checks its values against NumPy, and returns the trial."""
    problem, trial = best(example, target, pins, layouts, **options)
    result = verdict(example, trial.program, problem.machine)
    assert result.ok, (result, trial.plan)
    return trial


def meshfold(*arguments, **options):
    command = [sys.executable, "-m", "meshfold", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def as_json(*arguments, **options):
    finished = meshfold(*arguments, "--json", **options)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)
