"""The threads that run launches, with their loops written in LLVM so that no lock of Python's is held.

The caller posts each launch as a number of tickets, one for each piece of work, and everyone draws until none is
left. So a launch waits for a thread that is asleep or has lost its core only if it splits a loop.
Workers spin for a moment after a call, as another usually follows, and then sleep until woken.
"""

import ctypes
import os
import threading
from functools import cache

import numpy as np
from llvmlite import ir

from meshfold.backends.cpu.code import I8, I64, POINTER, VOID, Code, Value, index
from meshfold.backends.cpu.exchange import spin
from meshfold.dtypes import Array
from meshfold.machine.host import own_instruction_set
from meshfold.plan.tiling import round_up
from meshfold.support import jit
from meshfold.support.slabs import HUGE_PAGE, aligned_bytes

STEP_WORDS = 3
"""A launch is its function, its table of tensors, and how many instances it has."""
_INSTANCES = 2
"""The place of the last of those."""

# The words of the shared state. Those that different threads write lie on different cache lines.
_TICKETS = 0  # How many instances of the current launch no thread has drawn yet.
_STEP = 1  # The address of that launch.
_UNFINISHED = 16  # How many of its instances have not returned.
_BUSY = 32  # Whether a call is under way, during which no worker sleeps.
_FAULT = 48  # Which access has gone outside its tensor, counting from 1.
_WORKSPACES = 49  # The address of the first thread's workspace.
_PITCH = 50  # The bytes from one thread's workspace to the next.
_WORDS = 64

_SPINS_BEFORE_SLEEPING = 4096
_DATA = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """In NumPy's ABI this follows the object's header. `array.ctypes.data` takes five times as long."""
    return _word_at(id(array) + _DATA).value


class _Runtime(Code):
    def word(self, number: int) -> Value:
        return self.at(self.arguments[0], number, I64)

    def peek(self, number: int) -> Value:
        return self.load_atomic(self.word(number), "acquire", 8, typ=I64)

    def post(self, number: int, value: Value) -> None:
        self.atomic_rmw("xchg", self.word(number), value, "release")

    def launch(self, step: Value, instance: Value) -> None:
        function, tensors = (self.load(self.at(step, n, I64), typ=POINTER) for n in range(2))
        function.type = ir.FunctionType(VOID, [POINTER, POINTER, I64, POINTER]).as_pointer()
        offset = self.mul(self.arguments[1], self.load(self.word(_PITCH), typ=I64))
        workspace = self.at(self.load(self.word(_WORKSPACES), typ=POINTER), offset, I8)
        self.call(function, [tensors, workspace, instance, self.word(_FAULT)])

    def draw(self) -> None:
        """Runs instances until the tickets are gone. A launch cannot end while one of its tickets is held."""
        with self.forever() as after:
            self.leave_if(self.compare(self.peek(_TICKETS), "<=", 0), after)
            ticket = self.atomic_rmw("sub", self.word(_TICKETS), index(1), "acquire")
            with self.when(self.compare(ticket, ">", 0)):
                step = self.load(self.word(_STEP), typ=POINTER)
                self.launch(step, self.sub(self.load(self.at(step, _INSTANCES, I64), typ=I64), ticket))
                self.atomic_rmw("sub", self.word(_UNFINISHED), index(1), "release")


def _write_run(module: ir.Module) -> None:
    """Returns 0, or the number of the launch that reported a fault, counting from 1."""
    code = _Runtime(module, "run", I64, state=POINTER, thread=I64, steps=POINTER, count=I64)
    steps, count = code.arguments[2:]
    code.post(_BUSY, index(1))
    with code.loop(count) as number:
        step = code.at(steps, code.times(number, STEP_WORDS), I64)
        instances = code.load(code.at(step, _INSTANCES, I64), typ=I64)
        with code.if_else(code.compare(instances, "==", 1)) as (alone, together):
            with alone:
                code.launch(step, index(0))
            with together:
                code.store(step, code.word(_STEP))
                code.post(_UNFINISHED, instances)
                code.post(_TICKETS, instances)
                code.draw()
                spins = code.variable(index(0))
                with code.forever() as after:
                    code.leave_if(code.compare(code.peek(_UNFINISHED), "==", 0), after)
                    spin(code, spins)
        with code.when(code.compare(code.peek(_FAULT), "!=", 0)):
            code.post(_BUSY, index(0))
            code.ret(code.plus(number, 1))
    code.post(_BUSY, index(0))
    code.ret(index(0))


def _write_serve(module: ir.Module) -> None:
    code = _Runtime(module, "serve", state=POINTER, thread=I64)
    spins = code.variable(index(0))
    with code.forever() as after:
        with code.when(code.compare(code.peek(_TICKETS), ">", 0)):
            code.draw()
            code.store(index(0), spins)
        is_bored = code.compare(spin(code, spins), ">", _SPINS_BEFORE_SLEEPING)
        with code.when(is_bored):
            code.leave_if(code.compare(code.peek(_BUSY), "==", 0), after)
    code.ret_void()


@cache
def _runtime() -> jit.Loaded:
    module, own = ir.Module("pool"), own_instruction_set()
    module.triple = own.triple
    _write_run(module)
    _write_serve(module)
    loaded = jit.Loaded(jit.object_code(str(module), own.triple, own.model, own.features), ["run", "serve"])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # Workers may still be spinning as Python exits.
    return loaded


class Pool:
    def __init__(self) -> None:
        word, addresses = ctypes.c_void_p, _runtime().addresses
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64, word, word, word, word)(addresses["run"])
        self._serve = ctypes.CFUNCTYPE(None, word, word)(addresses["serve"])
        self._state = aligned_bytes(8 * _WORDS).view(np.int64)
        self._address = self._state.ctypes.data
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))
        self._pitch = 0
        self._forget_threads()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self.lock = threading.Lock()
        """Calls from several of Python's threads take turns."""
        self._bell = threading.Condition()
        self._threads = self._sleepers = 0
        self._state[:] = 0

    def run(self, steps: int, count: int, threads: int, workspace_bytes: int) -> tuple[int, int] | None:
        """Runs `count` launches from the address `steps`, with `lock` held. Gives the launch and its fault, if any."""
        if threads > self._threads or workspace_bytes > self._pitch:
            self._grow(max(threads, self._threads), max(workspace_bytes, self._pitch))
        if threads > 1:
            self._state[_BUSY] = 1  # First, so that a worker which is not yet counted as asleep stays awake.
            if self._sleepers:
                self._wake()
        if failed := self._run(self._address, 0, steps, count):
            fault = int(self._state[_FAULT])
            self._state[_FAULT] = 0
            return failed - 1, fault
        return None

    def _wake(self) -> None:
        with self._bell:
            self._sleepers = 0
            self._bell.notify_all()

    def _grow(self, threads: int, workspace_bytes: int) -> None:
        self._pitch = round_up(workspace_bytes, HUGE_PAGE)
        self._workspaces = aligned_bytes(threads * self._pitch)
        self._state[[_WORKSPACES, _PITCH]] = self._workspaces.ctypes.data, self._pitch
        for number in range(max(self._threads, 1), threads):
            threading.Thread(target=self._work, args=(number,), name=f"meshfold-{number}", daemon=True).start()
        self._threads = threads

    def _work(self, number: int) -> None:
        while True:
            self._serve(self._address, number)
            with self._bell:
                self._sleepers += 1
                if not self._state[_BUSY]:
                    self._bell.wait()


@cache
def shared_pool() -> Pool:
    return Pool()
