"""Calls an emitted op.py on tensors that hold nothing, which suits a mock card: launch.py FOLDER."""

import sys

import ttnn

sys.path.insert(0, sys.argv[1])
import check
import op

device = ttnn.open_device(device_id=0)
op.ENTRY(*(check.ARGUMENTS | {name: op._empty(name, *kind, device) for name, kind in op.TENSORS.items()}).values())
