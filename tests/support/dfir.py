"""Executes Dataflow IR from its text. It shares no code with meshfold, and knows nothing of plans or queues.

Each line of a unit's program becomes a line of a Python generator. Memories are poisoned bytes, links between units
are bounded FIFOs, and a signal says only who sent it. The seed gives the units priorities, so that some run as far
ahead of the others as the signals let them. Estimates (`rec_estimate` and the like) are taken as exact.
"""

import math
import random
import re
from collections import Counter, defaultdict, deque
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

FIFO_DEPTH = 16
TYPES = {"f16": np.float16, "f32": np.float32, "bf16": ml_dtypes.bfloat16, "f8E4M3FN": ml_dtypes.float8_e4m3fn}
TYPES |= {"i1": np.bool_, "i8": np.int8, "i32": np.int32, "i64": np.int64}
INTEGER = {"addi": "{} + {}", "subi": "{} - {}", "muli": "{} * {}", "floordivsi": "{} // {}", "shli": "{} << {}"}
INTEGER |= {"minsi": "min({}, {})", "maxsi": "max({}, {})", "andi": "{} & {}", "ori": "{} | {}"}
INTEGER |= {"divui": "({} % 2**64) // {}", "remui": "({} % 2**64) % {}", "select": "{1} if {0} else {2}"}
PREDICATES = {"slt": "<", "eq": "==", "ne": "!="}
OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
OPERATORS |= {"and0": np.bitwise_and, "or0": np.bitwise_or, "compare_eq": np.equal, "compare_neq": np.not_equal}
OPERATORS |= {"compare_lt": np.less, "compare_le": np.less_equal}
FUNCTIONS = {"cast": lambda x: x, "neg": np.negative, "floor": np.floor, "fast_exp": np.exp, "ln_estimate": np.log}
FUNCTIONS |= {"rec_estimate": lambda x: 1 / x, "rsqrt_estimate": lambda x: 1 / np.sqrt(x)}
FUNCTIONS |= {"element_wise_selection": np.where, "multiply_and_accumulate": lambda a, b, c: wide(a) * wide(b) + c}
VALUE = r"%[\w.$-]+"


class Broken(Exception):
    """The program deadlocks, leaves a view or a memory, or leaves something unread."""


def wide(x):
    return x.astype(np.int64 if x.dtype.kind in "ib" else np.float32)


def shaped(text):
    *shape, element = re.search(r"<(.*)>", text)[1].split("x")
    return tuple(map(int, shape)), TYPES[element]


@cache
def affine(text):
    """A map as a function to a tuple, or a set as a test, of its dimensions and symbols."""
    kind, dims, symbols, body = re.fullmatch(r"affine_(\w+)<\((.*?)\)(?:\[(.*?)\])? (?:->|:) \((.*)\)>", text).groups()
    return eval(f"lambda {', '.join(filter(None, [dims, symbols]))}: {'all' * (kind == 'set')}(({body},))")


@cache
def box(text, *symbols):
    """The extents of a set that is a box at the origin."""
    rank, inside, extents = len(re.findall(r"d\d+", text.split(")")[0])), affine(text), []
    for d in range(rank):
        extents.append(0)
        while inside(*(extents[-1] * (other == d) for other in range(rank)), *symbols):
            extents[-1] += 1
    return tuple(extents)


def window(view, index, extents):
    if any(at < 0 or at + n > size for at, n, size in zip(index, extents, view.shape, strict=True)):
        raise Broken(f"{extents} elements from {index} leave a view of {view.shape}")
    return view[tuple(slice(at, at + n) for at, n in zip(index, extents, strict=True))]


def transfer(source, start, target, end, load_set, store_set, load_step, store_step, time_set, symbols):
    for time in range(*box(time_set, *symbols)):
        loaded = window(source, np.add(start, affine(load_step)(time)), box(load_set))
        stored = window(target, np.add(end, affine(store_step)(time)), box(store_set))
        stored[...] = loaded.reshape(stored.shape)


def shuffle(vector, scalars, picks, repeats):
    return np.tile(np.append(vector, scalars[::-1]).astype(vector.dtype)[picks] if scalars else vector[picks], repeats)


class Translator:
    def __init__(self, text):
        self.aliases = dict(re.findall(r"^(#\w+) = (.*)$", text, re.MULTILINE))
        self.lines, self.depth, self.yields = [], 0, []
        for line in text.splitlines():
            if line.strip() and not line.startswith(("#", "//")):
                self.translate(line.strip())

    def emit(self, code):
        self.lines.append(
            "    " * self.depth + re.sub(VALUE, lambda name: "v_" + re.sub(r"\W", "_", name[0][1:]), code)
        )

    def open(self, code, results=""):
        self.emit(code)
        self.depth += 1
        self.yields.append(results)
        self.emit("pass")

    def attribute(self, line, key):
        found = re.search(rf'\b{key} = (#vectorchain<\w+ (\w+)>|\[.*?\]|"[^"]*"|[#\w-]+)', line)
        return self.aliases.get(found[1], found[2] or re.sub(r" : i\d+", "", found[1]))

    def translate(self, line):
        if line.startswith("}"):
            self.depth -= 1
            results = self.yields.pop()
            return self.open("else:", results) if "else" in line else None
        results, op, rest = re.fullmatch(r"(?:([^={]*) = )?(?:func\.)?([\w.]+)(.*)", line).groups()
        dialect, _, name = op.rpartition(".")
        values = re.findall(VALUE, rest)
        code = getattr(self, dialect or "builtin")(name, rest, values, results)
        if code:
            self.emit(f"{results} = {code}" if results else code)
        return None

    def builtin(self, name, rest, values, results):
        if name == "call":
            return f"call({re.search('@(.*)[(][)] :', rest)[1]})"
        if name != "return" and rest.endswith("{"):
            self.open(f"def function({', '.join(values)}):" if name == "func" else "if True:")
        return None

    def arith(self, name, rest, values, results):
        if name == "constant":
            return rest.split()[0]
        if name == "cmpi":
            return f"{values[0]} {PREDICATES[rest.split()[0].rstrip(',')]} {values[1]}"
        return INTEGER[name].format(*values)

    def scf(self, name, rest, values, results):
        if name == "yield":
            return values and f"{self.yields[-1]} = {', '.join(values)}"
        if name == "if":
            return self.open(f"if {values[0]}:", results)
        counter, start, stop, step, *carried = values
        if carried:
            self.emit(f"{results} = {', '.join(carried[1::2])}")
        self.open(f"for {counter} in range({start}, {stop}, {step}):", results)
        return carried and self.emit(f"{', '.join(carried[::2])} = {results}")

    def symbol(self, name, rest, values, results):
        if name == "create_id":
            return f"symbols[{self.attribute(rest, 'symbol_id')}] = {values[0]}"
        return f"symbols[{self.attribute(rest, 'SymbolId')}]"

    def uniform(self, name, rest, values, results):
        return (
            "{}[{}]".format(*values)
            if name == "query_map"
            else "{" + ("{}: {}, " * (len(values) // 2)).format(*values) + "}"
        )

    def dataflow(self, name, rest, values, results):
        if name == "get_unit":
            return self.attribute(rest, "name")
        if name == "program_unit":
            self.emit(f"@start({', '.join(values[1:])})")
            self.open(f"def program({values[0]}):")
            return f"me = {values[0]}; yield"
        if name == "get_logical_memory_view":
            return f"view({values[0]}, {values[1]}, {self.attribute(rest, 'layout_map')!r}, {rest.split()[-1]!r})"
        if name == "sync_send":
            assert self.attribute(rest, "wait_immediately_for_async_transfers") == "true"
        return f"(yield from {name}(me, {', '.join(values)}))"

    def agen(self, name, rest, values, results):
        if name == "yield":
            return None
        for key in re.findall(r"\w+_order", rest):
            assert re.fullmatch(r"affine_map<(\(.*\)) -> \1>", self.attribute(rest, key))
        places = [f"{view}, ({index},)" for view, index in re.findall(rf"({VALUE})\[(.*?)\]", rest)]
        if name == "vector_load":
            extents = box(self.attribute(rest, "load_set"))
            assert (math.prod(extents),) == shaped(rest.split()[-1])[0]
            return f"window({places[0]}, {extents}).flatten()"
        if name == "vector_store":
            return f"window({places[0]}, {box(self.attribute(rest, 'store_set'))})[...] = {values[0]}"
        keys = ["load_set", "store_set", "load_time_addr_map", "store_time_addr_map", "time_set"]
        settings = ", ".join(repr(self.attribute(rest, key)) for key in keys)
        self.emit(f"transfer({', '.join(places)}, {settings}, [{re.search('time_symbols[(](.*?)[)]', rest)[1]}])")
        return self.open("if True:")

    def vectorchain(self, name, rest, values, results):
        element, arguments = f"TYPES[{rest.split('x')[-1][:-1]!r}]", ", ".join(values)
        if name == "constant_bitstream":
            return f"np.array({self.attribute(rest, 'value')}, 'u' + str(np.dtype({element}).itemsize)).view({element})"
        if name == "shuffle":
            picks, repeats = self.attribute(rest, "indices"), self.attribute(rest, "repetition")
            return f"shuffle({values[0]}, [{', '.join(values[1:])}], {picks}, {repeats})"
        if name == "scan_with_gap":
            assert (self.attribute(rest, "gap"), self.attribute(rest, "eval_order")) == ("1", "left_to_right")
            function = f"OPERATORS[{self.attribute(rest, 'reduction_op')!r}].accumulate"
        elif name in ("binary", "element_wise_compare"):
            function = f"OPERATORS[{self.attribute(rest, name.split('_')[-1] + '_op')!r}]"
        else:
            function = f"FUNCTIONS[{name!r}]"
        return f"{function}({arguments}).astype({element})"


class Device:
    """`sizes` has the bytes of each type of memory. Units whose names hold `slow` run only when no other can."""

    def __init__(self, folder, sizes, seed=0, slow=None):
        self.folder, self.sizes, self.random, self.slow = Path(folder), sizes, random.Random(seed), slow
        self.memories, self.symbols, self.running = {}, {}, {}
        self.fifos, self.signals = defaultdict(deque), Counter()

    def run(self, tensors, home, apart=False, **integers):
        """Fills in `tensors`, and returns their addresses. `apart` overrules those that `global.mlir` fixes."""
        text = (self.folder / "global.mlir").read_text()
        ends = np.cumsum([64, *(array.nbytes + 64 - array.nbytes % 8 for array in tensors.values())])
        places = {name: int(end) // array.itemsize for (name, array), end in zip(tensors.items(), ends, strict=False)}
        arguments = [(places | integers)[name] for name in re.findall(r'meshfold.name = "(.*?)"', text)]
        calls = []
        self._function(text, calls.append)(*arguments)
        views, starts = {}, {}
        for number, name, kind in re.findall(r'symbol_id = (-\d+).*tensor = "(.*?)".*(memref<.*?>)', text):
            shape, element = shaped(kind)
            if apart:
                self.symbols[int(number)] = places[name]
            layout = "affine_map<(d0) -> (d0)>", f"<{math.prod(shape)}x{re.split('[<x]', kind)[-1]}"
            views[name] = self.view(home, self.symbols[int(number)], *layout)
            starts[name] = self.symbols[int(number)]
            views[name][...] = tensors[name].ravel().astype(element)
        for name in calls:
            self._function((self.folder / f"{name}.mlir").read_text())()
            self._finish()
        for name, view in views.items():
            tensors[name][...] = view.reshape(tensors[name].shape)
        return starts

    def _function(self, text, call=None):
        names = ("view", "start", "send", "receive", "sync_send", "sync_recv", "symbols")
        scope = globals() | {name: getattr(self, name) for name in names} | {"call": call}
        exec("\n".join(Translator(text).lines), scope)
        return scope["function"]

    def _finish(self):
        order = sorted(self.running, key=lambda unit: (bool(self.slow and self.slow in unit), self.random.random()))
        blocked = {}
        with np.errstate(all="ignore"):
            while self.running:
                unit = next((u for u in order if u in self.running and (u not in blocked or blocked[u]())), None)
                if unit is None:
                    raise Broken(f"deadlock of {', '.join(self.running)}")
                blocked.pop(unit, None)
                try:
                    if is_ready := next(self.running[unit]):
                        blocked[unit] = is_ready
                except StopIteration:
                    del self.running[unit]
        if unread := [pair for pair, left in (*self.signals.items(), *self.fifos.items()) if left]:
            raise Broken(f"{unread[0][1]} never takes all that {unread[0][0]} sent")

    def start(self, *units):
        def decorate(program):
            assert not self.running.keys() & set(units), "a unit has two programs"
            self.running.update({unit: program(unit) for unit in units})

        return decorate

    def view(self, unit, start, layout, kind):
        if unit not in self.memories:
            size = next(size for name, size in self.sizes.items() if name.lower() in unit.split("-"))
            self.memories[unit] = np.full(size, 0xFF, np.uint8)
        shape, element = shaped(kind)
        size = np.dtype(element).itemsize
        strides = [affine(layout)(*row)[0] * size for row in np.eye(len(shape), dtype=int)]
        try:
            return np.ndarray(shape, element, self.memories[unit], start * size, strides)
        except (TypeError, ValueError):
            raise Broken(f"a view {kind} at {start} leaves {unit}") from None

    def send(self, me, other, vector):
        fifo = self.fifos[me, other]
        if len(fifo) == FIFO_DEPTH:
            yield lambda: len(fifo) < FIFO_DEPTH
        fifo.append(vector)

    def receive(self, me, other):
        fifo = self.fifos[other, me]
        if not fifo:
            yield lambda: fifo
        return fifo.popleft()

    def sync_send(self, me, other):
        self.signals[me, other] += 1
        yield

    def sync_recv(self, me, other):
        if not self.signals[other, me]:
            yield lambda: self.signals[other, me]
        self.signals[other, me] -= 1


def execute(folder, machine, tensors, seed=0, slow=None, **integers):
    """The machine gives only the names and sizes of the memories."""
    most = (1 << 22) + sum(array.nbytes for array in tensors.values())
    sizes = {level.memory.name: min(level.memory.size, most) for level in machine.levels.values() if level.memory}
    sizes[machine.core.datapath.register_file] = machine.core.datapath.registers
    return Device(folder, sizes, seed, slow).run(tensors, machine.memory(machine.home).name.lower(), **integers)
