"""What a back end offers the driver, and the ways in which it says no."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from xdsl.ir import Operation

from meshfold.backends.request import Request
from meshfold.dtypes import DType
from meshfold.errors import Error, Fault
from meshfold.ir.flow import Program
from meshfold.ir.tile import Kernel, refuse
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem


def _no_obstacles(problem: Problem, program: Program) -> Iterable[Error]:
    return ()


def _every_decision(problem: Problem, plan: Plan) -> Hashable:
    return repr(plan)


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """As `--to` takes it."""
    instructions: frozenset[str]
    """The element-wise functions that it spells. Any other reaches it as its expansion."""
    obstacles: Callable[[Request], Iterable[Error]]
    """Everything that it cannot spell, each with its source line and a remedy."""
    emit: Callable[[Request], Mapping[str, str | bytes]]
    """File names and their contents, for a request that `check` passes."""
    obstacles_of_plan: Callable[[Problem, Program], Iterable[Error]] = _no_obstacles
    """Those that another plan of the same kernel might not meet."""
    obstacles_of_code: Callable[[Problem, Program], Iterable[Error]] = _no_obstacles
    """Those that mostly follow from the kernel. The search does not steer by them, but no runner-up may have one."""
    distinction: Callable[[Problem, Plan], Hashable] = _every_decision
    """Equal for plans that would come out alike."""

    top: int = 1
    """How many plans it emits, unless the user says."""
    writes_host_code: bool = True
    writes_weights: bool = False
    """Whether its own files hold a model's weights. Otherwise they go beside those, in `weights.npz`."""
    legalizes: bool = False
    """Whether it spells the walks and conversions of a core with a packer."""
    takes_resident_tensors: bool = True
    """Whether a model's temporaries may stay in the scratchpads between launches."""
    takes_entries: bool = False
    """Whether it writes a Module's several entries together. Otherwise each gets a folder of its own."""
    takes_views: bool = False
    """Whether a kernel's tensor may be a slice or a transpose of a variable."""
    takes_kinds_of_core: bool = False
    """Whether a launch may run on just one of a machine's kinds of core. Then cores need no places of their own."""
    starts_launches_together: bool = False
    """Any other makes them one after another, which gives the same values."""
    has_collectives: bool = False
    """Any other is given a plan whose tensors are interleaved over all the chips."""

    def check(self, request: Request) -> list[str]:
        """Its own obstacles, and then those that follow from what it does not take. Each is given once."""
        found = list(self.obstacles(request))
        if self.writes_host_code and not self.takes_views:
            found += self._refuse_views(request)
        if not self.takes_kinds_of_core and any(item.problem.machine.whole for item in request.items):
            found.append(Error(f"--to {self.name} cannot place a launch on one kind of core. Use --to c."))
        return list(dict.fromkeys(map(str, found)))

    def can_emit(self, problem: Problem, program: Program) -> bool:
        """False if a plan's own decisions stand in the way. The search prefers plans whose decisions do not."""
        return not any(self.obstacles_of_plan(problem, program))

    def _refuse_views(self, request: Request) -> Iterator[Error]:
        for launch in request.module.launches:
            for own in launch.views:
                yield refuse(
                    launch.kernel,
                    f"{own} is a slice or a transpose of {launch.bound[own]}, and --to {self.name} passes whole "
                    "tensors. Do that in a kernel, or outside this function.",
                )


def lacking_types(kernel: Kernel, known: Collection[DType], backend: str) -> list[Error]:
    """An obstacle for each tensor whose type a back end does not have, at its first access."""
    first_accesses = {op.access.data.tensor: op for op in reversed(kernel.accesses)}
    return [
        refuse(first_accesses.get(name, kernel), f"{name} is {tensor.dtype}, which {backend} lacks. Use bf16 or f32.")
        for name, tensor in kernel.tensors.items()
        if tensor.dtype not in known
    ]


def refusal_of(attempt: Callable[[], object]) -> list[Error]:
    """The obstacle, if any, that is met on writing some code."""
    try:
        attempt()
    except Error as refusal:
        return [refusal]
    return []


def unexpected(op: Operation, backend: str) -> Fault:
    """For an operation that the lowering should never have handed to a back end. No user could mend that."""
    return Fault(f"{op.name} reached {backend}, which has no counterpart of it.")
