"""Where the built lessons lie, and what they say about themselves. Needs no torch."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FORMAT = 1
"""The version of what the course keeps under `torch_patterns` in a notebook's metadata."""

_PACKAGE = Path(__file__).parent
ROOT = _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent
NOTEBOOKS = ROOT / "notebooks"
SOLUTIONS = ROOT / "solutions"


@dataclass(frozen=True)
class Lesson:
    name: str
    title: str
    summary: str
    minutes: int
    exercises: dict[str, int]
    """Points by exercise name, in the lesson's order."""

    @property
    def number(self) -> str:
        return self.name[:2]

    @property
    def notebook(self) -> Path:
        return NOTEBOOKS / f"{self.name}.ipynb"

    @property
    def solution(self) -> Path:
        return SOLUTIONS / f"{self.name}.ipynb"


def describe(notebook_text: str) -> Lesson:
    """The lesson that a built notebook holds."""
    about = json.loads(notebook_text)["metadata"]["torch_patterns"]
    points = {exercise["name"]: exercise["points"] for exercise in about["exercises"]}
    return Lesson(about["lesson"], about["title"], about["summary"], about["minutes"], points)


@cache
def lessons() -> tuple[Lesson, ...]:
    paths = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    return tuple(describe(path.read_text(encoding="utf-8")) for path in paths)


def find_lesson(wanted: str) -> Lesson:
    """The lesson with this number (5, 05), name (gradient_accumulation) or file name."""
    stem = Path(wanted).name.removesuffix(".ipynb")
    for lesson in lessons():
        if stem.zfill(2) in (lesson.number, lesson.name, lesson.name[3:]):
            return lesson
    known = ", ".join(lesson.name for lesson in lessons())
    raise ValueError(f"There is no lesson {wanted!r}. The lessons are: {known}.")
