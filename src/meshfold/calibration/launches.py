"""Rows for any chip: a source with its inputs and plan file, or a Program that an emitted `op.py` has timed."""

import re
import shlex

from meshfold.calibration.replay import Replay, Run, machine_with, part_of
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.driver.compile import compile_source, open_source
from meshfold.driver.inputs import RandomTensor, described, pairs, parse_input
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.errors import Error
from meshfold.ir.flow import Program
from meshfold.ir.text import from_text
from meshfold.library import KERNELS
from meshfold.machine.machine import COMPUTE
from meshfold.support.files import read_text


def of_source(row: Row, target: str) -> Replay:
    """Files are named from the table's folder."""
    if not row["plan"]:
        raise Error(f"{row}: it has no plan. Give the file that --save-plan wrote for the code that was timed.")
    try:
        words = [word for word in shlex.split(row["inputs"].replace(";", " ")) if word != "-i"]
    except ValueError:
        raise Error(f"{row}: a quote in its inputs is not closed.") from None
    folder, name = row.table.parent, row["source"]
    precision = {key: row[key] for key in ("fidelity", "accumulate", "exp", "storage") if row[key]}
    planner = Planner(target, Settings.of({"plan": folder / row["plan"], **precision}, "column", str(row)))
    source = open_source(name if name in KERNELS or name.startswith("hf:") else str(folder / name))
    inputs = {key: parse_input(key, text) for key, text in pairs("inputs", words).items()}
    inputs |= {key: RandomTensor.like(*each) for key, each in source.omitted(described(inputs)).items()}
    launches = compile_source(source, source.bind((), described(inputs)), planner)._launches
    return Replay([Run(each.program, (each.problem, each.plan)) for each in launches], gaps=len(launches) - 1)


def of_program(row: Row, target: str) -> Replay:
    """It was timed as one of many in a trace, so its time takes in one gap."""
    path = row.table.parent / row["program_file"]
    text = read_text(path)
    program = next(iter(from_text(text, str(path))), None)
    if not isinstance(program, Program) or not program.engines:
        raise Error(f"{path} is no finished Program. Give the program.mlir that emit wrote.")
    machine = machine_with(target, {})
    engines = {(op.engine.data.level, op.engine.data.name) for op in program.engines}
    has_engines = engines <= {(machine.leaf, name) for name in (*machine.core.movers, COMPUTE)}
    if not has_engines or not machine.has_packer or len(machine.levels[machine.home].networks) != 2:
        raise Unrebuildable(f"{row}: its Program is for one chip of Tensix cores, which {machine.name} is not.")
    cores = re.match(r"// For (\d+)x(\d+) cores", text)
    return Replay([Run(program)], part_of(target, row, tuple(map(int, cores.groups())) if cores else ()), gaps=1)
