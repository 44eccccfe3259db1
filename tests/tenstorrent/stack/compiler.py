"""Stands in for the g++ of SFPI 7, which the current ttnn expects, by calling that of SFPI 6.12."""

import os
import sys

ROOT = os.path.dirname(os.path.abspath(__file__))
GXX = f"{ROOT}/sfpi/compiler/bin/riscv32-tt-elf-g++"
UNKNOWN_FLAGS = ("-ftt-", "-mtt-", "-mno-tt-", "-Werror", "-Wno-error=")
SOURCES = {
    "substitutes.o": "toolchain/substitutes.cpp",
    "noc.o": "firmware/src/tt-1xx/{chip}/noc.c",
    "tdma_xmov.o": "firmware/src/tt-1xx/tdma_xmov.c",
}


def rebuilt(shipped):
    """The wheel's link-time objects are in a newer GCC's format, so they are made again from its sources."""
    import subprocess

    wheel, _, rest = shipped.partition("/runtime/hw/lib/")
    chip, name = rest.split("/")
    target = f"{ROOT}/objects/{chip}-{name}"
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        hardware = f"{wheel}/tt_metal/hw"
        family = f"{hardware}/inc/internal/tt-1xx"
        folders = [wheel, f"{wheel}/tt_metal/hostdevcommon/api", f"{hardware}/inc", f"{hardware}/inc/internal", family]
        folders += [f"{family}/{chip}{part}" for part in ("", "/noc", "/wormhole_b0_defines")]
        flags = ["-w", "-Os", "-flto", "-std=c++20", "-fno-exceptions", "-fno-tree-loop-distribute-patterns"]
        flags += [f"-mcpu=tt-{chip[0]}h", "-DTENSIX_FIRMWARE", f"-DARCH_{chip.upper()}"]
        source, draft = f"{hardware}/{SOURCES[name].format(chip=chip)}", f"{target}.{os.getpid()}"
        subprocess.run([GXX, *flags, *(f"-I{each}" for each in folders), "-c", source, "-o", draft], check=True)
        os.replace(draft, target)
    return target


def translated(argument):
    if argument.startswith(UNKNOWN_FLAGS):
        return []
    if argument == "-std=c++17":
        return ["-std=c++20"]
    if argument.startswith("-mcpu=tt-") and argument.endswith("-tensix"):
        return [argument.removesuffix("-tensix"), f"-D__riscv_xtttensix{argument.split('-')[2]}=1"]
    if "/runtime/hw/lib/" in argument and os.path.basename(argument) in SOURCES:
        return [rebuilt(argument)]
    return [argument]


if __name__ == "__main__":
    os.execv(GXX, [GXX, "-w", *(word for argument in sys.argv[1:] for word in translated(argument))])
