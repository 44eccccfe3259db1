"""Runs the benchmarks, and writes what they print into the manual.

    python benchmarks/manual.py [WORD ...]     only the commands that hold one of the words

A page has each command in a comment, and what it printed between that and `<!-- end -->`:

    <!-- bench: mesh_limit.py -->              it runs beside others
    <!-- bench alone: cpu_models.py -->        it is timed, so nothing else runs meanwhile

Each part is written as soon as it is known. A command's single cases, and its complaints, are kept in build/bench.
"""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PART = re.compile(r"^(<!-- bench( alone)?: (.+?) -->\n).*?^(?=<!-- end -->)", re.DOTALL | re.MULTILINE)
MOST_AT_ONCE = 4
"""A large model takes a few GB."""
_editing = threading.Lock()


class Part(NamedTuple):
    page: Path
    command: str
    runs_alone: bool


def parts_in(folder: Path) -> list[Part]:
    pages = sorted(folder.rglob("*.md"))
    return [Part(page, found[3], bool(found[2])) for page in pages for found in PART.finditer(page.read_text())]


def write(part: Part, figures: str) -> None:
    def filled(found: re.Match) -> str:
        return f"{found[1]}\n{figures.strip()}\n\n" if found[3] == part.command else found[0]

    with _editing:
        part.page.write_text(PART.sub(filled, part.page.read_text()))


def run(part: Part) -> bool:
    """A command that fails leaves its page as it was."""
    log = ROOT / "build/bench" / (re.sub(r"\W+", "-", part.command) + ".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    started, command = time.monotonic(), [sys.executable, *f"benchmarks/{part.command}".split()]
    with log.open("w") as details:
        finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=details, text=True, check=False)
    if finished.returncode == 0:
        write(part, finished.stdout)
    outcome = f"wrote {part.page.name}" if finished.returncode == 0 else f"FAILED, see {log}"
    print(f"{part.command}: {outcome}, after {time.monotonic() - started:.0f} s", flush=True)
    return finished.returncode == 0


def main(*words: str) -> int:
    parts = [part for part in parts_in(ROOT / "docs") if not words or any(word in part.command for word in words)]
    print(f"{len(parts)} commands to run", flush=True)
    passed = [run(part) for part in parts if part.runs_alone]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
        passed += pool.map(run, [part for part in parts if not part.runs_alone])
    return 0 if parts and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
