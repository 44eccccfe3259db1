"""Writes the machine file of the computer that meshfold runs on.

The cores, caches and instruction set are read from the system. The rates are typical of recent
processors: they only rank plans, and the best of those are then timed.
"""

import math
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from meshfold.machine.schema import MAX_SIDE


class InstructionSet(NamedTuple):
    triple: str
    model: str
    features: str
    lanes: int
    registers: int


class _Cache(NamedTuple):
    size: int
    line_bytes: int
    ways: int
    shared_by: int


INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        "x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512f,+avx512vl,+avx512bw,+avx512dq,+f16c", 16, 32
    ),
    "avx2": InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma,+f16c", 8, 16),
    "neon": InstructionSet("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32),
}
TARGETS = ("cpu", *(f"cpu-{name}" for name in INSTRUCTION_SETS))

_CPU = Path("/sys/devices/system/cpu/cpu0")
_USUAL_CACHES = {1: _Cache(32 << 10, 64, 8, 1), 2: _Cache(512 << 10, 64, 8, 1), 3: _Cache(8 << 20, 64, 16, 4)}
"""By level. These and the next two are for systems that do not say."""
_USUAL_TLB_ENTRIES = 1536
_USUAL_GHZ = 3.0
_BYTES_PER_CYCLE = {1: 64, 2: 28, 3: 14}
"""Of a cache, by its level."""
_PEAK_RATE_OF_A_THREAD = 128
"""In bytes a cycle. No plan beats it, even on tensors that start in the nearest cache."""
_DRAM_RATE_OF_A_THREAD, _DRAM_RATE = 5, 32
"""The bytes a cycle that one thread sustains from DRAM, and the most that all do."""

_TEMPLATE = """\
# Cores, caches and the instruction set are this computer's. Rates are assumed.
format = 1
name = "{name}"
description = "{description}"
clock_ghz = {clock}
levels = ["chip", "core"]

[chip.memory]
name = "dram"
size = "1 TiB"
bytes_per_cycle = {peak}  # tensors may start in the caches
efficiency = {efficiency}

[chip.array]
shape = [{threads}, 1]  # the threads

[chip.networks.bus]
bytes_per_cycle = 64

[core.memory]  # a thread's working space, which its caches serve
name = "workspace"
size = "64 MiB"
bytes_per_cycle = 64
alignment = 64

[core.movers.copy]

[core.datapath]
registers = {register_bytes}

[core.matrix]  # two multiply-add pipes
shape = [1, {columns}, 1]
cycles = {{ default = 1 }}

[core.vector]
lanes = {isa.lanes}

[core.vector.cycles]
default = 0.5
div = 4
recip = 4
sqrt = 5
rsqrt = 9
exp = 7
exp2 = 7
sigmoid = 11
tanh = 9
erf = 10
log = 12
log2 = 12
sin = 100
cos = 100
pow = 200

[core.processor]
triple = "{isa.triple}"
model = "{isa.model}"
features = "{isa.features}"
tlb_reach = {tlb_reach}
caches = [
{caches}
]
"""


@cache
def own_instruction_set() -> InstructionSet:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    triple = binding.get_process_triple()
    # Any other processor has vectors of 128 bits.
    lanes, registers = 4, 32 if triple.startswith(("aarch64", "arm64")) else 16
    for known in INSTRUCTION_SETS.values():
        if all(features.get(name.removeprefix("+")) for name in known.features.split(",")):
            lanes, registers = known.lanes, known.registers
            break
    return InstructionSet(triple, binding.get_host_cpu_name(), features.flatten(), lanes, registers)


def lacking(triple: str, features: str) -> list[str]:
    """What this computer would need to run code for another."""
    own = own_instruction_set()
    wanted, architecture = (each.partition("-")[0].replace("arm64", "aarch64") for each in (triple, own.triple))
    if wanted != architecture:
        return [wanted]
    return [each[1:] for each in features.split(",") if each.startswith("+") and each not in own.features.split(",")]


@cache
def host_text(target: str) -> str:
    """`cpu-avx2` and its like have the host's cores and caches, with another instruction set."""
    isa = INSTRUCTION_SETS.get(target.removeprefix("cpu-")) or own_instruction_set()
    if not lacking(isa.triple, isa.features):
        isa = isa._replace(triple=own_instruction_set().triple)
    threads = _threads()
    peak_rate = _PEAK_RATE_OF_A_THREAD * threads
    dram_rate = min(_DRAM_RATE_OF_A_THREAD * threads, _DRAM_RATE)
    tlb = re.search(r"TLB size\s*: (\d+) 4K", _read(Path("/proc/cpuinfo")))
    caches = [
        f'    {{ name = "l{level}", size = {size}, line_bytes = {line}, ways = {ways}, shared_by = {cores}, '
        f"bytes_per_cycle = {_BYTES_PER_CYCLE[level]} }},"
        for level, (size, line, ways, cores) in sorted((_caches() or _USUAL_CACHES).items())
    ]
    return _TEMPLATE.format(
        name=target,
        description=f"this computer, natively: {threads} threads, {isa.model}, {isa.lanes} lanes",
        clock=_clock_ghz(),
        peak=peak_rate,
        efficiency=round(dram_rate / peak_rate, 6),
        threads=threads,
        isa=isa,
        register_bytes=4 * isa.lanes * isa.registers,
        columns=2 * isa.lanes,
        tlb_reach=4096 * (int(tlb[1]) if tlb else _USUAL_TLB_ENTRIES),
        caches="\n".join(caches),
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _threads() -> int:
    """One for each physical core that this process may use, within its container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(_CPU.with_name(f"cpu{n}") / "topology/thread_siblings_list") or n for n in allowed}
    quota = re.fullmatch(r"(\d+) (\d+)", _read(Path("/sys/fs/cgroup/cpu.max")))
    return min(len(cores), MAX_SIDE, math.ceil(int(quota[1]) / int(quota[2])) if quota else MAX_SIDE)


def _caches() -> dict[int, _Cache]:
    found = {}
    for folder in _CPU.glob("cache/index*"):
        names = ("level", "size", "coherency_line_size", "ways_of_associativity")
        figures = [_read(folder / name).removesuffix("K") for name in names]
        if _read(folder / "type") != "Instruction" and all(each.isdecimal() and int(each) for each in figures):
            level, kibibytes, line, ways = map(int, figures)
            sharers = int(_read(folder / "shared_cpu_map").replace(",", "") or "1", 16).bit_count()
            if level in _BYTES_PER_CYCLE:
                found[level] = _Cache(kibibytes << 10, line, ways, max(sharers, 1))
    return found


def _clock_ghz() -> float:
    if (kilohertz := _read(_CPU / "cpufreq/cpuinfo_max_freq")).isdecimal():
        return round(int(kilohertz) / 1e6, 1)
    megahertz = re.search(r"cpu MHz\s*: (\d+)", _read(Path("/proc/cpuinfo")))
    return round(int(megahertz[1]) / 1e3, 1) if megahertz else _USUAL_GHZ
