"""Search results on disk. The cache only saves time: whatever goes wrong with it, the search just runs."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from meshfold.errors import Error
from meshfold.plan import file
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.simulator.timing.run import Trace
from meshfold.support.files import cache_folder, read_sealed, write_sealed


class Ranked(NamedTuple):
    """A plan that was simulated or timed."""

    plan: Plan
    cycles: float
    bottleneck: str


def entry_for(problem: Problem, asked: object, kind: str = "json") -> Path:
    """`asked` is a record of all else that decides the result."""
    return _entry((source_digest(), problem.fingerprint(), asked), kind)


def remembered(asked: object, search: Callable[[], Any]) -> Any:
    """For a result that JSON can hold. `asked` is a record of all that decides it."""
    entry = _entry((source_digest(), asked), "json")
    with suppress(Error, ValueError):
        return json.loads(read_sealed(entry) or b"")
    found = search()
    with suppress(Error):
        write_sealed(entry, json.dumps(found).encode())
    return found


def _entry(parts: object, kind: str) -> Path:
    return cache_folder() / "plans" / f"{hashlib.sha256(repr(parts).encode()).hexdigest()}.{kind}"


class Found(NamedTuple):
    ranked: list[Ranked]
    trace: Trace | None = None
    """The winner's, if it was simulated. To do that again may take as long as the search."""


def load(entry: Path) -> Found | None:
    try:
        document = json.loads(read_sealed(entry) or b"")
        plans = file.from_document(document["plans"], str(entry))
        results = zip(plans, document["results"], strict=True)
        ranked = [Ranked(plan, float(cycles), str(why)) for plan, (cycles, why) in results]
        return Found(ranked, document["trace"] and Trace(**document["trace"]))
    except (Error, KeyError, TypeError, ValueError):
        return None


def save(entry: Path, found: Found) -> None:
    document = {
        "plans": file.to_document([each.plan for each in found.ranked]),
        "results": [(each.cycles, each.bottleneck) for each in found.ranked],
        "trace": found.trace and asdict(found.trace),
    }
    with suppress(Error):
        write_sealed(entry, json.dumps(document).encode())


@cache
def source_digest() -> str:
    """Stands for meshfold's version, and changes with every edit of a checkout too."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
