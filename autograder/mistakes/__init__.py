"""The catalogue of mistakes. Each module here lists, as MISTAKES, those that one lesson explains."""

import pkgutil
import re
from dataclasses import dataclass
from functools import cache
from importlib import import_module


@dataclass(frozen=True)
class Mistake:
    id: str
    title: str
    explanation: str
    """Why it goes wrong. Shown in verdicts, so it holds no answer."""
    look: str
    """Where to look in one's own code. Shown in verdicts too."""
    remedy: str
    """The fix, said outright. Never shown in a verdict."""
    lesson: str | None = None
    symptom: str | None = None
    """What someone would say on meeting it at work, for the index of symptoms."""
    raises: str | None = None
    """A pattern for PyTorch's error message, if that message can only mean this mistake."""


@cache
def catalogue() -> dict[str, Mistake]:
    found: dict[str, Mistake] = {}
    for module in pkgutil.iter_modules(__path__):
        for mistake in import_module(f"{__name__}.{module.name}").MISTAKES:
            if found.setdefault(mistake.id, mistake) is not mistake:
                raise ValueError(f"The mistake {mistake.id!r} is defined twice; see {module.name}.py.")
    return found


def recognise(error_message: str) -> str | None:
    """The id of the mistake that this error message gives away, if any."""
    for mistake in catalogue().values():
        if mistake.raises and re.search(mistake.raises, error_message):
            return mistake.id
    return None
