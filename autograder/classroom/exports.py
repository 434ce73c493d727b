"""Grades as CSV, for a spreadsheet, for Canvas and for Moodle. Where there is no score, the cell is empty."""

import re
from collections.abc import Sequence
from pathlib import Path

from autograder.classroom.standings import Standings
from autograder.classroom.students import folded, name_key
from autograder.classroom.tables import readings, to_csv

NUMBER = re.compile(r"\d+([.,]\d+)?")
GRADE_HEADERS = (
    "grade",
    "bewertung",
    "note",
    "calificacion",
    "valutazione",
    "cijfer",
    "nota",
    "ocena",
    "betyg",
)


def plain(all_standings: Sequence[Standings]) -> tuple[bytes, list[str]]:
    rows: list[list[object]] = [
        [
            "student_id",
            "last_name",
            "first_name",
            "email",
            "assignment",
            "score",
            "max_score",
            "status",
            "late",
            "note",
        ]
    ]
    for each in all_standings:
        for row in each.rows:
            who, note = row.student, " ".join(row.report.problems) if row.report and row.score is None else ""
            name = [who.aliases.get("id", who.id), who.last, who.first, who.email]
            rows.append(
                [
                    *name,
                    each.assignment.name,
                    row.score,
                    each.max_score,
                    row.status,
                    "yes" if row.late else "no",
                    note,
                ]
            )
    return to_csv(rows), []


def canvas(all_standings: Sequence[Standings]) -> tuple[bytes, list[str]]:
    rows: list[list[object]] = [
        [
            "Student",
            "ID",
            "SIS User ID",
            "SIS Login ID",
            "Section",
            *(each.assignment.name for each in all_standings),
        ],
        ["Points Possible", "", "", "", "", *(each.max_score for each in all_standings)],
    ]
    notes = []
    for theirs in zip(*(each.rows for each in all_standings), strict=True):
        who = theirs[0].student
        name, canvas_id = (
            ", ".join(filter(None, [who.last, who.first])) or who.id,
            who.aliases.get("canvas", ""),
        )
        login = who.aliases.get("login", "" if canvas_id else who.aliases.get("id", who.id))
        rows.append([name, canvas_id, "", login, who.section, *(row.score for row in theirs)])
        if not canvas_id:
            notes.append(f"{who.id}: no Canvas id is known, so Canvas has to match the login {login}")
    return to_csv(rows, marked=False), notes


def _grade_column(header: list[str], body: list[list[str]], named: str | None, path: Path) -> int:
    """By name, or else as the column before the maximum grade, which is one number all the way down."""
    names = [folded(cell.strip()) for cell in header]
    found = [names.index(name) for name in ([folded(named)] if named else GRADE_HEADERS) if name in names]
    if not found and not named:
        constant = [
            at
            for at in range(2, len(header))
            if len({row[at] for row in body}) == 1 and NUMBER.fullmatch(body[0][at])
        ]
        found = [at - 1 for at in constant] if len(constant) == 1 else []
    if not found:
        raise ValueError(
            f"{path}: name the column for the grade with --grade-column. It has: {', '.join(header)}."
        )
    return found[0]


def _worksheet(path: Path) -> tuple[list[str], list[list[str]]]:
    rows = max(readings(path), key=lambda rows: max(map(len, rows), default=0))
    first = next(
        (at for at, row in enumerate(rows) if len(row) > 2 and re.fullmatch(r"\D+\d+", row[0].strip())), 0
    )
    headers = [row for row in rows[:first] if sum(bool(cell.strip()) for cell in row) > 2]
    if not headers:
        raise ValueError(f'{path} is not a Moodle grading worksheet: no row starts like "Participant 123".')
    header = headers[-1]
    body = [
        row + [""] * (len(header) - len(row))
        for row in rows[first:]
        if row and re.fullmatch(r"\D+\d+", row[0].strip())
    ]
    return header, body


def moodle(standings: Standings, worksheet: Path, grade_column: str | None) -> tuple[bytes, list[str]]:
    """Moodle's own worksheet, in whatever language, with the grades scaled to its maximum and filled in."""
    header, body = _worksheet(worksheet)
    column, alias = (
        _grade_column(header, body, grade_column, worksheet),
        f"moodle {standings.assignment.name}",
    )
    by_number = {row.student.aliases.get(alias): row for row in standings.rows}
    placed, names = set(), [name_key(cells[1]) for cells in body]
    for cells in body:
        found = [by_number[number]] if (number := re.sub(r"\D", "", cells[0])) in by_number else []
        unlinked = [row for row in standings.rows if alias not in row.student.aliases]
        found = found or [row for row in unlinked if row.student.email and row.student.email in cells]
        if not found and names.count(name := name_key(cells[1])) == 1 and name:
            found = [row for row in unlinked if name_key(row.student.name) == name]
        if len(found) == 1 and (score := found[0].score) is not None:
            maximum = cells[column + 1].strip() if column + 1 < len(cells) else ""
            if not NUMBER.fullmatch(maximum):
                raise ValueError(
                    f"{worksheet}: the column after the grade should hold the maximum grade, not {maximum!r}."
                )
            scaled = f"{min(score / standings.max_score, 1) * float(maximum.replace(',', '.')):.2f}"
            cells[column] = scaled.replace(".", ",") if "," in maximum else scaled
            placed.add(found[0].student.id)
    missing = [
        row.student.id for row in standings.rows if row.score is not None and row.student.id not in placed
    ]
    return to_csv([header, *body]), [
        f"{student}: has a grade, but no row in the worksheet" for student in missing
    ]
