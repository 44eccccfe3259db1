"""Runs a script inside the stack's Python, as `python SCRIPT` would: device.py SCRIPT [ARGUMENT...]."""

import os
import runpy
import sys
import traceback
from pathlib import Path

import progress


def reporting(open_device):
    def open_and_report(*args, **options):
        progress.report(progress.OPENING)
        device = open_device(*args, **options)
        progress.report(progress.OPEN)
        return device

    return open_and_report


def status_of(script):
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def main():
    import ttnn

    ttnn.open_device, ttnn.open_mesh_device = reporting(ttnn.open_device), reporting(ttnn.open_mesh_device)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    # Closing a simulated device takes seconds, and the simulator ends with this process anyway.
    ttnn.close_device = lambda device: None
    os._exit(status_of(sys.argv[0]))


if __name__ == "__main__":
    main()
