"""The event loop as object code. It is compiled once and kept, and this process never imports Numba."""

import ctypes
import hashlib
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.errors import Error, Fault
from meshfold.machine import routes
from meshfold.machine.host import own_instruction_set
from meshfold.simulator import ticks
from meshfold.simulator.timing.tables import State
from meshfold.support import jit
from meshfold.support.files import cache_folder, read_sealed, write_sealed

_NAME = "meshfold_advance"
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)
_HERE = Path(__file__).parent
_loaded: dict[tuple[Any, ...], tuple[jit.Loaded, Any]] = {}


def advance(state: State, most_events: int, headroom: int) -> None:
    """Calls `events.advance`."""
    assert all(table.flags.c_contiguous for table in state)
    if (kinds := tuple((table.dtype, table.ndim) for table in state)) not in _loaded:
        loaded = jit.Loaded(_object_code(state, repr(kinds)), [_NAME])
        _loaded.setdefault(kinds, (loaded, _SIGNATURE(loaded.addresses[_NAME])))
    headers = np.array([(table.ctypes.data, *table.shape, 1)[:3] for table in state], np.int64)
    result, exception = ctypes.byref(ctypes.c_void_p()), ctypes.byref(ctypes.c_void_p())
    status = _loaded[kinds][1](result, exception, headers.ctypes.data, most_events, headroom)
    assert status <= 0, "the event loop raised an exception"


def _object_code(example: State, kinds: str) -> bytes:
    """It is kept beside Python's bytecode, or else in the cache folder. If neither can be written, it is not kept."""
    processor = own_instruction_set()[:3]
    sources = [_HERE / f"{name}.py" for name in ("compiling", "events", "heap", "routing", "tables")]
    sources += [Path(module.__file__ or "") for module in (jit, ticks, routes, sys.modules[__name__])]
    digest = hashlib.sha256(repr((kinds, processor, *(path.read_bytes() for path in sources))).encode())
    entries = [folder / f"events-{digest.hexdigest()[:32]}.code" for folder in (_HERE / "__pycache__", cache_folder())]
    if code := next(filter(None, map(read_sealed, entries)), None):
        return code
    text = _translated(example)
    code = jit.object_code(text, *processor, speed=2)
    for entry in entries:
        with suppress(Error):
            write_sealed(entry, code)
            break
    return code


def _translated(example: State) -> str:
    """Numba would optimise each function again within each caller. That can be turned off only for a whole process."""
    empty = State(*(np.zeros((0,) * table.ndim, table.dtype) for table in example))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", f"{__package__}.translate", _NAME]
    finished = subprocess.run(command, input=pickle.dumps(empty), capture_output=True, env=environment, check=False)
    if finished.returncode:
        raise Fault(f"Numba could not compile the simulator:\n{finished.stderr.decode(errors='replace')}")
    return finished.stdout.decode()
