"""A Hypothesis strategy that draws from the whole space of plans, independently of the search."""

from dataclasses import replace

from hypothesis import strategies as st

from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Placement, Plan

MODES = st.lists(st.sampled_from(["multicast", "forward", "separate"]), min_size=1, max_size=2).map(tuple)
FETCHERS = st.sampled_from(["first", "last", "diagonal", "antidiagonal", "turn", "owner"])


def draw_plan(draw, problem):
    levels = {name: _draw_level(draw, problem, name) for name in problem.levels}
    tensors = {name: _draw_placement(draw, problem, name) for name in problem.tensors}
    return Plan(problem.kernel.title.data, levels, tensors)


def _draw_level(draw, problem, name):
    machine = problem.machine
    along = draw(st.sampled_from("xy"))
    line, lines = machine.array(name).shape[:: 1 if along == "x" else -1]
    width = line - draw(st.sampled_from([0, 0, 0, 1] if line > 1 else [0]))
    spreadable = [axis for axis in (*problem.kernel.grid, *problem.splittable) if problem.extents[axis] > 1]
    fold, room = [], width * lines
    while spreadable and room > 1 and len(fold) < 3 and draw(st.integers(0, 5)) < 5:
        fold.append(MeshDimension(draw(st.sampled_from(spreadable)), draw(st.integers(2, min(room, 4)))))
        room //= fold[-1].size
    blocks = {}
    for axis in problem.axes:
        granule = problem.granules[axis]
        least = max(1, problem.extents[axis] // granule // 5)
        fixed = problem.kernel.axes[axis].block and name == machine.leaf
        blocks[axis] = granule * (1 if fixed else least * draw(st.sampled_from([1, 2, 3, 6])))
    moves = {}
    for access in problem.accesses.values() if name in machine.staged else ():
        holds = ["", "", *(() if access.is_store else (*problem.kernel.grid[-2:], *access.loops))]
        moves[access.name] = Move(
            mover=draw(st.sampled_from(machine.movers(name, inward=not access.is_store))),
            depth=draw(st.integers(1, 3)),
            hold=draw(st.sampled_from([""] if set(access.loops) & set(problem.stops) else holds)),
            share=draw(MODES),
            fetcher=draw(FETCHERS),
        )
        if access.is_store and moves[access.name].depth > 1:
            moves[access.name] = replace(moves[access.name], behind=draw(st.booleans()))
        if not access.is_store and name == machine.staged[0] and draw(st.booleans()):
            moves[access.name] = replace(
                moves[access.name], ahead=True, depth=draw(st.integers(1 if moves[access.name].hold else 2, 3))
            )
    combines = ["tree", "chain", "network"] if machine.network(name, 0).reduction else ["tree", "chain"]
    level = LevelPlan(
        blocks=blocks,
        order=tuple(draw(st.permutations(problem.kernel.grid))),
        fold=tuple(fold),
        along=along,
        width=width,
        deal=draw(st.sampled_from(["blocked", "cyclic", "snake"])),
        combine=draw(st.sampled_from(combines)),
        swap_from=draw(st.sampled_from([None, None, (1, 0)])),
        moves=moves,
        datapaths=machine.levels[name].datapath.count,
    )
    return _with_packers_choices(draw, problem, name, level) if machine.has_packer else level


def _with_packers_choices(draw, problem, name, level):
    columns, rows = problem.machine.array(name).shape
    if len(problem.levels) == 1 and level.combine != "network" and draw(st.integers(0, 2)) == 2:
        places = draw(st.permutations([(x, y) for x in range(columns) for y in range(rows)]))
        level = replace(level, at=tuple(places[: level.used]), swap_from=None)
    registers = draw(st.sampled_from([None, None, (1, 3), (2, 1)])) if name == problem.machine.leaf else None
    return replace(level, registers=registers)


def _draw_placement(draw, problem, tensor):
    default, machine = problem.default_placement(tensor), problem.machine
    if draw(st.integers(0, 3)) < 3 or default.format == "rows":
        return default
    memory = draw(st.sampled_from([default.memory, machine.memory(machine.leaf).name][: 3 - len(machine.staged)]))
    page = tuple(edge * draw(st.integers(1, 3)) for edge in machine.tile)
    return Placement(memory, page, -(-problem.padded_shape(tensor)[2] // page[1]) + draw(st.integers(0, 1)), "tiles")
