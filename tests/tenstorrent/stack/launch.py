"""Calls an emitted op.py on tensors that hold nothing, which suits a mock card: launch.py FOLDER."""

import sys

import ttnn

sys.path.insert(0, sys.argv[1])
import check
import op

device = ttnn.open_device(device_id=0)
owned = {name: op._empty(name, *op.TENSORS[name], device) for name in op.PAGES}
for case in check.CASES:
    inputs = {name: x for name, x in case.arguments.items() if isinstance(x, check.Input) and not x.is_owned}
    blanks = {name: op._empty(name, x.shape, op.TENSORS[name][1], device) for name, x in inputs.items()}
    op.ENTRIES[case.entry](*(case.arguments | blanks | owned).values())
