"""Small machines that between them have every structural feature."""

from functools import cache

from hypothesis import strategies as st

from meshfold.machine.load import load_machine, parse_machine

CORE = """
[core.memory]
name = "l1"
size = "256 KiB"
bytes_per_cycle = 32
[core.movers.load]
[core.movers.store]
[core.datapath]
tile = {tile}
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


def _machine(levels, *tables, tile=(8, 8)):
    return f"clock_ghz = 1\nlevels = {levels}\n" + "".join(tables) + CORE.format(tile=list(tile))


MULTICAST = 'multicast = "rectangle"'
TEXTS = {
    "mesh": _machine(
        ["chip", "core"], _level("chip", (4, 3), "dram", 'multicast = "lattice"\nreduction = true'), tile=(1, 1)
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


def draw_machine(draw):
    """One of those above, or one with a drawn nest of levels, arrays, networks and tile."""
    if name := draw(st.sampled_from([*NAMES, "small-wormhole", "small-spyre", *[None] * 8])):
        return machine(name)

    def level(name, memory, most):
        shape = draw(st.integers(1, most)), draw(st.integers(1, most))
        topology = draw(st.sampled_from(["mesh", "torus"]))
        multicast = draw(st.sampled_from(["", MULTICAST, 'multicast = "lattice"', MULTICAST + "\nreduction = true"]))
        return _level(name, shape, memory, f'topology = "{topology}"\n{multicast}')

    nests = [
        {"chip": ("dram", 4)},
        {"chip": ("dram", 2), "cluster": ("l2", 2)},
        {"system": ("", 2), "chip": ("dram", 2)},
    ]
    nest = draw(st.sampled_from([nests[0], *nests]))
    tables = [level(name, *traits) for name, traits in nest.items()]
    return _parsed(
        _machine(
            [*nest, "core"], *tables, tile=draw(st.sampled_from([(8, 8), (1, 1), (16, 16), (1, 8), (8, 16), (16, 8)]))
        )
    )


@cache
def _parsed(text):
    return parse_machine(text, "drawn.toml")
