"""Calls an emitted op.py on tensors that hold nothing, which suits a mock card: launch.py FOLDER."""

import sys

sys.path.insert(0, sys.argv[1])
import check
import op

device = op.open_device()
owned = {name: op._empty(name, *op.TENSORS[name], device) for name in op.PAGES}
for case in check.CASES:
    inputs = {name: x for name, x in case.arguments.items() if isinstance(x, check.Input) and not x.is_owned}
    shapes = {name: op.CHIPS.shard_shape(name, x.shape) for name, x in inputs.items()}
    blanks = {name: op._empty(name, shapes[name], op.TENSORS[name][1], device) for name in inputs}
    op.ENTRIES[case.entry](*(case.arguments | blanks | owned).values())
