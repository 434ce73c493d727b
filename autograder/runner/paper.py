"""What a submission is graded against: the tests and points in an nbgrader source notebook."""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autograder import course, notebook_file
from autograder.notebook_file import Cell


@dataclass(frozen=True)
class TestCell:
    id: str
    points: float
    exercise: str | None
    """The course's exercise that this cell grades, if any."""
    code: str
    """What an instructor has added to the cell."""


@dataclass(frozen=True)
class Paper:
    lesson: course.Lesson
    cells: tuple[Cell, ...]
    tests: tuple[TestCell, ...]

    @property
    def max_score(self) -> float:
        return sum(test.points for test in self.tests)

    @property
    def preamble(self) -> list[Cell]:
        """The cells that run first, whatever became of the student's copies."""
        return [
            cell
            for cell in self.cells
            if cell.kind == "code" and (cell.id == "setup" or cell.id.endswith("-given"))
        ]


def _added_code(source: str) -> str:
    """A standard test cell without the three statements that the build wrote."""
    built = re.compile(r"(check|hidden_test)\(|from autograder import hidden_test$")
    return "\n".join(code for code in map(ast.unparse, ast.parse(source).body) if not built.match(code))


def read_paper(path: Path, lesson: course.Lesson) -> Paper:
    try:
        notebook, tests = notebook_file.load(path), []
        for raw in notebook["cells"]:
            cell, marks = notebook_file.cell_of(raw), raw.get("metadata", {}).get("nbgrader", {})
            if cell.kind == "code" and marks.get("grade") and not marks.get("solution"):
                exercise = cell.id.removesuffix("-test")
                standard = cell.id.endswith("-test") and exercise in lesson.exercises
                code = _added_code(cell.source) if standard else cell.source
                tests.append(TestCell(cell.id, float(marks["points"]), exercise if standard else None, code))
    except (notebook_file.Unreadable, SyntaxError, KeyError) as error:
        raise ValueError(f"The source notebook {path} cannot be used: {error}") from None
    return Paper(lesson, tuple(notebook_file.cells_of(notebook)), tuple(tests))


@cache
def standard_paper(lesson_name: str) -> Paper:
    lesson = course.find_lesson(lesson_name)
    return read_paper(lesson.solution, lesson)
