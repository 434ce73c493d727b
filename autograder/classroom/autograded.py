"""The notebook that the formgrader shows: the released cells, the student's work and the verdicts."""

import copy
import json
from typing import Any

from autograder.notebook_file import Cell, cell_of, cells_of
from autograder.runner.names import names_in
from autograder.runner.paper import Paper
from autograder.runner.reports import Mark, Report


def _verdict_outputs(mark: Mark) -> list[dict[str, Any]]:
    shown = {"text/plain": str(mark.verdict), "text/html": mark.verdict._repr_html_()}
    points = {"text/plain": repr(mark.score)}
    return [
        {"output_type": "display_data", "data": shown, "metadata": {}},
        {"output_type": "execute_result", "data": points, "metadata": {}, "execution_count": None},
    ]


def _counterpart(official: Cell, theirs: dict[str, Cell], paper: Paper) -> str | None:
    """The key of the student's cell that answers this one: by id, or else by what it defines."""
    names = set(paper.lesson.answers.get(official.id.removesuffix("-answer"), ()))
    by_id = [key for key, cell in theirs.items() if cell.id == official.id]
    by_name = [
        key for key, cell in theirs.items() if cell.kind == "code" and names_in(cell.source).binds & names
    ]
    return next(iter(by_id + by_name), None)


def _printed(report: Report, key: str | None) -> list[dict[str, Any]]:
    text = report.printed.get(key or "")
    return [{"output_type": "stream", "name": "stdout", "text": text}] if text else []


def autograded_notebook(
    released: dict[str, Any], submitted: dict[str, Any], paper: Paper, report: Report
) -> str:
    theirs = {f"cell {number}": cell for number, cell in enumerate(cells_of(submitted), 1)}
    marks, tests = (
        {mark.cell_id: mark for mark in report.marks},
        {cell.id: cell.source for cell in paper.cells},
    )
    unchanged, cells = {cell.source.strip() for cell in cells_of(released)}, []
    for raw in released["cells"]:
        official, raw = cell_of(raw), copy.copy(raw)
        if official.id in marks:
            raw |= {"source": tests[official.id], "outputs": _verdict_outputs(marks[official.id])}
        elif raw["metadata"].get("nbgrader", {}).get("solution"):
            key = _counterpart(official, theirs, paper)
            raw["source"] = theirs.pop(key).source if key else "# The submission has no such cell."
            if official.kind == "code":
                raw["outputs"] = _printed(report, key)
        cells.append(raw)

    own = {
        key: cell
        for key, cell in theirs.items()
        if cell.source.strip() not in unchanged | {""} and cell.id != "colab-setup"
    }
    notes = [f"# {line}" for problem in report.problems for line in problem.splitlines()]
    blank: dict[str, Any] = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
    if notes:
        cells.append(
            {**blank, "id": "grader-notes", "source": "\n".join(["# Notes from the grader", *notes])}
        )
    for (
        key,
        cell,
    ) in own.items():  # as code even if they are text, so that no student's HTML runs in the formgrader
        source = f"# The student's own {key} ({cell.kind})\n{cell.source}"
        cells.append(
            {**blank, "id": f"student-{key[5:]}", "source": source, "outputs": _printed(report, key)}
        )
    return json.dumps({**released, "cells": cells}, indent=1) + "\n"
