"""Emits a planned case as Dataflow IR, and judges what the independent interpreter makes of it."""

import numpy as np

from meshfold.backends import dfir
from meshfold.backends.output import write_files
from meshfold.backends.request import Item, Request, Version, Wiring
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge
from support.dfir import execute


def emitted(problem, plan, program, folder):
    wiring = Wiring(problem.tensors, {}, [{name: name for name in problem.tensors}], None)
    write_files(folder, dfir.emit(Request("case", [Item(problem, [Version(plan, program, 0, "")])], lambda: wiring)))
    return folder


def executed(example, machine, folder, **options):
    (output,) = example.kernel.outputs
    references = {}

    def launch(kernel, tensors):
        references.update(interpret(kernel, tensors))
        tensors[output][...] = np.nan
        execute(folder, machine, tensors, **options)

    result = example.traced.call(example.arguments, launch)
    tolerance = references[output].tolerance.reshape(result.shape)
    return judge(result, example.expected, tolerance, example.kernel.tensors[output].dtype)
