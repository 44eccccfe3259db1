"""Runs a script on the stack, inside its Python: device.py RELEASE SCRIPT [ARGUMENT...]."""

import ctypes
import os
import runpy
import sys
import traceback
from pathlib import Path

OPENED = "the device is open"
CRASHED = 70


def announce_opening(ttnn):
    open_device = ttnn.open_device

    def open_and_announce(**options):
        device = open_device(**options)
        print(OPENED, flush=True)
        return device

    ttnn.open_device = open_and_announce


def main():
    release, *sys.argv = sys.argv[1:]
    if release == "legacy":
        ctypes.CDLL(str(Path(sys.prefix).parent / "translation.so"), ctypes.RTLD_GLOBAL)
    import ttnn

    if release == "legacy":
        runpy.run_path(str(Path(__file__).parent / "legacy/host.py"))["modernise"](ttnn)
    announce_opening(ttnn)
    sys.path[0] = str(Path(sys.argv[0]).parent)
    # Closing a simulated device takes seconds, and the simulator ends with this process anyway.
    ttnn.close_device = lambda device: None
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit:
        os._exit(exit.code or 0)
    except Exception:
        traceback.print_exc()
        os._exit(CRASHED)
    os._exit(0)


if __name__ == "__main__":
    main()
