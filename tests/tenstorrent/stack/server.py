"""Runs wolfpine, as the driver asks it to: server.py RELEASE."""

import os
import sys
from importlib import import_module

import amendments
import block_floats

if __name__ == "__main__":
    chip = os.environ["SIMULATED_CHIP"]
    amendments.multicast_only_to_other_cores(chip)
    amendments.accumulate_in_l1()
    block_floats.add_block_floats()
    if sys.argv[1] == "legacy":
        import_module("legacy.protocol").adapt(chip)
    sys.exit(
        import_module(f"framework.sim.{chip}.__main__").main(
            ["--mock-tensix"] if "TT_SIM_MOCK_TENSIX" in os.environ else []
        )
    )
