"""Builds one unit's code: integer expressions, loops and tests, with named variables in place of SSA plumbing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.traits import Pure

from meshfold.backends.dfir.dialects.syntax import INDEX
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, ExprLike, expr, var
from meshfold.ir.ranges import bounds, simplify

Op = TypeVar("Op", bound=Operation)
_ON_INTEGERS = {"*": arith.MuliOp, "<<": arith.ShLIOp, "min": arith.MinSIOp, "max": arith.MaxSIOp}
_ON_TESTS = {"and": arith.AndIOp, "or": arith.OrIOp}
_COMPARISONS = {"neg": "slt", "zero": "eq"}


@dataclass
class _Scope:
    block: Block
    known: dict[object, SSAValue] = field(default_factory=dict)


class Builder:
    """A pure operation is made once, in the outermost block that has its operands."""

    def __init__(self, block: Block, extents: Mapping[str, int]) -> None:
        self.variables: dict[str, SSAValue] = {}
        self.extents = dict(extents)
        """Of the variables that are known to run from 0."""
        self._scopes = [_Scope(block)]

    def add(self, op: Op) -> Op:
        self._scopes[-1].block.add_op(op)
        return op

    def pure(self, op: Operation, hint: str | None = None) -> SSAValue:
        homes = set(map(_block_of, op.operands))
        scope = next((scope for scope in reversed(self._scopes) if scope.block in homes), self._scopes[0])
        key = (op.name, tuple(op.operands), *op.attributes.values(), *op.properties.values(), op.results[0].type)
        if key in scope.known:
            op.erase()
        else:
            scope.block.add_op(op)
            scope.known[key] = op.results[0]
            op.results[0].name_hint = hint
        return scope.known[key]

    def constant(self, number: int) -> SSAValue:
        return self.pure(arith.ConstantOp(IntegerAttr(number, INDEX)), f"c{number}".replace("-", "m"))

    def simplify(self, value: ExprLike) -> Expr:
        return simplify(expr(value), self.extents)

    def index(self, value: ExprLike) -> SSAValue:
        value = self.simplify(value)
        parts = []
        for atom, factor in value.terms:
            part = self.variables[atom] if isinstance(atom, str) else self._call(atom)
            parts.append(part if factor == 1 else self.pure(arith.MuliOp(part, self.constant(factor))))
        if value.const or not parts:
            parts.append(self.constant(value.const))
        # Outermost first, so that as much of the sum as can be is made outside the loops.
        total, *others = sorted(parts, key=self._depth)
        for part in others:
            total = self.pure(arith.AddiOp(total, part))
        return total

    def test(self, condition: Expr) -> SSAValue:
        call = condition.call
        if call and call.op in _ON_TESTS:
            return self.pure(_ON_TESTS[call.op](self.test(call.args[0]), self.test(call.args[1])))
        tested, predicate = condition, "ne"
        if call and call.op in _COMPARISONS:
            tested, predicate = call.args[0], _COMPARISONS[call.op]
        if predicate == "eq" and tested.call and tested.call.op == "zero":
            tested, predicate = tested.call.args[0], "ne"
        return self.pure(arith.CmpiOp(self.index(tested - tested.const), self.constant(-tested.const), predicate))

    def _call(self, call: Call) -> SSAValue:
        if call.op in _ON_TESTS or call.op in _COMPARISONS:
            return self.pure(arith.SelectOp(self.test(Expr(((call, 1),))), self.constant(1), self.constant(0)))
        if call.op == "select":
            return self.pure(arith.SelectOp(self.test(call.args[0]), *map(self.index, call.args[1:])))
        left, right = map(self.index, call.args)
        if call.op in _ON_INTEGERS:
            return self.pure(_ON_INTEGERS[call.op](left, right))
        if all(bounds(argument, self.extents)[0] >= 0 for argument in call.args):
            return self.pure((arith.DivUIOp if call.op == "//" else arith.RemUIOp)(left, right))
        quotient = self.pure(arith.FloorDivSIOp(left, right))
        return quotient if call.op == "//" else self.pure(arith.SubiOp(left, self.pure(arith.MuliOp(quotient, right))))

    def _depth(self, value: SSAValue) -> int:
        home = _block_of(value)
        return next((depth for depth, scope in enumerate(self._scopes) if scope.block is home), 0)

    @contextmanager
    def loop(self, name: str, count: ExprLike, carrying: Sequence[str] = ()) -> Iterator[Expr]:
        """Gives the counter. The variables in `carrying` may be assigned within."""
        count = self.simplify(count)
        self.extents[name] = max(1, bounds(count, self.extents)[1])
        if count == TRUE:
            yield FALSE
            return
        start, stop, step = self.constant(0), self.index(count), self.constant(1)
        initial = [self.variables[each] for each in carrying]
        block = Block(arg_types=[INDEX, *(value.type for value in initial)])
        for each, argument in zip((name, *carrying), block.args, strict=True):
            self.variables[each], argument.name_hint = argument, name_hint(each)
        with self._inside(block, carrying):
            yield var(name)
        self._close(scf.ForOp(start, stop, step, initial, block), carrying)

    @contextmanager
    def when(self, condition: Expr, carrying: Sequence[str] = ()) -> Iterator[None]:
        condition = self.simplify(condition)
        if condition == TRUE:
            yield
            return
        test, unchanged = self.test(condition), [self.variables[each] for each in carrying]
        block = Block()
        with self._inside(block, carrying):
            yield
        otherwise = Region([Block([scf.YieldOp(*unchanged)])] if carrying else [])
        self._close(scf.IfOp(test, [value.type for value in unchanged], Region(block), otherwise), carrying)

    @contextmanager
    def _inside(self, block: Block, carrying: Sequence[str]) -> Iterator[None]:
        self._scopes.append(_Scope(block))
        yield
        self.add(scf.YieldOp(*(self.variables[each] for each in carrying)))
        self._scopes.pop()

    def _close(self, op: Operation, carrying: Sequence[str]) -> None:
        self.variables.update(zip(carrying, self.add(op).results, strict=True))


def _block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def name_hint(name: str) -> str:
    """Names from a user's files stay text."""
    hint = "".join(character if character.isascii() and character.isalnum() else "_" for character in name)
    return hint if hint[:1].isalpha() else f"v{hint}"


def remove_dead_code(block: Block) -> bool:
    """Returns whether anything with an effect is left."""
    has_effect = False
    for op in reversed(list(block.ops)):
        if isinstance(op, scf.YieldOp):
            continue
        if isinstance(op, scf.ForOp | scf.IfOp):
            effects = [remove_dead_code(inner) for region in op.regions for inner in region.blocks]
            acts = any(effects)
        else:
            acts = not (op.has_trait(Pure) or op.dialect_name() == "arith")
        if not acts and not any(result.uses for result in op.results):
            block.erase_op(op)
        has_effect |= acts
    return has_effect
