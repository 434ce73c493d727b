"""Finds the user's own lines on the call stack."""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from autograder.grading.errors import is_learners
from autograder.rules import Finding


class Place(NamedTuple):
    file: str
    line: int


NOWHERE = Place("<unknown>", 0)
Located = tuple[Finding, Place]


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return is_learners(file) and not file.startswith(("<eval_with_key>", "<string>"))


def users_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno or 0)


def here() -> Place:
    return next(map(place_of, users_frames()), NOWHERE)


def caller() -> FrameType:
    """The frame that made the call which is being observed."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("autograder.doctor.", "autograder.probes.")
    ):
        frame = frame.f_back
    return frame


def discards_result(frame: FrameType) -> bool:
    """Whether the call that this frame is making is a statement of its own, or is assigned to `_`."""
    return _discards(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _discards(code: CodeType, offset: int) -> bool:
    step = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
    if step is None:
        return False
    return step.opname == "POP_TOP" or (step.opname.startswith("STORE_") and step.argval == "_")
