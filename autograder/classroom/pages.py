"""The HTML pages of a class: feedback for each student, and the report for the instructor."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape

from autograder.classroom.results import copy_receipts
from autograder.classroom.standings import Standing, Standings
from autograder.grading.points import without_seed
from autograder.grading.verdict import Status
from autograder.markup import to_html
from autograder.mistakes import catalogue
from autograder.storage import write_atomically

STYLE = """:root{color-scheme:light dark}
body{font:16px/1.5 system-ui,sans-serif;max-width:56em;margin:2em auto;padding:0 1em}
table{border-collapse:collapse;margin:.5em 0 1.5em}
td,th{padding:.2em 1em .2em 0;text-align:left;vertical-align:top}
tr+tr{border-top:1px solid #8884}h2{margin-top:1.6em}blockquote{white-space:pre-line}
.bar{display:inline-block;height:.9em;background:#0072B2;margin-right:.5em}"""
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _page(title: str, parts: Iterator[str]) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n" + "\n".join(parts) + "\n</html>\n"
    )


def _feedback(standings: Standings, row: Standing) -> Iterator[str]:
    total = row.status if row.score is None else f"{row.score:g} of {standings.max_score:g} points"
    late = " (handed in late)" if row.late else ""
    yield f"<p><b>{escape(row.student.name or row.student.id)}: {total}</b>{late}</p>"
    if row.entry and row.entry.penalty:
        yield f"<p>A late penalty of {row.entry.penalty:g} is included.</p>"
    for problem in row.report.problems if row.report else []:
        yield f"<p>{to_html(problem)}</p>"
    if row.entry is None:
        return
    marks = {mark.cell_id: mark for mark in row.report.marks} if row.report else {}
    for cell in dict.fromkeys([*marks, *standings.points, *row.entry.comments]):
        score, name = row.entry.scores.get(cell), escape(cell.removesuffix("-test"))
        yield (
            f"<h2>{name}: {score:g} of {standings.points[cell]:g}</h2>"
            if score is not None
            else f"<h2>{name}</h2>"
        )
        if mark := marks.get(cell):
            if score != mark.score:
                yield f"<p>Your instructor set this score. The grader's was {mark.score:g}.</p>"
            yield replace(
                mark.verdict, printed=""
            )._repr_html_()  # what an answer prints may show the hidden inputs
        if comment := row.entry.comments.get(cell):
            yield f"<p>Your instructor writes:</p><blockquote>{escape(comment)}</blockquote>"


def write_feedback(standings: Standings, seed: int) -> int:
    """A page for each student with a result, where `nbgrader release_feedback` looks for it."""
    assignment, rows = standings.assignment, [row for row in standings.rows if row.report or row.entry]
    for row in rows:
        page = _page(f"{assignment.lesson.number}. {assignment.lesson.title}", _feedback(standings, row))
        target = assignment.folder("feedback", row.student.id) / f"{assignment.name}.html"
        write_atomically(target, without_seed(page, seed))
        copy_receipts(assignment, row.student.id, "feedback")
    return len(rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [
        "".join(f"<th>{cell}</th>" for cell in header),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _bar(count: int, most: int) -> str:
    bar = f'<span class="bar" style="width:{10 * count / max(most, 1):.1f}em"></span>'
    return f'<span style="white-space:nowrap">{bar}{count}</span>'


def _mistakes(rows: Sequence[Standing]) -> Iterator[str]:
    """A student counts once for a mistake, however many exercises show it."""
    students: dict[str, set[str]] = {}
    exercises: dict[str, set[str]] = {}
    for row in rows:
        for mark in row.report.marks if row.report else []:
            for key in catalogue().keys() & {str(result.mistake) for result in mark.verdict.results}:
                students.setdefault(key, set()).add(row.student.id)
                exercises.setdefault(key, set()).add(mark.verdict.exercise)
    if not students:
        yield "<p>The grader named no mistake.</p>"
        return
    ranked, listed = sorted(students, key=lambda key: (-len(students[key]), key)), []
    for mistake in (catalogue()[key] for key in ranked):
        what = f"<b>{to_html(mistake.title)}</b> <code>{mistake.id}</code><br>{to_html(mistake.remedy)}"
        bar, where = (
            _bar(len(students[mistake.id]), len(students[ranked[0]])),
            escape(", ".join(sorted(exercises[mistake.id]))),
        )
        listed.append((what, bar, where, (mistake.lesson or "")[:2]))
    yield _table(("Mistake and remedy", "Students", "Exercises", "Lesson"), listed)


def _assignment_report(standings: Standings) -> Iterator[str]:
    lesson, scores = (
        standings.assignment.lesson,
        [row.score for row in standings.rows if row.score is not None],
    )
    counts = Counter(row.status for row in standings.rows)
    yield f"<h2>{lesson.number}. {escape(lesson.title)}</h2>"
    tally = "; ".join(f"{status}: {count}" for status, count in counts.most_common())
    yield f"<p>{tally.capitalize() or 'No students yet'}.</p>"
    if scores and standings.max_score:
        mean, median = statistics.mean(scores), statistics.median(scores)
        yield f"<p>Of {standings.max_score:g} points, the mean is {mean:.1f} and the median {median:g}.</p>"
        bands = Counter(min(int(5 * score / standings.max_score + 1e-9), 5) for score in scores)
        names = [f"{20 * band} to under {20 * band + 20}%" for band in range(5)] + ["full marks"]
        yield _table(
            ("Score", "Students"),
            [(name, _bar(bands[band], max(bands.values()))) for band, name in enumerate(names)],
        )
        outcomes = Counter(
            (m.verdict.exercise, m.verdict.status)
            for row in standings.rows
            if row.report
            for m in row.report.marks
        )
        kinds: tuple[Status, ...] = ("passed", "failed", "timed out", "not attempted")
        rows = [
            (escape(name), *(outcomes[name, kind] for kind in kinds))
            for name in dict.fromkeys(name for name, _ in outcomes)
        ]
        yield _table(("Exercise", *map(str.capitalize, kinds)), rows)
    stuck = [row for row in standings.rows if row.report and not row.report.graded]
    if stuck:
        reasons = [
            (escape(row.student.id), to_html(" ".join(row.report.problems))) for row in stuck if row.report
        ]
        yield _table(("Could not be graded", "Why"), reasons)


def class_report(all_standings: Sequence[Standings]) -> str:
    def parts() -> Iterator[str]:
        yield "<h2>The commonest mistakes</h2>"
        yield from _mistakes([row for each in all_standings for row in each.rows])
        for each in all_standings:
            yield from _assignment_report(each)

    return _page("Class report", parts())
