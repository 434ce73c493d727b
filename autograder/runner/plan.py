"""Recognises a submission's lesson by its content, and decides which of its cells to run."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autograder import course
from autograder.notebook_file import Cell, Unreadable, cells_of
from autograder.publish.colab import FIRST_LINE
from autograder.runner.names import names_in
from autograder.runner.paper import Paper
from autograder.storage import decode

MAX_MODULE_BYTES = 1_000_000


@dataclass(frozen=True)
class Step:
    """One thing for the worker to do. Its kind is "cell", "exercise", or "test" for an instructor's own."""

    kind: str
    key: str
    code: str = ""
    names: tuple[str, ...] = ()
    """For an exercise, its answers' names."""
    uses: tuple[str, ...] = ()
    """For an exercise, the other global names that its answers depend on."""
    defined_in: tuple[str, ...] = ()
    """For an exercise, the keys of the cells that bind its answers."""


def code_cells(notebook: dict[str, Any]) -> dict[str, Cell]:
    """By "cell N", counting all cells from 1. An answer cell counts even if it has become text by a slip."""
    return {
        f"cell {number}": cell
        for number, cell in enumerate(cells_of(notebook), 1)
        if cell.kind == "code" or cell.id.endswith("-answer")
        if cell.source.strip() and not cell.source.startswith(FIRST_LINE)
    }


def evidence(notebook: dict[str, Any]) -> dict[str, int]:
    """By lesson, how many signs of its exercises the notebook has: answers, checks and cell ids."""
    cells = code_cells(notebook).values()
    bound = {name for cell in cells for name in names_in(cell.source).binds}
    checked = {name for cell in cells for name in re.findall(r"""\bcheck\(\s*["'](\w+)""", cell.source)}
    ids = {cell.id for cell in cells}
    return {
        lesson.name: sum(
            bound.issuperset(answers) + (name in checked) + (f"{name}-answer" in ids)
            for name, answers in lesson.answers.items()
        )
        for lesson in course.lessons()
    }


def recognise(notebook: dict[str, Any]) -> course.Lesson:
    signs, about = evidence(notebook), notebook["metadata"].get("torch_patterns")
    claimed = about.get("lesson") if isinstance(about, dict) else None
    likeliest = [name for name, count in signs.items() if count == max(signs.values()) > 0]
    if not likeliest:
        raise Unreadable("The notebook has no exercise of any lesson in this version of the course.")
    if len(likeliest) > 1 and claimed not in likeliest:
        raise Unreadable(
            f"The notebook could be {' or '.join(likeliest)}. Hand in one notebook for each lesson."
        )
    return course.find_lesson(str(claimed) if claimed in likeliest else likeliest[0])


def _needed(
    wanted: Iterable[str], cells: dict[str, Cell], demos: set[str], provided: set[str]
) -> tuple[set[str], set[str]]:
    """The cells that these names depend on, and the names met on the way.

    A demo cell is needed only for a name that no other cell binds.
    """
    keys: set[str] = set()
    seen, queue = set(wanted), list(wanted)
    while queue:
        name = queue.pop()
        binders = {key for key, cell in cells.items() if name in names_in(cell.source).binds}
        for key in (binders - demos or (set() if name in provided else binders)) - keys:
            keys.add(key)
            fresh = names_in(cells[key].source).uses - seen
            seen |= fresh
            queue += fresh
    return keys, seen


def plan(notebook: dict[str, Any], paper: Paper) -> list[Step]:
    demo_texts = {cell.source.strip() for cell in paper.cells if "demo" in cell.tags}
    demo_ids = {cell.id for cell in paper.cells if "demo" in cell.tags}
    preamble = {cell.source.strip() for cell in paper.preamble}
    answers = {name for names in paper.lesson.answers.values() for name in names}
    cells = {key: cell for key, cell in code_cells(notebook).items() if cell.source.strip() not in preamble}

    def is_demo(cell: Cell) -> bool:
        marked = "demo" in cell.tags or cell.id in demo_ids
        return cell.source.strip() in demo_texts or (marked and not names_in(cell.source).binds & answers)

    demos = {key for key, cell in cells.items() if is_demo(cell)}
    provided = answers | {name for cell in paper.preamble for name in names_in(cell.source).binds}
    tests, to_run = [], set(cells) - demos
    for test in paper.tests:
        if test.exercise:
            names = paper.lesson.answers[test.exercise]
            keys, uses = _needed(names, cells, demos, provided)
            homes = tuple(
                key for key in cells if key not in demos and names_in(cells[key].source).binds & set(names)
            )
            tests.append(Step("exercise", test.exercise, "", names, tuple(sorted(uses - set(names))), homes))
            to_run |= keys
        if test.code:
            tests.append(Step("test", f"test {test.id}", test.code))
            to_run |= _needed(names_in(test.code).uses - names_in(test.code).binds, cells, demos, provided)[0]
    return [
        *(Step("cell", f"the lesson's cell {cell.id}", cell.source) for cell in paper.preamble),
        *(Step("cell", key, cell.source) for key, cell in cells.items() if key in to_run),
        *tests,
    ]


def modules_beside(path: Path, steps: Iterable[Step]) -> dict[str, str]:
    """The student's own Python files that the notebook imports, by file name."""
    found: dict[str, str] = {}
    beside = {
        each.stem: each for each in path.parent.glob("*.py") if each.is_file() and not each.is_symlink()
    }
    queue = [name for step in steps for name in names_in(step.code).imports]
    while queue:
        module = beside.pop(queue.pop(), None)
        if module and module.stat().st_size <= MAX_MODULE_BYTES:
            found[module.name] = decode(module.read_bytes())
            queue += names_in(found[module.name]).imports
    return found
