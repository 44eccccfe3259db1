"""Reads KTIR's custom syntax into a tree of operations, whose operands are still names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshfold.errors import Error, unknown
from meshfold.support.mlir_syntax import AffineExpr, AffineMap, Attribute, Place, Reader, Type

MAX_RESULTS = 64
TERMINATORS = ("scf.yield", "linalg.yield", "tensor.yield", "ktdp.yield_partial", "ktdp.yield_reduced", "func.return")
_FLAGS = ("fastmath", "overflow")


class Use(NamedTuple):
    name: str
    place: Place


class Subscript(NamedTuple):
    """One index of an indirect access tile: `indices[0]`, or else the element of `table` at `indices`."""

    table: Use | None
    indices: list[AffineExpr]


@dataclass
class Region:
    arguments: list[tuple[Use, Type | None]]
    ops: list[Op]
    yielded: list[Use]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False)
class Op:
    name: str
    place: Place
    results: list[str]
    operands: list[Use] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """Its attributes, and the clauses of its own syntax."""
    types: list[Type] = field(default_factory=list)
    """Of the results, where the syntax gives them."""
    regions: list[Region] = field(default_factory=list)
    mentions: set[str] = field(default_factory=set)
    """The name of every value that is written anywhere within it."""

    def error(self, message: str) -> Error:
        return Error(f"{self.place}: {message}")

    def setting(self, key: str, kind: type, default: object = None) -> Any:
        found = self.settings.get(key, default)
        if not isinstance(found, kind):
            raise self.error(f"{self.name} {'has the wrong kind of' if key in self.settings else 'needs'} {key}.")
        return found

    def integers(self, key: str) -> list[int]:
        found = self.setting(key, tuple)
        if not all(type(each) is int for each in found):
            raise self.error(f"{self.name}'s {key} must be a list of integers.")
        return list(found)


@dataclass
class Function:
    name: str
    place: Place
    body: Region
    attributes: dict[str, Attribute]


def read_functions(text: str, file: str, known: Collection[str]) -> list[Function]:
    """Those with a body. `known` has the names of the operations that may stand in them."""
    return _KtirReader(text, file, known).functions()


class _KtirReader(Reader):
    """The rest of `dialect.name` is read by the method `_dialect_name` if there is one, and else by `_dialect`."""

    def __init__(self, text: str, file: str, known: Collection[str]) -> None:
        super().__init__(text, file)
        self.known = known
        self._open: list[Op] = []

    def functions(self) -> list[Function]:
        found = self._declarations()
        self.take("end")
        if not found:
            raise self.error("this file has no func.func with a body, so it holds no kernel.")
        return found

    def _declarations(self) -> list[Function]:
        found: list[Function] = []
        while True:
            self.read_aliases()
            if self.at("module", "builtin.module", "ktdf_arch.device"):
                is_module = self.advance().text != "ktdf_arch.device"
                self._name_and_attributes()
                if is_module:
                    self.expect("{")
                    with self.nested():
                        found += self._declarations()
                    self.expect("}")
                elif self.accept("import") or self.at("{"):
                    self._skip("(", "{")
            elif self.at("func.func"):
                found += self._function()
            elif self.token.kind == "end" or self.at("}"):
                return found
            else:
                raise self._generic() or self.expected("a module or a func.func")
            self.skip_location()

    def _name_and_attributes(self) -> None:
        if self.token.kind == "symbol":
            self.advance()
        if self.accept("attributes"):
            self.dictionary()

    def _skip(self, *openers: str) -> None:
        if not self.at(*openers):
            raise self.expected(f"'{openers[0]}'")
        self.skip_bracketed()

    def _accept_any(self, *texts: str) -> bool:
        return any(map(self.accept, texts))

    def _generic(self) -> Error | None:
        is_generic = self.token.kind == "string"
        return self.error("this operation is in generic form. Print it in its custom form.") if is_generic else None

    def _function(self) -> list[Function]:
        place = self.place(self.advance())
        self._accept_any("private", "public")
        name = self.symbol()
        arguments = self.bracketed("(", lambda: self._argument() if self.token.kind == "value" else self.type())
        if self.accept("->") and self.result_types():
            raise self.error(f"{name} returns values, and a kernel's results must be stored to memory.")
        attributes = self.dictionary() if self.accept("attributes") else {}
        if not self.at("{"):
            return []
        named = [argument for argument in arguments if not isinstance(argument, Type)]
        if len(named) < len(arguments):
            raise self.error(f"{name} has a body, so its arguments need names.")
        return [Function(name, place, self._region(named), attributes)]

    def _argument(self) -> tuple[Use, Type | None]:
        name = self._use()
        self.expect(":")
        kind = self.type()
        self.optional_dictionary()
        self.skip_location()
        return name, kind

    def _use(self) -> Use:
        token = self.take("value")
        return Use(token.text, self.place(token))

    def take(self, kind: str) -> Any:
        token = super().take(kind)
        if kind == "value":
            for op in self._open:
                op.mentions.add(token.text)
        return token

    def _uses(self) -> list[Use]:
        return self.separated(self._use) if self.token.kind == "value" else []

    def _region(self, arguments: list[tuple[Use, Type | None]] | None = None) -> Region:
        region = Region(arguments or [], [], [])
        self.expect("{")
        with self.nested():
            if self.token.kind == "block":
                self.advance()
                region.arguments += self.bracketed("(", self._argument) if self.at("(") else []
                self.expect(":")
            while not self.at("}", "return", *TERMINATORS):
                region.ops.append(self._operation())
            if self._accept_any("return", *TERMINATORS):
                region.yielded = self._typed_uses()
                self.skip_location()
        self.expect("}")
        return region

    def _typed_uses(self) -> list[Use]:
        if uses := self._uses():
            self.expect(":")
            self.separated(self.type)
        return uses

    def _results(self) -> list[str]:
        name = self.take("value").text
        if not self.accept(":"):
            return [name]
        count = self.integer()
        if not 0 < count <= MAX_RESULTS:
            raise self.error(f"an operation has 1 to {MAX_RESULTS} results.")
        return [f"{name}#{number}" for number in range(count)]

    def _operation(self) -> Op:
        results = []
        if self.token.kind == "value":
            results = [name for group in self.separated(self._results) for name in group]
            self.expect("=")
        if self.token.kind != "word":
            raise self._generic() or self.expected("an operation")
        dialect, _, short = self.token.text.partition(".")
        if self.token.text not in self.known:
            alike = [name for name in self.known if name.startswith(f"{dialect}.")]
            raise unknown("operation", self.token.text, sorted(alike or self.known), str(self.place()))
        op = Op(self.token.text, self.place(self.advance()), results)
        read: Callable[[Op], None] = getattr(self, f"_{dialect}_{short}", None) or getattr(self, f"_{dialect}")
        self._open.append(op)
        read(op)
        self._open.pop()
        self.skip_location()
        return op

    def _finish(self, op: Op, *separators: str) -> None:
        """`attr-dict : types`, perhaps then a separator and more types. The last types are the results'."""
        op.settings |= self.optional_dictionary()
        self.expect(":")
        op.types = self.separated(self._short_type)
        if self._accept_any(*separators):
            op.types = self.result_types() if self.at("(") else self.separated(self._short_type)

    def _short_type(self) -> Type:
        """A `ktdp` type may leave out its name. Only a future's groups, and an access tile's shape, matter."""
        if not self.at("<", "!ktdp.tile_future"):
            return self.type()
        self.accept("!ktdp.tile_future")
        self.expect("<")
        parameters: list[Attribute] = []
        with self.nested():
            while not parameters or self.accept(","):
                parameters.append(tuple(self.bracketed("(", self.type)) if self.at("(") else self._parameter())
        self.expect(">")
        first = parameters[0]
        return first if isinstance(first, Type) and not first.name else Type("future", parameters=tuple(parameters))

    def _clause(self, op: Op, key: str) -> None:
        self.expect(key, "=")
        op.settings[key] = self.attribute()

    def _mixed(self) -> list[AffineExpr]:
        """`[%i, 64]`"""
        return self.bracketed("[", self.affine)

    def _arith(self, op: Op) -> None:
        if op.name in ("arith.cmpi", "arith.cmpf"):
            op.settings["predicate"] = self.take("word").text
            self.expect(",")
        op.operands = self._uses()
        if self._accept_any(*_FLAGS):
            self._skip("<")
        self._finish(op, "to")
        del op.types[:-1]  # `arith.select` may give its condition's type first.

    _math = _arith

    def _arith_constant(self, op: Op) -> None:
        op.settings["value"] = self.attribute()

    def _affine(self, op: Op) -> None:
        op.settings["map"] = self.attribute()
        op.operands = self.bracketed("(", self._use) + (self.bracketed("[", self._use) if self.at("[") else [])
        op.setting("map", AffineMap)

    def _scf_for(self, op: Op) -> None:
        def carried() -> tuple[Use, Use]:
            name = self._use()
            self.expect("=")
            return name, self._use()

        counter, start = carried()
        op.operands = [start]
        for keyword in ("to", "step"):
            self.expect(keyword)
            op.operands.append(self._use())
        pairs = self.bracketed("(", carried) if self.accept("iter_args") else []
        op.operands += [first for _, first in pairs]
        op.types = self.result_types() if self.accept("->") else []
        if self.accept(":"):
            self.type()
        op.mentions.discard(counter.name)
        op.regions = [self._region([(name, None) for name in (counter, *(name for name, _ in pairs))])]
        self.optional_dictionary()

    def _scf_if(self, op: Op) -> None:
        op.operands = [self._use()]
        op.types = self.result_types() if self.accept("->") else []
        op.regions = [self._region(), self._region() if self.accept("else") else Region([], [], [])]

    def _linalg(self, op: Op) -> None:
        if op.name in ("linalg.reduce", "linalg.map") and self.accept("{"):
            op.settings["payload"] = self.take("word").text
            self.optional_dictionary()
            self.expect("}")
        while self.at("{", "indexing_maps", "kind"):
            op.settings |= self.dictionary() if self.at("{") else {}
            if self.at("indexing_maps", "kind"):
                self._clause(op, self.token.text)
        for clause in ("ins", "outs"):
            op.settings[clause] = len(op.operands)  # Where its operands begin.
            if self.accept(clause):
                self.expect("(")
                op.operands += self._typed_uses()
                self.expect(")")
        while self.at("dimensions", "permutation", "attrs"):
            self._clause(op, self.token.text)
        if op.name == "linalg.generic":
            op.regions = [self._region()]
        elif op.name in ("linalg.reduce", "linalg.map") and "payload" not in op.settings:
            op.regions = [self._region(self.bracketed("(", self._argument))]
        op.types = self.result_types() if self.accept("->") else []

    def _linalg_index(self, op: Op) -> None:
        op.settings["dimension"] = self.integer()
        self._finish(op)

    def _tensor(self, op: Op) -> None:
        op.operands = self.bracketed("(", self._use) if self.at("(") else self._uses()
        if self.accept("into"):
            op.operands.append(self._use())
        if op.name.endswith("_shape"):
            self.attribute()  # Which dimensions are joined follows from the two shapes.
            if self.accept("output_shape"):
                self._mixed()
        else:
            op.settings["lists"] = [self._mixed() for _ in range(3) if self.at("[")]
        self._finish(op, "to", "into")

    def _tensor_reshape(self, op: Op) -> None:
        op.operands = [self._use(), *self.bracketed("(", self._use)]
        op.settings |= self.optional_dictionary()
        self.expect(":")
        self.bracketed("(", self.type)
        self.expect("->")
        op.types = [self.type()]

    def _tensor_generate(self, op: Op) -> None:
        op.regions = [self._region()]
        self._finish(op)

    def _ktdp(self, op: Op) -> None:
        op.operands = self._uses()
        self._finish(op, "->")

    def _ktdp_construct_memory_view(self, op: Op) -> None:
        op.operands = [self._use()]
        for key in ("sizes", "strides"):
            self.expect(",", key, ":")
            op.settings[key] = self._mixed()
        self._finish(op)

    def _ktdp_construct_distributed_memory_view(self, op: Op) -> None:
        self.expect("(")
        op.operands = self._typed_uses()
        self.expect(")")
        self._finish(op)

    def _ktdp_construct_access_tile(self, op: Op) -> None:
        op.operands, op.settings["anchor"] = [self._use()], self._mixed()
        self._symbols_and_type(op)

    def _ktdp_construct_indirect_access_tile(self, op: Op) -> None:
        def subscript() -> Subscript:
            if not self.accept("ind"):
                return Subscript(None, [self.affine()])
            self.expect("(")
            found = Subscript(self._use(), self._mixed())
            self.expect(")")
            return found

        self.expect("intermediate_variables")
        op.settings["variables"] = self.bracketed("(", self._use)
        op.operands, op.settings["subscripts"] = [self._use()], self.bracketed("[", subscript)
        self._symbols_and_type(op)

    def _symbols_and_type(self, op: Op) -> None:
        op.operands += self.bracketed("(", self._use) if self.accept("symbols") else []
        self._finish(op, "->")

    def _ktdp_inter_tile_produce(self, op: Op) -> None:
        self._clause(op, "producer_tiles_per_group")
        if self.accept(":"):
            self.separated(self.type)
        self.expect("->")
        op.types, op.regions = [self._short_type()], [self._region()]

    def _ktdp_inter_tile_reduce(self, op: Op) -> None:
        op.operands = self.bracketed("(", self._use)
        self._clause(op, "consumer_tiles_per_group")
        self.expect(",", "identity", "(")
        self._typed_uses()
        self.expect(")", ":")
        self._short_type()
        self.expect("->")
        op.types = self.result_types() if self.at("(") else self.separated(self.type)
        op.regions = [self._region()]
