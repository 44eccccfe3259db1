"""The ways in which meshfold stops: refused input, and faults of its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class Error(Exception):
    """Input that meshfold refuses. The message gives the place, the numbers and the remedy."""


class Fault(Exception):
    """IR that meshfold made broke a rule, deadlocked or misused memory. This is our bug, and never a refusal."""


class Infeasible(Error):
    """A plan that is not legal, or does not fit. It is the only reason for which a search may pass a plan over."""


class NoRule(Error):
    """A baseline says nothing about this kernel."""


@contextmanager
def verifying(author: str) -> Iterator[None]:
    """A verifier words its findings for users' kernels. In IR that `author` made, each is a fault."""
    try:
        yield
    except Error as error:
        raise Fault(f"{author} made IR that is not valid: {error}") from error


@contextmanager
def infeasible_if_refused() -> Iterator[None]:
    """For code that checks a plan's decisions, and does nothing else."""
    try:
        yield
    except Error as error:
        raise Infeasible(str(error)) from None


@contextmanager
def missing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import of an optional package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("meshfold."):
            raise
        raise Error(f"{purpose} needs {error.name}. {install_hint(extra)}") from None


def install_hint(extra: str) -> str:
    """pip reads the extra from the meshfold that is installed, wherever that came from."""
    return f"Run: pip install 'meshfold[{extra}]'"


def unknown(what: str, name: str, valid: Iterable[str], place: str = "") -> Error:
    """The error for a name that is not among `valid`, suggesting the nearest."""
    choices = list(valid)
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), by_lowercase, n=1)
    message = f"{place}: unknown {what} '{name}'." if place else f"unknown {what} '{name}'."
    if nearest:
        message += f" Did you mean '{by_lowercase[nearest[0]]}'?"
    return Error(f"{message} Choices: {', '.join(choices) or 'none'}.")
