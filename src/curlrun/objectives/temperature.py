"""The scale of a loss's input, chosen so that the temperature is applied exactly once."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType

from curlrun.objectives.base import Objective


def get_input_temperature(objective: Objective) -> float | None:
    """Return the T for which `objective.forward` receives embeddings of norm 1/√T, or None if they are unscaled."""
    if objective.scales_itself or objective.temperature is None:
        return None
    objective_class: type = type(objective)
    if objective.scales_itself is None and "temperature" in _find_forward_attributes(objective_class):
        return 1.0
    return objective.temperature


@cache
def _find_forward_attributes(objective_class: type) -> set[str]:
    """Return the attribute names that `forward` reads, directly or through the class's methods and properties."""
    subclasses = [base for base in objective_class.__mro__ if base not in Objective.__mro__]
    names: set[str] = set()
    pending_names = {"forward"}
    while pending_names:
        name = pending_names.pop()
        names.add(name)
        for base in subclasses:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                pending_names |= set(_iter_loaded_attributes(inspect.unwrap(function).__code__)) - names
    return names


def _iter_loaded_attributes(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # a nested function or a generator expression
            yield from _iter_loaded_attributes(instruction.argval)
