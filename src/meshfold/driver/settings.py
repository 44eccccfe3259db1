"""Everything that steers a compilation, as one record. Its fields are `mf.compile`'s keywords, and make the flags.

This module loads nothing heavy, as `meshfold --help` reads it.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from meshfold.errors import Error, unknown

if TYPE_CHECKING:
    from meshfold.plan.plan import Plan

PathLike = str | os.PathLike[str]


class Flag(NamedTuple):
    name: str
    kind: Literal["text", "path", "switch", "number", "keys", "layouts", "choices"]
    """A switch reverses its field's default. The last three may be repeated, as KEY=VALUE."""
    help: str
    metavar: str | None = None


EVERYTHING = ""
"""The key of a choice that is given without one."""
OBJECTIVES = ("time", "energy", "edp")
YIELDING = ("storage", "max_error", "winograd", "objective")
"""Where a source has a parameter of one of these names, the keyword is the source's."""


def _setting(default: Any, *flag: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(*flag)})


@dataclass(frozen=True)
class Settings:
    pin: Mapping[str, Any] | None = _setting(
        None, "--pin", "keys", "Fix one key of the plan, and search the rest.", "KEY=VALUE"
    )
    set: Mapping[str, Any] | None = _setting(None, "--set", "keys", "Change one key of the machine file.", "KEY=VALUE")
    plan: "PathLike | Plan | Sequence[Plan] | None" = _setting(  # noqa: RUF009
        None, "--plan", "path", "Replay a saved plan instead of searching."
    )
    baseline: str | None = _setting(None, "--baseline", "text", "Use a fixed rule instead of the search.", "NAME")
    layout: str | Mapping[str, str] | None = _setting(
        None, "--layout", "layouts", "Place one tensor, or all if NAME= is left out.", "NAME=dram|l1|rows|free"
    )
    no_cache: bool = _setting(False, "--no-cache", "switch", "Neither read nor write cached plans.")
    tune: bool = _setting(True, "--no-tune", "switch", "Take the plan with the best estimate, and simulate no others.")
    fidelity: str | Mapping[str, str] | None = _setting(
        None, "--fidelity", "choices", "The matrix unit's passes, such as HiFi2, for all or by a pattern.", "[KEY=]NAME"
    )
    accumulate: str = _setting("f32", "--accumulate", "text", "The type of intermediate values.", "f32|bf16")
    exp: str = _setting("accurate", "--exp", "text", "Which exponential to use.", "accurate|fast")
    storage: str | Mapping[str, str] | None = _setting(
        None, "--storage", "choices", "A model's types in memory, for all or by role or pattern; or auto.", "[KEY=]TYPE"
    )
    max_error: float | None = _setting(
        None, "--max-error", "number", "What --storage auto may cost, such as 0.01.", "E"
    )
    winograd: bool = _setting(
        False, "--winograd", "switch", "On a CPU, take a model's 3x3 convolutions faster and a little less exactly."
    )
    objective: str = _setting(
        "time", "--objective", "text", "What to minimise. edp is energy times time.", "time|energy|edp"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            wanted = _wanted_instead(FLAGS[setting.name], value)
            if wanted and not (value is None and setting.default is None):
                raise Error(
                    f"{setting.name}= steers the planner, and takes {wanted}, not this {type(value).__name__}. "
                    "If the source has an argument of that name, pass it by position."
                )
        has_budget = self.max_error is not None
        if has_budget != (self.storage == "auto") or (self.max_error is not None and not 0 < self.max_error < math.inf):
            raise Error("storage auto and a positive max_error go together, as in --storage auto --max-error 0.01.")
        if self.objective not in OBJECTIVES:
            raise unknown("objective", self.objective, OBJECTIVES)
        if self.plan is not None and self.baseline:
            raise Error("a plan to replay and a baseline each decide everything. Give one of them.")

    def choices(self, name: str) -> Mapping[str, str]:
        """One of the settings that may be given by keys."""
        given = getattr(self, name)
        return {EVERYTHING: given} if isinstance(given, str) else given or {}

    @staticmethod
    def of(keywords: Mapping[str, Any], what: str, place: str, others: Sequence[str] = ()) -> "Settings":
        """Refuses a keyword that is none of these. `others` are those that the caller has taken for itself."""
        for name in keywords.keys() - FLAGS.keys():
            raise unknown(what, name, [*others, *FLAGS], place)
        return Settings(**keywords)


def _wanted_instead(flag: Flag, value: object) -> str:
    """Nothing if the value is of the flag's kind. A plan is checked as it is read."""
    has_names = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    match flag.kind:
        case "text" if not isinstance(value, str):
            return "a str"
        case "number" if not isinstance(value, float | int):
            return "a float"
        case "switch" if isinstance(value, str):
            return "a bool"
        case "keys" if not has_names:
            return "a Mapping whose keys are str"
        case "layouts" | "choices":
            texts = [*value.keys(), *value.values()] if isinstance(value, Mapping) else [value]
            return "" if all(isinstance(each, str) for each in texts) else "a str, or a Mapping of str to str"
    return ""


FLAGS: dict[str, Flag] = {setting.name: setting.metadata["flag"] for setting in fields(Settings)}
