"""A page for each mistake that has a symptom, or that the doctor names."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autograder import course
from autograder.mistakes import Mistake, catalogue
from autograder.publish.site.comparisons import compare
from autograder.publish.site.damage import Damage
from autograder.publish.site.figures import Figure
from autograder.publish.site.markdown import raw
from autograder.publish.site.running import Run, cells_of
from autograder.publish.site.templating import fill

LINES = Path(__file__).with_name("lines.diff")


@dataclass(frozen=True)
class Lines:
    """An entry of lines.diff."""

    diff: tuple[str, ...]
    figure: str
    """The function that draws this mistake's damage in its lesson, if one does."""

    def side(self, sign: str) -> list[str]:
        """The wrong lines for "-", and the right ones for "+", each with its sign."""
        return [line for line in self.diff if line[0] in (" ", sign)]

    def code(self, sign: str) -> str:
        return "\n".join(line[1:] for line in self.side(sign))

    def block(self, sign: str) -> str:
        changed = ",".join(str(n) for n, line in enumerate(self.side(sign), 1) if line[0] == sign)
        caption, style = ("Wrong", "wrong") if sign == "-" else ("Correct", "right")
        options = f":caption: {caption}\n:class: lines-{style}\n"
        options += f":emphasize-lines: {changed}\n" if changed else ""
        return f"```{{code-block}} python\n{options}\n{self.code(sign)}\n```"


@cache
def all_lines() -> dict[str, Lines]:
    entries = re.findall(r"^@@ (\S+) ?(.*)\n((?:[-+ ].*\n)+)", LINES.read_text(encoding="utf-8"), re.M)
    return {mistake: Lines(tuple(diff.splitlines()), figure) for mistake, figure, diff in entries}


@cache
def named_by_the_doctor() -> frozenset[str]:
    paths = [path for part in ("doctor", "rules") for path in (course.PACKAGE / part).rglob("*.py")]
    strings = (text for path in paths for text in re.findall(r'"([\w-]+)"', path.read_text(encoding="utf-8")))
    return frozenset(catalogue().keys() & strings)


def with_a_page(lesson: course.Lesson | None) -> list[Mistake]:
    """Those of this lesson, or those of no lesson."""
    return [
        mistake
        for mistake in catalogue().values()
        if mistake.lesson == (lesson and lesson.name)
        and (mistake.symptom or mistake.id in named_by_the_doctor())
    ]


def figure_of(mistake: Mistake, lesson: course.Lesson, run: Run) -> Figure | None:
    if not (lines := all_lines().get(mistake.id)) or not lines.figure:
        return None
    cells = (cell for cell in cells_of(lesson) if f"figures.{lines.figure}(" in cell.source)
    figures = (run.figure_in(output) for cell in cells for output in run.outputs.get(cell.id, []))
    return next(filter(None, figures), None)


def page(
    mistake: Mistake,
    lesson: course.Lesson,
    damage: Damage | None,
    figure: Figure | None,
    on_the_site: list[Mistake],
) -> str:
    alike = [
        each for each in on_the_site if each.symptom and each.symptom == mistake.symptom and each != mistake
    ]
    lines = all_lines().get(mistake.id)
    return fill(
        "mistake.md",
        mistake=mistake,
        exercise=damage and damage.exercise,
        description=json.dumps(f"{mistake.title}, in PyTorch. {mistake.explanation}".replace("`", "")),
        lesson=lesson,
        lines=lines,
        comparison=lines and compare(mistake.id, lines.code("-"), lines.code("+")),
        damage=damage and raw(fill("damage.html", damage=damage)),
        figure=figure and raw(figure.html()),
        alike=alike and raw(fill("causes.html", mistakes=alike, folder="")),
        doctor=mistake.id in named_by_the_doctor(),
    )
