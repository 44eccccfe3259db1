"""How far a run has come. The script's process and the simulator's write it to a file, which the session watches."""

import os
from pathlib import Path

VARIABLE = "STACK_PROGRESS"
OPENING, OPEN, SIMULATOR_DIED = "opening", "open", "simulator died"


def report(stage):
    with Path(os.environ[VARIABLE]).open("a") as file:
        print(stage, file=file)


def stages_in(path):
    return path.read_text().splitlines() if path.exists() else []
