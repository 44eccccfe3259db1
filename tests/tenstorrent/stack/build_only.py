"""Calls an emitted op.py on tensors that hold nothing, to have its kernels built: build_only.py FOLDER."""

import sys

import ttnn

sys.path.insert(0, sys.argv[1])
import check
import op

device = ttnn.open_device(device_id=0)
given = check.ARGUMENTS.items()
op.ENTRY(*(op._empty(name, *value, device) if isinstance(value, check.Input) else value for name, value in given))
