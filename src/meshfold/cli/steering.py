"""The flags that steer the planner, as Settings."""

from collections.abc import Mapping
from typing import Any

from meshfold.driver import inputs
from meshfold.driver.settings import EVERYTHING, FLAGS, Settings


def settings_of(steering: Mapping[str, Any]) -> Settings:
    """`steering` has what was typed for each flag, by the name of its setting, or None."""
    return Settings(
        **{name: _parsed(name, typed) for name, typed in steering.items() if typed is not None and typed is not False}
    )


def _parsed(name: str, typed: Any) -> Any:
    match FLAGS[name].kind:
        case "switch":
            return not getattr(Settings(), name)
        case "keys":
            return inputs.settings(FLAGS[name].name, typed)
        case "layouts":
            return inputs.layouts(typed)
        case "choices":
            choices = inputs.pairs(FLAGS[name].name, [text for text in typed if "=" in text])
            plain = [text for text in typed if "=" not in text]
            if not choices:
                return plain[-1]
            return {EVERYTHING: plain[-1], **choices} if plain else choices
    return typed
