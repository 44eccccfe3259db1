"""A benchmark prints its part of the manual, as Markdown. Its single cases go to standard error."""

import sys

from meshfold.machine.load import load_machine


def heading(*columns: str) -> None:
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def row(*cells: object) -> None:
    print("|" + "|".join(f" {cell} " if cell != "" else " " for cell in cells) + "|", flush=True)


def detail(*parts: object) -> None:
    print(*parts, file=sys.stderr, flush=True)


def this_computer() -> str:
    """Its threads, its processor and the width of its vectors."""
    return load_machine("cpu").header.description.partition(": ")[2]
