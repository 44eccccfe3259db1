"""Writes the Module that each chip runs: the pieces of every launch on its own shards, and the collectives between."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

from meshfold.dtypes import Tensor
from meshfold.ir.copying import copy_kernel
from meshfold.ir.module import Launch, Module, Role, Variable, View
from meshfold.ir.sharding import Collective, ShardMap, Share, shard_of, shard_shape
from meshfold.ir.storage import have_same_tiles
from meshfold.search.mesh.choice import Choice
from meshfold.search.mesh.routes import Router, Step
from meshfold.search.mesh.ways import Piece, Way


def chips_module(whole: Module, choice: Choice, router: Router, placed: Collection[str] = ()) -> Module:
    """The user has `placed` some variables where no collective can take them."""
    return _Builder(whole, choice, router, placed).build()


class _Builder:
    def __init__(self, whole: Module, choice: Choice, router: Router, placed: Collection[str]) -> None:
        self.whole, self.choice, self.router, self.sizes, self.placed = whole, choice, router, router.sizes, placed
        self.variables: dict[str, Variable] = {}
        self.shares: dict[str, Share] = {}
        self.launches: list[Launch] = []
        self.collectives: list[Collective] = []
        self.copies: defaultdict[str, dict[ShardMap, str]] = defaultdict(dict)
        """For each of the whole's variables, the chip's that have its values."""
        self.settled: set[str] = set()
        """The temporaries whose shapes a collective counts on."""
        self.writes = Counter(name for launch in whole.launches for name in launch.written)
        self.now: Launch
        """The whole's launch that is being written."""

    def build(self) -> Module:
        whole, homes = self.whole, self.choice.homes
        for name in whole.having(Role.INPUT, Role.STATE, Role.OUTPUT):
            self._declare(name, homes[name], whole.variables[name].role)
        for name in whole.having(Role.OUTPUT):  # It has no values yet.
            del self.copies[name]
        for launch, way in zip(whole.launches, self.choice.ways, strict=True):
            self.now = launch
            self._launch(way)
        for view in whole.results:
            if view.name not in self.variables:
                self._declare(view.name, homes[view.name], whole.variables[view.name].role)

        firsts = {name: self.variables[name] for name in whole.variables if name in self.variables}
        return replace(
            whole.with_results(self._view),
            parameters={key: self._parameter(key) for key in whole.parameters},
            variables=firsts | self.variables,
            launches=self.launches,
            examples={
                name: shard_of(whole.examples[share.whole], share, self.sizes, (0,) * len(self.sizes))
                for name, share in self.shares.items()
                if share.whole in whole.examples
            },
            whole=whole,
            shares=self.shares,
            collectives=self.collectives,
        )

    def _parameter(self, key: str) -> object:
        return self.variables[key].tensor if key in self.whole.variables else self.whole.parameters[key]

    def _view(self, view: View) -> View:
        shape = shard_shape(view.shape, self.shares[view.name].runs, self.sizes)
        return View(view.name, self.variables[view.name].tensor.sizes if shape is None else shape)

    def _launch(self, way: Way) -> None:
        launch, first, last = self.now, way.pieces[0], way.pieces[-1]
        if not way.sum:
            self._add_piece(way, first, {})
        else:
            sums = self._temporary("sums", first.kernel.tensors[way.sum.tensor])
            self._add_piece(way, first, {way.sum.tensor: sums})
            for step in self.router.summing(way).steps:
                sums = self._exchange(sums, step, "sums")
            own = last.kernel.outputs[0]
            name = launch.bound[own]
            if way.sum.is_result and self.whole.variables[name].role is Role.TEMPORARY and self.writes[name] == 1:
                self._note_copy(name, last.maps[own], sums)
            else:
                self._add_piece(way, last, {way.sum.tensor: sums})
        for name in sorted(launch.written):
            if self.whole.variables[name].role is Role.OUTPUT and name not in self.copies[name].values():
                self._deliver(name)

    def _add_piece(self, way: Way, piece: Piece, given: dict[str, str]) -> None:
        launch, bound = self.now, {}
        for own, runs in piece.maps.items():
            local_for = self._written if own in piece.kernel.outputs else self._read
            bound[own] = given.get(own) or local_for(launch.bound[way.aliases.get(own, own)], runs)
        variants = launch.variants if piece.kernel is launch.kernel else ()
        self.launches.append(replace(launch, kernel=piece.kernel, bound=bound, variants=variants))

    def _written(self, name: str, runs: ShardMap) -> str:
        if runs not in self.copies[name]:
            if self.whole.variables[name].role is Role.OUTPUT and runs == self.shares[name].runs:
                self.copies[name][runs] = name
            else:
                self._declare(name, runs, Role.TEMPORARY)
        return self.copies[name][runs]

    def _read(self, name: str, runs: ShardMap) -> str:
        copies, variable = self.copies[name], self.whole.variables[name]
        if variable.role is Role.WEIGHT and runs not in copies:
            self._declare(name, runs, Role.WEIGHT)
        if not copies:  # It is all zeros.
            return self._written(name, runs)
        routes = {start: self.router.route(variable.tensor, start, runs) for start in copies}
        start = min(routes, key=lambda each: routes[each].cycles)
        source = copies[start]
        for step in routes[start].steps:
            source = self._exchange(source, step, name)
            self._note_copy(name, step.runs, source)
        return copies[runs]

    def _deliver(self, name: str) -> None:
        """An output that was made in another map than the one in which it is returned."""
        runs = self.shares[name].runs
        source = self._read(name, runs)
        last = self.collectives[-1]
        if last.result == source and self._has_tiles_of(name, self.variables[source].tensor.shape):
            self.collectives[-1] = last._replace(result=name)
            del self.variables[source], self.shares[source]
            self.copies[name][runs] = name
        else:
            self._copy(source, name)

    def _exchange(self, source: str, step: Step, stem: str) -> str:
        collective, dtype = step.collective, self.variables[source].tensor.dtype
        shape = collective.result_shape(self.sizes[collective.dimension])
        source, result = self._lying_as(source, collective.shape), self._temporary(stem, Tensor(_lean(shape), dtype))
        self.settled.add(result)
        self.collectives.append(collective._replace(source=source, result=result, entry=self.now.entry))
        return result

    def _lying_as(self, name: str, shape: tuple[int, ...]) -> str:
        """A variable with its values, whose tiles are those of this shape."""
        variable = self.variables[name]
        tensor = Tensor(_lean(shape), variable.tensor.dtype)
        if not self._has_tiles_of(name, shape):
            if variable.role is Role.TEMPORARY and name not in (*self.settled, *self.placed):
                self.variables[name] = replace(variable, tensor=tensor)
            else:
                source, name = name, self._temporary(name, tensor)
                self._copy(source, name)
        self.settled.add(name)
        return name

    def _has_tiles_of(self, name: str, shape: tuple[int, ...]) -> bool:
        """What is returned lies in the shape that it is returned in."""
        views = (self._view(view).shape for view in self.whole.results if view.name == name and name in self.shares)
        shapes, height = (self.variables[name].tensor.sizes, *views), self.router.chip.tile[0]
        return name not in self.placed and all(have_same_tiles(each, shape, height) for each in shapes)

    def _copy(self, source: str, target: str) -> None:
        """Its rows are those of whichever has the shorter ones."""
        tensor = min((self.variables[name].tensor for name in (source, target)), key=_columns_and_rows)
        labels = ("copy",) if self.now.labels else ()
        self.launches.append(
            Launch(copy_kernel(tensor), {"x": source, "y": target}, labels=labels, entry=self.now.entry)
        )

    def _declare(self, name: str, runs: ShardMap, role: Role) -> None:
        variable, local = self.whole.variables[name], self._unused(name) if name in self.variables else name
        tensor = self.router.shard(variable.tensor, runs)
        assert tensor
        self.variables[local] = replace(variable, tensor=tensor, role=role)
        self._note_copy(name, runs, local)

    def _note_copy(self, name: str, runs: ShardMap, local: str) -> None:
        self.copies[name][runs], self.shares[local] = local, Share(name, runs)

    def _temporary(self, stem: str, tensor: Tensor) -> str:
        name, label = self._unused(stem), next(iter(self.now.labels), "")
        self.variables[name] = Variable(tensor, Role.TEMPORARY, is_written_whole=True, source_name=label)
        return name

    def _unused(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in count(1))
        return next(name for name in names if name not in self.variables and name not in self.whole.variables)


def _columns_and_rows(tensor: Tensor) -> tuple[int, int]:
    *_, rows, columns = 1, 1, *tensor.shape
    return columns, rows


def _lean(shape: Sequence[int]) -> tuple[int, ...]:
    """With the same tiles, and no sizes of 1 before its matrices."""
    *stack, rows, columns = shape
    return *(size for size in stack if size > 1), rows, columns
