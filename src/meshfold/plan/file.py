"""Plans as JSON: one for each launch, in order."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, with_config

from meshfold.plan.plan import Plan
from meshfold.support import documents

FORMAT = 1


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class _PlanFile:
    launches: tuple[Plan, ...]
    format: int = FORMAT


def to_document(plans: Sequence[Plan]) -> dict[str, Any]:
    return {"format": FORMAT, "launches": [plan.as_table() for plan in plans]}


def from_document(document: Any, file: str) -> tuple[Plan, ...]:
    documents.check_format(document, FORMAT, file)
    return documents.validate(_PlanFile, document, file).launches


def to_json(plans: Sequence[Plan]) -> str:
    return json.dumps(to_document(plans), indent=2) + "\n"


def from_json(text: str, file: str) -> tuple[Plan, ...]:
    return from_document(documents.parse_json(text, file), file)
