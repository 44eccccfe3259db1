"""A long spell of drawn cases, each checked against NumPy or PyTorch: python tests/spell.py CASES [KIND...].

It counts the cases by kind and outcome. A draw whose plan does not fit is discarded, and is no case.
One that is wrong, faults or hangs is printed, with the command that repeats it.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from random import Random

from hypothesis.control import BuildContext
from hypothesis.errors import StopTest, UnsatisfiedAssumption
from hypothesis.internal.conjecture.data import ConjectureData
from support import drawn

from meshfold.errors import Error, Infeasible

MOST_SECONDS = 120
OUTCOMES = "right", "discarded", "refused", "wrong", "fault", "hang"


def check_graph(draw, target):
    from support import drawn_graphs

    drawn_graphs.check_graph(draw, target)


KINDS = {
    "library-kernels": (drawn.check_library_kernel, 0.36),
    "expressions": (drawn.check_expression, 0.30),
    "accesses": (drawn.check_access, 0.22),
    "run-time-lengths": (drawn.check_run_time_lengths, 0.10),
    "graphs-on-cpu": (partial(check_graph, target="cpu"), 0.012),
    "graphs-on-wormhole": (partial(check_graph, target="wormhole"), 0.008),
}
"""Each check, and its share of the cases. A graph takes the longest, as its launches are searched for."""


class Hang(BaseException):
    """Not an Exception, so that nothing on the way catches it."""


def outcome_of(check, seed):
    """Under `@given`, most draws would be slight changes of earlier ones. Here each has a seed of its own."""
    data = ConjectureData(random=Random(seed))
    signal.signal(signal.SIGPROF, stop_hanging)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        with BuildContext(data, wrapped_test=check):
            check(data.draw)
    except (Infeasible, UnsatisfiedAssumption, StopTest):
        return "discarded", ""
    except Error as refusal:
        return "refused", str(refusal)
    except AssertionError:
        return "wrong", traceback.format_exc(-3)
    except Exception:
        return "fault", traceback.format_exc(-6)
    except Hang:
        return "hang", traceback.format_exc(-6)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "right", ""


def run_kind(kind, cases, first_seed):
    check, share = KINDS[kind]
    counts = Counter()
    while counts.total() - counts["discarded"] < cases * share:
        seed = first_seed + counts.total()
        outcome, details = outcome_of(check, seed)
        counts[outcome] += 1
        if details:
            print(f"{outcome}: python tests/spell.py 1 {kind} --seed {seed}\n{details}", flush=True)
    return counts


def stop_hanging(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, help="how many to run, of all kinds together")
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--seed", type=int, default=0, help="of each kind's first draw")
    arguments = parser.parse_args()
    is_sound = True
    for kind in arguments.kinds:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as os.environ["MESHFOLD_CACHE"]:
            counts = run_kind(kind, arguments.cases, arguments.seed)
        found = ", ".join(f"{outcome} {counts[outcome]:,}" for outcome in OUTCOMES)
        print(f"{kind}: {found}; {time.process_time() - started:.0f} CPU seconds", flush=True)
        is_sound &= not (counts["wrong"] or counts["fault"] or counts["hang"])
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
