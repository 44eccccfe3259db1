"""A program that reads a pickled State, and writes the event loop for its types as LLVM text."""

import pickle
import sys

from meshfold.simulator.timing import compiling, events

if __name__ == "__main__":
    sys.stdout.write(compiling.to_llvm(events.advance, pickle.load(sys.stdin.buffer), name=sys.argv[1]))
