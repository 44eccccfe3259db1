"""The splits and the shard maps that a user, or a stored plan, has fixed."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from meshfold.errors import Error, unknown
from meshfold.ir.module import Module, Role
from meshfold.ir.sharding import ShardMap, Sizes, from_spelling, spelled
from meshfold.plan.plan import MeshPlan
from meshfold.search.mesh.ways import UNSPLIT, Way
from meshfold.support import documents

PREFIX = "mesh."
_MOST_SHOWN = 12


def pinned_plan(pins: Mapping[str, Any]) -> MeshPlan:
    """For keys such as `mesh.splits.3` and `mesh.tensors.x`. A pattern may stand for the number or the name."""
    document: dict[str, Any] = {"splits": {}, "tensors": {}}
    for key, value in pins.items():
        table, _, subject = key.strip().removeprefix(PREFIX).partition(".")
        if table in ("splits", "tensors") and subject:
            document[table][subject] = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        elif table in ("stages", "microbatches") and not subject:
            document[table] = value
        else:
            known = "splits.LAUNCH", "tensors.NAME", "stages", "microbatches"
            raise unknown("key", key, (PREFIX + each for each in known), "--pin")
    plan = documents.validate(MeshPlan, document, "--pin", within=["mesh"])
    if plan.stages > 1 and plan.microbatches == 1 and "microbatches" in document:
        raise Error("mesh.microbatches is 1, with which only one stage would work at a time. Use 2 or more.")
    return plan


class MeshPins:
    def __init__(self, module: Module, sizes: Sizes, given: MeshPlan, is_complete: bool) -> None:
        """A stored plan `is_complete`: what it leaves out is not split."""
        self.module, self.sizes, self.given, self.is_complete = module, sizes, given, is_complete
        launches = [self._names_of_launch(number) for number in range(len(module.launches))]
        variables = list(map(self._names_of_variable, module.variables))
        for table, keys, names in (("splits", given.splits, launches), ("tensors", given.tensors, variables)):
            known = dict.fromkeys(name for each in names for name in each)
            for key in keys:
                if key not in known and not any(fnmatchcase(name, key) for name in known):
                    shown = ", ".join(list(known)[:_MOST_SHOWN])
                    raise Error(f"mesh.{table}.{key} matches nothing in {module.name}. Names are such as {shown}.")

    def allowed_ways(self, number: int, ways: Sequence[Way]) -> Sequence[Way]:
        key, launch = _key_for(self.given.splits, self._names_of_launch(number)), self.module.launches[number]
        if not key and not self.is_complete:
            return ways
        wanted = self.given.splits[key] if key else " ".join([UNSPLIT] * len(self.sizes))
        words = tuple(wanted.replace(",", " ").split())
        matching = [way for way in ways if way.words == words]
        if matching:
            return matching
        axes = " ".join(f"{axis}={extent}" for axis, extent in launch.kernel.extents.items())
        subject = f"launch {number} ({launch.labels[0] if launch.labels else launch.kernel.title.data}, with {axes})"
        raise self._refusal(f"splits.{key or number}", wanted, subject, list(map(str, ways)))

    def map_of(self, name: str) -> ShardMap | None:
        """If one is given, and is a map of that variable's shape."""
        key = _key_for(self.given.tensors, self._names_of_variable(name))
        shape = self.module.variables[name].tensor.sizes
        return from_spelling(self.given.tensors[key], shape, self.sizes) if key else None

    def allowed_maps(self, name: str, maps: tuple[ShardMap, ...]) -> tuple[ShardMap, ...]:
        variable, key = self.module.variables[name], _key_for(self.given.tensors, self._names_of_variable(name))
        if not key:
            return maps[:1] if self.is_complete and variable.role in (Role.INPUT, Role.OUTPUT) else maps
        runs = self.map_of(name)
        if runs and runs in maps:
            return (runs,)
        options = [spelled(each, variable.tensor.sizes, self.sizes) for each in maps]
        raise self._refusal(f"tensors.{key}", self.given.tensors[key], f"{name} ({variable.tensor})", options)

    def _refusal(self, key: str, wanted: str, subject: str, options: Sequence[str]) -> Error:
        shown = ", ".join(f"'{option}'" for option in options[:_MOST_SHOWN])
        more = f" or one of {len(options) - _MOST_SHOWN} more" * (len(options) > _MOST_SHOWN)
        mesh = "x".join(map(str, self.sizes))
        return Error(
            f"mesh.{key} is '{wanted}', and {subject} cannot be split so over {mesh} chips. Use {shown}{more}."
        )

    def _names_of_launch(self, number: int) -> list[str]:
        return [str(number), *self.module.names_of(self.module.launches[number])]

    def _names_of_variable(self, name: str) -> list[str]:
        return [each for each in (name, self.module.variables[name].source_name) if each]


def _key_for(table: Mapping[str, str], names: Sequence[str]) -> str:
    """The key that gives the first of the names exactly, or else the last pattern that any of them matches."""
    if names[0] in table:
        return names[0]
    patterns = (key for key in reversed(list(table)) if not key.isdecimal())
    return next((key for key in patterns if key in names or any(fnmatchcase(name, key) for name in names)), "")
