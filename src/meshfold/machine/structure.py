"""The rules that tie a machine file's tables to each other, and the limits on its size."""

from collections.abc import Iterator

from meshfold.machine.machine import COMPUTE, Machine

MAX_CORES = 1 << 16
MAX_ROUTERS_A_SIDE = 300
"""The table in `routes` grows as the cube of this."""


def structural_problems(machine: Machine) -> Iterator[tuple[str, str]]:
    """Keys, and what is wrong with each. A check may rely on those before it having passed."""
    if len(machine.names) != len(machine.header.levels):
        yield "levels", "names a level twice"
    for part in ("memory", "matrix", "vector"):
        if getattr(machine.core, part) is None:
            yield f"{machine.leaf}.{part}", "is missing: the innermost level computes, from a memory of its own"
    for name in machine.names[:-1]:
        level = machine.levels[name]
        for part in ("array", "networks"):
            if not getattr(level, part):
                yield f"{name}.{part}", "is missing: each outer level has an array of the next, and a network"
        if level.matrix or level.vector:
            yield name, f"has compute units, which belong in the innermost level, {machine.leaf}"
    if machine.core.array or machine.core.networks:
        yield machine.leaf, "is the innermost level, so it has no array and no networks"
    if machine.home == machine.leaf:
        yield f"{machine.names[0]}.memory", "is missing: tensors need a memory outside the cores"
    if machine.instances(machine.leaf) > MAX_CORES:
        yield "levels", f"hold {machine.instances(machine.leaf):,} cores; the limit is {MAX_CORES:,}"
    if machine.is_native and (len(machine.names), machine.tile) != (2, (1, 1)):
        yield f"{machine.leaf}.processor", "needs a machine of two levels, without tiles"
    if machine.is_native and machine.vector.lanes not in (4, 8, 16):
        yield f"{machine.leaf}.vector.lanes", "must be 4, 8 or 16 for a processor"
    yield from _mesh_problems(machine)
    for name in machine.staged:
        yield from _mover_problems(machine, name)
    for name in machine.names[1:]:
        yield from _position_problems(machine, name)
    if machine.kinds:
        yield from _kind_problems(machine)


def _kind_problems(machine: Machine) -> Iterator[tuple[str, str]]:
    key, kinds = f"{machine.leaf}.kinds", machine.kinds.values()
    if machine.is_native or any(level.chips for level in machine.levels.values()):
        yield key, "are for one simulated chip. Leave out the processor, or the table of chips"
    if machine.leaf in machine.kinds:
        yield f"{key}.{machine.leaf}", "has the name of the array's other cores; choose another"
    taken = sum(kind.columns for kind in kinds), sum(kind.rows for kind in kinds)
    if all(taken):
        yield key, "take both columns and rows. Give them all columns, or all rows"
    for what, count, most in zip(("columns", "rows"), taken, machine.array(machine.leaf).shape, strict=True):
        if count > most:
            yield key, f"take {count} {what}, and the array has {most}"
    for part in machine.parts:
        if _shared_by_kinds(part) != _shared_by_kinds(machine):
            yield (
                f"{key}.{part.kind}",
                "differs in its tile, packer, blocks, or its memory's name or alignment. Tensors pass between the "
                "kinds, so those must be alike",
            )


def _shared_by_kinds(machine: Machine) -> tuple[object, ...]:
    memory = machine.memory(machine.leaf)
    return machine.tile, machine.has_packer, machine.core.datapath.blocks, memory.name, memory.alignment


def _mesh_problems(machine: Machine) -> Iterator[tuple[str, str]]:
    for name, level in machine.levels.items():
        if not level.chips:
            continue
        if machine.names[:-2] != (name,) or not machine.levels[machine.names[1]].memory:
            yield f"{name}.chips", "belongs in the outermost of three levels, whose instances have memories"
        if level.chips.reserved >= (usable := machine.memory(machine.leaf).usable):
            yield f"{name}.chips.reserved", f"must be less than the {usable:,} bytes that a core has free"


def _mover_problems(machine: Machine, name: str) -> Iterator[tuple[str, str]]:
    movers, outer = machine.levels[name].movers, machine.parent(name)
    if not movers:
        yield f"{name}.movers", f"is missing: nothing can bring data from {outer} to {machine.memory(name).name}"
    fed_by = dict(zip(machine.staged, (machine.home, *machine.staged), strict=False))
    source, inner = machine.memory(fed_by[name]).name, machine.memory(name).name
    for inward, ends in ((True, f"{source} to {inner}"), (False, f"{inner} to {source}")):
        if not machine.movers(name, inward):
            yield f"{name}.movers", f"has no mover whose direction lets it take data from {ends}"
    if COMPUTE in movers:
        yield f"{name}.movers.{COMPUTE}", "has the name of the engine that computes; choose another"
    networks = list(machine.levels[outer].networks)
    for mover, table in movers.items():
        if table.network and table.network not in networks:
            yield f"{name}.movers.{mover}.network", f"is '{table.network}', but {outer} has {', '.join(networks)}"


def _position_problems(machine: Machine, name: str) -> Iterator[tuple[str, str]]:
    outer = machine.parent(name)
    width, height = machine.routers(name)
    if max(width, height) > MAX_ROUTERS_A_SIDE and not machine.is_native:
        yield f"{outer}.array", f"spans {width}x{height} routers; the limit is {MAX_ROUTERS_A_SIDE} a side"
    for x, y in machine.occupied(name):
        if x >= width or y >= height:
            yield f"{outer}.array.routers", f"is {width}x{height}, which does not reach position ({x}, {y})"
    memory = machine.levels[outer].memory
    count = len(memory.banks) if memory else 0
    for label, network in machine.levels[outer].networks.items():
        if network.banks and len(network.banks) != count:
            yield f"{outer}.networks.{label}.banks", f"has {len(network.banks)} positions for {count} banks"
