"""The contents page, and what is done so far."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autograder import course, notebook_file
from autograder.markup import to_html
from autograder.storage import Damaged, NewerFormat
from autograder.study import progress
from autograder.study.output import Page, show
from autograder.study.search_box import search_box
from autograder.study.symptoms import grouped

PARTS = {
    "01": "The loop",
    "06": "Evaluation",
    "10": "Speed and memory",
    "17": "Resuming",
    "19": "Several devices",
    "22": "Silent mistakes",
    "26": "Real models",
    "31": "When a run fails",
    "34": "Capstone",
}

WELCOME = """# torch-patterns

Each lesson shows a silent mistake in a PyTorch training loop, and then has you write the fix. A check runs \
your code, watches what it does, and names what is wrong.

Search by symptom, or click a lesson in the table. These are your own copies, so change what you like. Your \
progress is recorded as you check; run the `status()` cell to bring the table up to date."""

HELP = """## When you are stuck

- Hints are folded under each check, from a nudge to nearly the answer.
- `solution("train_step")`, in a new cell of a lesson, shows that exercise's explained solution.
- `torch-patterns reset 05`, or `torch-patterns reset train_step`, in a terminal, restores a lesson or one \
exercise and keeps a backup. Save and close that lesson first."""


def symptom_table(lessons: Sequence[course.Lesson], folder: str = "") -> str:
    """Markdown tables from what people notice to the lessons that explain it, one for each group."""
    lines = []
    for title, entries in grouped(lessons).items():
        lines += [f"## {title}", "", "| What you see | Likely cause | Lesson |", "|:--|:--|:--|"]
        lines += [
            f"| {entry.symptom} | {entry.cause} | [{entry.where}]({folder}{entry.lesson.name}.ipynb) |"
            for entry in entries
        ]
        lines.append("")
    return "\n".join(lines).strip()


def _state(lesson: course.Lesson, attempts: dict[str, progress.Attempts]) -> str:
    passed = sum(attempts[name].best == 1 for name in lesson.exercises if name in attempts)
    if passed == len(lesson.exercises):
        return "done"
    begun = any(name in attempts for name in lesson.exercises)
    return f"{passed} of {len(lesson.exercises)} passed" if begun else "not started"


def _hunts_state(attempts: dict[str, progress.Attempts]) -> str:
    scores = [each.best for name, each in attempts.items() if name.startswith("hunt-")]
    return f"{scores.count(1)} of {len(scores)} solved" if scores else "not started"


def overview(folder: Path) -> Page:
    try:
        attempts = progress.read(folder)
        notice = ""
    except Damaged as damage:
        attempts = {}
        notice = f"{damage} The next check sets it aside and starts a new one."
    except (NewerFormat, OSError) as error:
        attempts = {}
        notice = str(error)
    every = [(lesson, name) for lesson in course.lessons() for name in lesson.exercises]
    remaining = [(lesson, name) for lesson, name in every if name not in attempts or attempts[name].best < 1]
    summary = f"{len(every) - len(remaining)} of {len(every)} exercises passed."
    if remaining:
        summary += f" Next: {remaining[0][1]}, in lesson {remaining[0][0].number}."

    lines = []
    rows = []
    cell = '<td style="text-align:left">{}</td>'
    for lesson in course.lessons():
        if part := PARTS.get(lesson.number):
            lines.append(part)
            rows.append(f'<tr><th colspan="4" style="text-align:left">{part}</th></tr>')
        state = _state(lesson, attempts)
        lines.append(f"  {lesson.number}  {lesson.title:<44}{state}")
        link = f'<a href="{lesson.name}.ipynb">{lesson.number}. {html.escape(lesson.title)}</a>'
        shown = state if state == "not started" else f"<b>{state}</b>"
        columns = (
            link,
            to_html(lesson.summary),
            f"{lesson.minutes}&nbsp;min",
            shown.replace(" ", "&nbsp;"),
        )
        rows.append(f"<tr>{''.join(map(cell.format, columns))}</tr>")
    state = _hunts_state(attempts)
    lines += ["Practice", f"      {f'Bug hunts, in {course.HUNT.notebook.name}':<44}{state}"]
    columns = (
        f'<a href="{course.HUNT.notebook.name}">Bug hunts</a>',
        "A new training script each time, with up to three unannounced mistakes, or none.",
        "30&nbsp;min each",
        (state if state == "not started" else f"<b>{state}</b>").replace(" ", "&nbsp;"),
    )
    rows.append('<tr><th colspan="4" style="text-align:left">Practice</th></tr>')
    rows.append(f"<tr>{''.join(map(cell.format, columns))}</tr>")
    heading = f"{notice} {summary}".strip()
    table = f'<table style="margin-left:0;font-size:1em;table-layout:auto">{"".join(rows)}</table>'
    return Page("\n".join([*lines, "", heading]), f"<p><b>{html.escape(heading)}</b></p>{table}")


def status() -> None:
    """Show which exercises are passed, and what comes next.

    >>> status()
    The loop
    ...
    0 of ... exercises passed. Next: train_step, in lesson 01.
    """
    show(overview(progress.progress_folder()))


def _showing(cell_id: str, call: str, page: Page, **metadata: Any) -> dict[str, Any]:
    """A code cell with the output that it would give."""
    data = {"text/html": page.html, "text/plain": page.text}
    return {
        "id": cell_id,
        "cell_type": "code",
        "metadata": metadata,
        "source": f"from autograder import {call}\n\n{call}()",
        "execution_count": None,
        "outputs": [{"output_type": "display_data", "metadata": {}, "data": data}],
    }


def contents_notebook(folder: Path) -> dict[str, Any]:
    """The page that JupyterLab opens on, with the progress kept in `folder`. It works without a kernel.

    The symptoms are an output, because Ctrl+F shows the source of a Markdown cell in which it finds a match.
    """
    return {
        "cells": [
            {"id": "welcome", "cell_type": "markdown", "metadata": {}, "source": WELCOME},
            _showing("symptoms", "search", search_box(), jupyter={"source_hidden": True}),
            _showing("status", "status", overview(folder)),
            {"id": "help", "cell_type": "markdown", "metadata": {}, "source": HELP},
        ],
        "metadata": {"kernelspec": course.KERNEL},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def with_added_cells(page: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The new `page`, with each cell that the learner added to `stored` after the cell that it followed."""
    following: dict[str, list[Any]] = {"": [], **{cell["id"]: [cell] for cell in page["cells"]}}
    last = ""
    for cell in stored["cells"]:
        if cell.get("id") and cell["id"] in following:
            last = cell["id"]
        else:
            following[last].append(cell)
    cells = [cell for group in following.values() for cell in group]
    return {**page, "cells": cells, "metadata": page["metadata"] | stored["metadata"]}


def with_fresh_outputs(stored: dict[str, Any], page: dict[str, Any]) -> dict[str, Any]:
    """`stored` as the learner edited it, with the outputs of `page` where its calls still stand."""
    cells = []
    for cell in stored["cells"]:
        ours: dict[str, Any] = next((each for each in page["cells"] if each["id"] == cell.get("id")), {})
        said = notebook_file.cell_of(cell)
        if "outputs" in ours and said.kind == "code" and ours["source"].splitlines()[-1] in said.source:
            theirs = [each for each in cell.get("outputs") or () if not _is_ours(each)]
            cell = {**cell, "outputs": ours["outputs"] + theirs}
        cells.append(cell)
    return {**stored, "cells": cells}


def _is_ours(output: dict[str, Any]) -> bool:
    shown = "".join(output.get("data", {}).get("text/html", ""))
    return " exercises passed." in shown or "torch-patterns-search" in shown
