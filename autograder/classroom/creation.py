"""Makes a course, or adds lessons to one."""

import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from autograder import __version__, course, notebook_file
from autograder.classroom import gradebook
from autograder.classroom.layout import FORMAT, SEED, SETTINGS, Assignment, Course
from autograder.exercises import find_exercise
from autograder.storage import write_atomically, write_json

CONFIG = """import os
from pathlib import Path

c = get_config()  # noqa: F821
here = Path(__file__).resolve().parent

c.CourseDirectory.root = str(here)
c.CourseDirectory.course_id = "{course_id}"

# The hidden tests draw their inputs from this seed. Keep the file from students.
os.environ["TORCH_PATTERNS_SEED"] = (here / "{seed}").read_text(encoding="utf-8-sig").strip()

c.Execute.skip_cells_with_tag = "demo"
c.Execute.timeout = 180
c.GenerateAssignment.preprocessors.prepend(["autograder.classroom.preprocessors.FollowPoints"])
"""


def _source_for_a_class(lesson: course.Lesson) -> str:
    """The solution notebook, with no way to the final hints or the solutions left in it."""
    notebook = notebook_file.load(lesson.solution)
    for cell in notebook["cells"]:
        text = notebook_file.cell_of(cell).source
        if cell["id"] == "setup":
            text = re.sub(r"(from autograder import .*), solution\b", r"\1", text)
        elif cell["id"].endswith("-hint"):
            text = text.replace('")', '", final=False)')
        cell["source"] = text.splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def write_syllabus(taught: Course) -> None:
    assignments = taught.assignments()
    points = {each.name: each.paper().max_score for each in assignments}
    minutes = sum(each.lesson.minutes for each in assignments)
    lines = [
        "# Syllabus",
        "",
        f"Lessons: {len(assignments)}. Minutes: about {minutes}. Points: {sum(points.values()):g}.",
    ]
    for assignment in assignments:
        lesson, included = assignment.lesson, {each.lesson.number for each in assignments}
        earlier = [
            number if number in included else f"{number} (not in this course)" for number in lesson.builds_on
        ]
        lines += ["", f"## {lesson.number}. {lesson.title}", "", lesson.summary, ""]
        lines.append(
            f"Minutes: {lesson.minutes}. Points: {points[lesson.name]:g}. "
            f"Prerequisites: {', '.join(earlier) or 'none'}."
        )
        lines += ["", "| Exercise | Points | Objectives: write code in which |", "|:--|--:|:--|"]
        for test in assignment.paper().tests:
            demands = [each.demand for each in find_exercise(test.exercise).criteria] if test.exercise else []
            objectives = "; ".join(demands).replace("|", r"\|") or "the instructor's own test passes"
            lines.append(f"| `{test.exercise or test.id}` | {test.points:g} | {objectives} |")
    write_atomically(taught.root / "syllabus.md", "\n".join(lines) + "\n")


def _found(folder: Path) -> None:
    if folder.exists() and (
        not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())
    ):
        raise ValueError(f"{folder} is not empty, and is not a course of ours. Name a new folder.")
    (folder / SEED).parent.mkdir(mode=0o700, parents=True)
    (folder / SEED).write_text(f"{10**17 + secrets.randbelow(9 * 10**17)}\n", encoding="ascii")
    (folder / SEED).chmod(0o600)
    write_atomically((folder / SEED).with_name(".gitignore"), "*\n")
    course_id = re.sub(r"[^A-Za-z0-9_-]+", "-", folder.resolve().name).strip("-") or "course"
    write_atomically(folder / "nbgrader_config.py", CONFIG.format(course_id=course_id, seed=SEED))
    (folder / "submitted").mkdir()
    write_json(folder / SETTINGS, {"format": FORMAT, "grader_version": __version__})


def create(folder: Path, lessons: Sequence[course.Lesson]) -> tuple[Course, list[Assignment]]:
    """Returns the course, and the assignments that are new. Those that it has already are left alone."""
    if not (folder / SETTINGS).exists():
        _found(folder)
    taught, added = Course.open(folder), []
    for assignment in (Assignment(taught.root, lesson) for lesson in lessons):
        if not assignment.source.exists():
            write_atomically(assignment.source, _source_for_a_class(assignment.lesson))
        if not assignment.released.exists():
            gradebook.release(taught, assignment)
            added.append(assignment)
    write_syllabus(taught)
    return taught, added
