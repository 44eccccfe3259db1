"""The storage types that a user asks for, by tensors' roles and by patterns of their names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from meshfold.dtypes import DTYPES, as_dtype
from meshfold.errors import Error, unknown
from meshfold.ir.module import Role

ROLES = {"weights": Role.WEIGHT, "activations": Role.TEMPORARY, "state": Role.STATE}
INTEGERS = {"int8": 8, "int4": 4}
"""These have scales, and are for the weights of products."""
TYPES = (*(name for name, dtype in DTYPES.items() if dtype.is_float), *INTEGERS)
_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Precision:
    roles: Mapping[Role, str]
    patterns: Mapping[str, str]

    @staticmethod
    def of(choices: Mapping[str, object]) -> "Precision":
        """An empty key stands for every role that can have the type."""
        types = {key: _type_named(given) for key, given in choices.items()}
        roles = {}
        if everything := types.pop("", None):
            roles = dict.fromkeys([Role.WEIGHT] if everything in INTEGERS else ROLES.values(), everything)
        for key in [key for key in types if key in ROLES]:
            if types[key] in INTEGERS and ROLES[key] is not Role.WEIGHT:
                raise Error(
                    f"storage: {types[key]} needs scales that are known ahead, so {key} cannot have it. Use bfp8."
                )
            roles[ROLES[key]] = types.pop(key)
        return Precision(roles, types)

    def by_pattern(self, names: Iterable[str]) -> str:
        return last_match(self.patterns, names)

    def integer_bits(self, weight: str) -> int:
        return INTEGERS.get(self.by_pattern([weight]) or self.roles.get(Role.WEIGHT, ""), 0) if weight else 0

    def check_integers(self, quantised: Collection[str]) -> None:
        """A pattern that asks for integers in vain would pass for a test of them."""
        for pattern, choice in self.patterns.items():
            if choice in INTEGERS and not last_match({pattern: choice}, quantised):
                raise Error(f"storage: {choice} is for the weights of products, and '{pattern}' names none. Use bfp8.")


def last_match(choices: Mapping[str, str], names: Iterable[str]) -> str:
    given = [name for name in names if name]
    matches = (choice for key, choice in reversed(list(choices.items())) if any(fnmatchcase(x, key) for x in given))
    return next(matches, "")


def check_patterns(setting: str, patterns: Iterable[str], names: Iterable[str]) -> None:
    """One that matches nothing is likely misspelt."""
    known = list(dict.fromkeys(filter(None, names)))
    for pattern in patterns:
        if not last_match({pattern: "found"}, known):
            roles = f" The roles are {', '.join(ROLES)}." if setting == "storage" else ""
            raise Error(
                f"{setting}: '{pattern}' matches nothing. Names are such as {', '.join(known[:_NAMES_SHOWN])}.{roles}"
            )


def _type_named(given: object) -> str:
    name = str(given).strip().lower()
    try:
        name = name if name in INTEGERS else as_dtype(given).name.replace("i8", "int8")
    except Error:
        name = str(given)
    if name not in TYPES:
        raise unknown("storage type", name, TYPES)
    return name
