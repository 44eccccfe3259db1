"""The rules that a Plan must obey on a kernel and a machine. Whether it fits is known after lowering."""

from collections import Counter
from collections.abc import Collection, Iterable

from meshfold.errors import Error, infeasible_if_refused, unknown
from meshfold.plan.native import check_native
from meshfold.plan.nest import Nest
from meshfold.plan.plan import LevelPlan, Placement, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Loop


@infeasible_if_refused()
def check_plan(problem: Problem, plan: Plan) -> Nest:
    """The plan's loop nest. Raises Infeasible, naming the key at fault, if the plan is not legal."""
    _check_keys("levels", "level", plan.levels, problem.levels)
    _check_keys("tensors", "tensor", plan.tensors, problem.tensors)
    for tensor, placement in plan.tensors.items():
        check_placement(problem, tensor, placement)
    _check_home_room(problem, plan)
    for name, level in plan.levels.items():
        check_level(problem, name, level)
    nest = Nest(problem, plan)
    _check_splits(nest)
    for name in problem.machine.staged:
        for access in problem.accesses.values():
            _check_move(nest, name, access)
        _check_multicast_movers(nest, name)
    return nest


def _check_keys(key: str, what: str, given: Iterable[str], wanted: Collection[str]) -> None:
    counts = Counter(iter(given))  # Given a mapping itself, it would take the values for counts.
    for name in counts:
        if name not in wanted:
            raise unknown(what, name, wanted, key)
    for name in wanted:
        if counts[name] != 1:
            raise Error(f"{key} must name each of {', '.join(wanted)} once; it has {name} {counts[name]} times.")


@infeasible_if_refused()
def check_placement(problem: Problem, tensor: str, placement: Placement) -> None:
    machine = problem.machine
    default = problem.default_placement(tensor)
    if (placement.format or "tiles") != default.format:
        raise Error(
            f"tensors.{tensor}.format is {placement.format}, but {tensor} lies in {default.format}. Plan it again."
        )
    if default.format == "rows":
        rows = placement.page[0] if problem.may_shard_rows(tensor) and placement.memory != default.memory else 1
        if (placement.page, placement.pitch) != ((rows, default.page[1]), default.pitch):
            raise Error(f"tensors.{tensor} lies in rows, so its page must be {rows}x{default.page[1]} and its pitch 1.")
    elif any(side % edge for side, edge in zip(placement.page, machine.tile, strict=True)):
        (height, width), (rows, columns) = machine.tile, placement.page
        raise Error(f"tensors.{tensor}.page must be whole tiles of {height}x{width}; it is {rows}x{columns}.")
    if not machine.memory(problem.level_of(placement)).keeps_tensors:
        raise Error(f"tensors.{tensor}.memory: {placement.memory} keeps nothing between launches. Use --layout dram.")
    if problem.level_of(placement) == machine.leaf and len(machine.staged) > 1:
        raise Error(
            f"tensors.{tensor}.memory: blocks reach {placement.memory} through "
            f"{machine.memory(machine.staged[0]).name}, so tensors must live outside that."
        )


def _check_home_room(problem: Problem, plan: Plan) -> None:
    machine = problem.machine
    memory = machine.memory(machine.home)
    need = len(memory.banks) * sum(
        problem.bytes_per_bank(tensor, placement)
        for tensor, placement in plan.tensors.items()
        if placement.memory == memory.name
    )
    if need > memory.usable:
        raise Error(
            f"the tensors need {need:,} bytes of {memory.name}, which has {memory.usable:,}: "
            f"{need - memory.usable:,} short. Use smaller tensors, or raise {machine.home}.memory.size."
        )


def check_level(problem: Problem, name: str, level: LevelPlan) -> None:
    machine = problem.machine
    _check_keys(f"{name}.blocks", "axis", level.blocks, problem.axes)
    _check_keys(f"{name}.order", "grid axis", level.order, problem.kernel.grid)
    _check_keys(f"{name}.moves", "access", level.moves, problem.accesses if name in machine.staged else ())
    for axis, block in level.blocks.items():
        check_block(problem, name, axis, block)
    check_fold(problem, name, level)
    _check_places(problem, name, level)
    check_native(problem, name, level)
    for access, move in level.moves.items():
        able = machine.movers(name, inward=not problem.accesses[access].is_store)
        if move.mover not in able:
            raise unknown("mover", move.mover, able, f"{name}.moves.{access}.mover")
    count = machine.levels[name].datapath.count
    if level.datapaths > count:
        raise Error(f"{name}.datapaths is {level.datapaths}, but each {name} has {count}. Use that or fewer.")


def check_block(problem: Problem, level: str, axis: str, block: int) -> None:
    granule, extent = problem.granules[axis], problem.extents[axis]
    key = f"{level}.blocks.{axis} is {block}"
    if problem.kernel.axes[axis].block and level == problem.machine.leaf:
        if min(block, extent) != min(granule, extent):
            raise Error(f"{key}, but the kernel's result depends on that block being {granule}. Use {granule}.")
    elif block % granule and block < extent:
        raise Error(f"{key}, but {problem.machine.name} works on multiples of {granule} along {axis}. Use one.")


def check_fold(problem: Problem, name: str, level: LevelPlan) -> None:
    for axis, size in level.fold:
        if axis not in problem.axes:
            raise unknown("axis", axis, problem.axes, f"{name}.fold")
        if size < 1:
            raise Error(f"{name}.fold spreads {axis} over {size} instances, which would omit the work. Use 1 or more.")
        if size > 1 and axis not in problem.kernel.grid and axis not in problem.splittable:
            raise Error(
                f"{name}.fold splits the loop over {axis}, which must run in order on one core. To be split, "
                "each loop over its axis must be outermost, and either have a combine and no stores, or carry nothing."
            )
    columns, rows = problem.machine.array(name).shape
    line, lines = (columns, rows) if level.along == "x" else (rows, columns)
    if min(level.width, level.used) > line or -(-level.used // level.width) > lines:
        raise Error(
            f"{name}.fold lays {level.used} instances in lines of {level.width} along {level.along}, but "
            f"{problem.machine.name} has {columns} columns and {rows} rows. Use a smaller fold or another width."
        )


def _check_places(problem: Problem, name: str, level: LevelPlan) -> None:
    if not level.at:
        return
    machine, (columns, rows) = problem.machine, problem.machine.array(name).shape
    if len(machine.names) > 2 or not machine.has_packer or level.swap_from or level.combine == "network":
        raise Error(
            f"{name}.at is for one chip of cores with packers, without swap_from or sums in the network. Clear it."
        )
    if len(set(level.at)) != len(level.at) or len(level.at) != level.used:
        raise Error(f"{name}.at must have {level.used} different places, one for each instance of the fold.")
    for x, y in level.at:
        if x >= columns or y >= rows:
            raise Error(f"{name}.at has {x}x{y}, and {machine.name} has {columns} columns and {rows} rows, from 0.")


def _check_splits(nest: Nest) -> None:
    problem, machine, split = nest.problem, nest.machine, nest.split_axes()
    if len(split) > 1:
        raise Error(f"the folds split the loops over {' and '.join(split)}. Split only one.")
    for axis in split:
        remaining = problem.extents[axis]
        for name, level in nest.levels.items():
            spread, cut = level.spread(axis), nest.cuts[Loop(axis, name)]
            remaining = min(remaining - (spread - 1) * cut.share, cut.block)
            if remaining <= 0:
                raise Error(
                    f"{name}.fold splits {axis} into {spread} shares of {cut.share}, which leaves the last "
                    "empty. Split it fewer ways."
                )
            if spread > 1 and not machine.network(name, 0).peers:
                raise Error(f"{name}.fold splits {axis}, but no path joins one {name} to another. Do not split it.")
            if spread > 1 and level.combine == "network":
                network = machine.network(name, machine.network_index(machine.leaf, merging_mover(nest)))
                grid = nest.grids[name]
                if not network.reduction or not problem.merges_by_sum(axis):
                    raise Error(f"{name}.combine: the network cannot merge {axis}'s results. Use tree or chain.")
                if not grid.can_multicast(grid.dimensions_of(axis), network.multicast):
                    raise Error(f"{name}.combine: the cores that split {axis} are no group that the network knows.")


def merging_mover(nest: Nest) -> str:
    """Partial results travel by the mover that writes the results."""
    store = next(access.name for access in nest.problem.accesses.values() if access.is_store)
    return nest.levels[nest.machine.leaf].moves[store].mover


def _check_move(nest: Nest, name: str, access: NamedAccess) -> None:
    key, move = f"{name}.moves.{access.name}", nest.levels[name].moves[access.name]
    if move.hold and access.is_store:
        raise Error(f"{key}.hold: a store is written as soon as it is complete, so it cannot be held. Clear it.")
    residency = nest.residency(access, name)
    if early := [loop.axis for loop in residency.held if loop.axis in nest.problem.stops]:
        raise Error(f"{key}.hold keeps blocks across the loop over {early[0]}, which may end early. Clear it.")
    if move.ahead and (access.is_store or name != nest.machine.staged[0] or (move.depth < 2 and not move.hold)):
        raise Error(f"{key}.ahead needs a load straight from its tensor, and a depth of 2 or more. Clear it.")
    if move.behind and (not access.is_store or move.depth < 2):
        raise Error(f"{key}.behind needs a store, and a depth of 2 or more. Clear it.")
    running = [loop for loop in residency.loops if nest.cuts[loop].trips > 1]
    inner = [loop for loop in running if loop not in residency.moving]
    within = running[running.index(inner[0]) :] if inner else []
    late = [loop for loop in within if loop not in inner]
    if access.is_store and late:
        raise Error(
            f"{key}: loop {late[0]} moves on before loop {inner[0]} has finished a block of {access.name}. "
            f"Make {name}.blocks.{late[0].axis} whole, or {name}.blocks.{inner[0].axis} a single wave."
        )
    network = nest.machine.network(name, nest.machine.network_index(name, move.mover))
    for mode, dimensions in nest.stages(access, name):
        if not network.peers:
            raise Error(f"{key}.share is {mode}, but no path joins one {name} to another. Use separate.")
        if mode == "multicast" and not nest.grids[name].can_multicast(dimensions, network.multicast):
            raise Error(
                f"{key}.share: the instances along {nest.levels[name].fold[dimensions[0]]} are not a group that "
                f"this network can multicast to (it supports: {network.multicast}). Use forward or separate."
            )


def _check_multicast_movers(nest: Nest, name: str) -> None:
    machine = nest.machine
    movers: dict[int, set[str]] = {}
    for access, move in nest.levels[name].moves.items():
        if any(stage.mode == "multicast" for stage in nest.stages(nest.problem.accesses[access], name)):
            movers.setdefault(machine.network_index(name, move.mover), set()).add(move.mover)
    for index, users in movers.items():
        limit = machine.network(name, index).multicast_movers
        if len(users) > limit:
            raise Error(
                f"{name}.moves: {' and '.join(sorted(users))} multicast on one network, where more than {limit} "
                "can hang. Give the multicasts to one mover, or to movers on different networks."
            )
