"""Runs any script on the test stack, and exits with the script's status. The stack is installed on first use."""

import argparse
import sys
from pathlib import Path

from stack import session

SIMULATOR_FAILED = 70


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", choices=session.CARD_OF)
    parser.add_argument("--mock", action="store_true", help="a card with a real one's grid, on which nothing executes")
    parser.add_argument("--simulator", metavar="LIBRARY", help="in place of wolfpine; by default $TT_METAL_SIMULATOR")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT [ARG...]")
    options = parser.parse_args()
    simulator = None if options.mock else options.simulator or session.named_simulator(options.chip)
    for path in filter(None, [options.command[0], simulator]):
        if not Path(path).is_file():
            parser.error(f"there is no file {path}")
    status = session.run(options.chip, options.command, options.mock, simulator)
    if status is None:
        print("The simulator crashed, or did not open.", file=sys.stderr)
        return SIMULATOR_FAILED
    return status


if __name__ == "__main__":
    sys.exit(main())
