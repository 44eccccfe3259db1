"""Emits a planned case as Dataflow IR, and judges what the independent interpreter makes of it."""

import numpy as np

from meshfold.backends import dfir
from meshfold.backends.output import write_files
from meshfold.backends.request import Item, Request, Version
from meshfold.ir.interpreter import interpret
from meshfold.ir.module import Launch, Module, variables_for
from meshfold.ir.verdict import judge
from meshfold.lowering.pipeline import lower
from meshfold.search.module import plan_memory
from support.dfir import execute


def emitted(problem, plan, program, folder):
    if (expanded := problem.for_backend(dfir.INSTRUCTIONS, legalizes=False)) is not problem:
        problem, program = expanded, lower(expanded, plan)
    tensors = problem.tensors
    module = Module("case", tensors, variables_for(tensors, {}, []), [Launch.by_name(problem.kernel)])
    memory = plan_memory(module, {}, {})
    request = Request(module, memory, [Item(problem, [Version(plan, program, 0, "")])])
    for obstacle in dfir.check(request):
        raise obstacle
    write_files(folder, dfir.emit(request))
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
