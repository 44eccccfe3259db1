"""Runs the Triton kernels that matter in production, as installed, and compares them with PyTorch.

    python benchmarks/production_kernels.py [--cpu | --interpret] [NAME ...]

The list was chosen without regard to what meshfold supports, so a refused case stays on it.
A NAME is a source (vllm, sglang, fla, gems, inductor) or a case. Exits 1 on a wrong value or a fault.
Needs the `conformance` extra, torch 2.13, and three packages without their dependencies, which need a GPU:

    pip install --no-deps vllm==0.36.0 sglang==1.0.1 flag_gems==5.0.2
"""

import argparse
import multiprocessing
import os
import sys
import traceback
import warnings
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from kernel_cases import Case, Row, on_wormhole, outcomes, print_table, selected
from production import all_cases
from production.interpreter import interpreted

import meshfold as mf

SECONDS_PER_CASE = 180
RUNNING = {"wormhole": on_wormhole, "cpu": partial(mf.on, "cpu", tune=False), "interpret": interpreted}

# Each case has a process, so that a crash, a hang or a stand-in ends with it. The server saves it the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "triton", "meshfold.driver.compile"])


def fault(reason: str) -> Row:
    return Row("forward", [], f"FAULT: {reason}", "")


def described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"


def run_and_send(name: str, mode: str, parent: Connection) -> None:
    warnings.simplefilter("ignore")
    (case,) = (case for case in all_cases() if case.name == name)
    try:
        (row,) = outcomes(case, RUNNING[mode], emits=mode == "wormhole")
    except Exception as error:
        traceback.print_exc()
        row = fault(described(error))
    if row.outcome == "right" and not row.kernels and mode != "interpret":
        row = fault("no kernel was launched")
    parent.send(row._replace(outcome=" ".join(row.outcome.split())))


def isolated(mode: str, case: Case) -> list[Row]:
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=run_and_send, args=(case.name, mode, sender))
    process.start()
    sender.close()  # or the child's death would not end the pipe
    try:
        if not receiver.poll(SECONDS_PER_CASE):
            return [fault(f"no result in {SECONDS_PER_CASE} s")]
        return [receiver.recv()]
    except EOFError:
        return [fault("the process died")]
    finally:
        process.kill()
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    modes = parser.add_mutually_exclusive_group()
    add_mode = partial(modes.add_argument, dest="mode", action="store_const", default="wormhole")
    add_mode("--cpu", const="cpu", help="run on the cpu target, untuned, and emit nothing")
    add_mode("--interpret", const="interpret", help="check the cases themselves, with Triton's interpreter")
    arguments = parser.parse_args()

    cases = selected(all_cases(), arguments.names)
    if not cases:
        parser.error(f"no case is named {' or '.join(arguments.names)}")
    # Triton reads this as it is imported, which the cases' processes do afresh.
    os.environ["TRITON_INTERPRET"] = str(int(arguments.mode == "interpret"))
    counts = print_table(cases, partial(isolated, arguments.mode))
    sys.exit(bool(counts["WRONG"] or counts["FAULT"]))


if __name__ == "__main__":
    main()
