"""Runs wolfpine, when ttnn's driver asks for it."""

import os
import sys
import traceback
from importlib import import_module

import amendments
import block_floats
import cycles
import progress


def main():
    chip = os.environ["SIMULATED_CHIP"]
    amendments.multicast_only_to_other_cores(chip)
    amendments.accumulate_in_l1()
    amendments.load_unsigned_halves()
    block_floats.add_block_floats()
    if "CYCLES_FILE" in os.environ:
        cycles.count_into(os.environ["CYCLES_FILE"])
    try:
        return import_module(f"framework.sim.{chip}.__main__").main([])
    except Exception:
        traceback.print_exc()
        progress.report(progress.SIMULATOR_DIED)  # The host would wait for it for ever.
        return 1


if __name__ == "__main__":
    sys.exit(main())
