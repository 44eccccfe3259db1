"""Small machines that between them have every structural feature."""

from functools import cache

from meshfold.machine.load import load_machine, parse_machine

CORE = """
[core.memory]
name = "l1"
size = "256 KiB"
bytes_per_cycle = 32
[core.movers.load]
[core.movers.store]
[core.datapath]
tile = [{tile}, {tile}]
[core.matrix]
shape = [8, 8, 8]
cycles = {{ default = 4 }}
[core.vector]
lanes = 16
"""


def _level(name, shape, memory="", network=""):
    text = f"[{name}.array]\nshape = {list(shape)}\n[{name}.networks.net]\nbytes_per_cycle = 32\n{network}\n"
    if memory == "dram":
        text += f'[{name}.memory]\nname = "dram"\nsize = "1 GiB"\nbytes_per_cycle = 16\nbanks = [[0, 0], [1, 0]]\n'
    elif memory:
        text += f'[{name}.memory]\nname = "{memory}"\nsize = "2 MiB"\nbytes_per_cycle = 64\n'
        text += f"[{name}.movers.fill]\n[{name}.movers.drain]\n"
    return text


def _machine(levels, *tables, tile=8):
    return f"clock_ghz = 1\nlevels = {levels}\n" + "".join(tables) + CORE.format(tile=tile)


MULTICAST = 'multicast = "rectangle"'
TEXTS = {
    "mesh": _machine(
        ["chip", "core"], _level("chip", (4, 3), "dram", 'multicast = "lattice"\nreduction = true'), tile=1
    ),
    "ring": _machine(["chip", "core"], _level("chip", (6, 1), "dram", 'topology = "torus"')),
    "extra-memory": _machine(
        ["chip", "cluster", "core"], _level("chip", (1, 1), "dram"), _level("cluster", (2, 2), "l2", MULTICAST)
    ),
    "sub-cores": _machine(
        ["chip", "tile", "core"], _level("chip", (2, 2), "dram", MULTICAST), _level("tile", (2, 1), "shared")
    ),
    "two-chips": _machine(
        ["system", "chip", "core"], _level("system", (2, 1)), _level("chip", (2, 2), "dram", MULTICAST)
    ),
}
NAMES = [*TEXTS, "small-wormhole"]


@cache
def machine(name):
    if name == "small-wormhole":
        return load_machine("wormhole", {"chip.array.shape": [4, 2]})
    if name == "small-spyre":
        return load_machine("spyre", {"chip.array.shape": [4, 1], "chip.memory.banks": [[0, 0]]})
    return parse_machine(TEXTS[name], f"{name}.toml") if name in TEXTS else load_machine(name)
