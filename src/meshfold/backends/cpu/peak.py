"""The rate of multiply-adds that one core of this computer reaches when it does nothing else."""

import ctypes
import time
from functools import cache

from llvmlite import ir

from meshfold.backends.cpu.code import FLOAT, I64, POINTER, Code, vector
from meshfold.backends.cpu.functions import multiply_add
from meshfold.machine.host import own_instruction_set
from meshfold.support import jit

_CHAINS = 12
"""Independent sums: enough to hide the latency of two units, and few enough for 16 registers."""
_STEPS = 50_000
_TRIES = 100


@cache
def _probe() -> jit.Loaded:
    module, own = ir.Module("peak"), own_instruction_set()
    code, kind = Code(module, "probe", values=POINTER, steps=I64), vector(FLOAT, own.lanes)
    places = [code.at(code.arguments[0], n, kind) for n in range(_CHAINS)]
    chains = [code.variable(code.load(place, typ=kind, align=4)) for place in places]
    factor = code.load(places[0], typ=kind, align=4)
    with code.loop(code.arguments[1]):
        for chain in chains:
            code.store(multiply_add(code, factor, factor, code.load(chain, typ=kind)), chain)
    for chain, place in zip(chains, places, strict=True):
        code.store(code.load(chain, typ=kind), place, align=4)
    code.ret_void()
    return jit.Loaded(jit.object_code(str(module), own.triple, own.model, own.features), ["probe"])


@cache
def multiply_adds_per_second() -> float:
    lanes = own_instruction_set().lanes
    probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_probe().addresses["probe"])
    values, times = (ctypes.c_float * (_CHAINS * lanes))(), []
    for _ in range(_TRIES):
        start = time.perf_counter()
        probe(values, _STEPS)
        times.append(time.perf_counter() - start)
    return _STEPS * _CHAINS * lanes / min(times)
