"""torch-patterns class"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autograder import __version__
from autograder.cli.grade import add_running_options, printable, running_options, warn_unconfined

if TYPE_CHECKING:
    from autograder.classroom.layout import Course
    from autograder.classroom.standings import Standings


def register(commands: Any) -> None:
    actions = commands.add_parser("class", help="run a class with nbgrader").add_subparsers(
        metavar="ACTION", required=True
    )

    def action(name: str, run: Any, purpose: str, *, assignment: bool = True) -> Any:
        parser = actions.add_parser(name, help=purpose, description=purpose)
        parser.add_argument("dir", type=Path, metavar="DIR", help="the course's folder")
        if assignment:
            parser.add_argument(
                "assignment", nargs="?", metavar="ASSIGNMENT", help="a lesson's number or name (default: all)"
            )
        parser.set_defaults(run=run)
        return parser

    parser = action("init", init, "make an nbgrader course, or add lessons to one", assignment=False)
    parser.add_argument("--lessons", help="as in 01,05 (default: all)")
    parser.add_argument("--demo", action="store_true", help="add made-up submissions")

    action("release", release, "release again, after you have changed points or tests in source/")

    parser = action(
        "import", take_in, "import a Canvas, Moodle or Blackboard zip, or a folder", assignment=False
    )
    parser.add_argument("source", type=Path, metavar="ZIP_OR_FOLDER")
    parser.add_argument("--assignment", help="default: recognised from the notebooks")
    parser.add_argument("--roster", type=Path, metavar="CSV", help="the class list; the course remembers it")

    parser = action("grade", grade, "grade submitted/ into the gradebook")
    parser.add_argument("--force", action="store_true", help="also grade what has been graded already")
    parser.add_argument(
        "--accept-version", action="store_true", help="grade although the course was made by another version"
    )
    add_running_options(parser)

    action("feedback", feedback, "write a page for each student")

    parser = action("export", export, "write the grades as CSV")
    parser.add_argument("--format", choices=("csv", "canvas", "moodle"), default="csv")
    parser.add_argument(
        "--worksheet", type=Path, metavar="CSV", help="Moodle's grading worksheet, to fill in"
    )
    parser.add_argument("--grade-column", metavar="HEADER", help="the worksheet's column for the grade")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: grades.csv or grades-FORMAT.csv in DIR"
    )

    parser = action("report", report, "write a page of score distributions and the commonest mistakes")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: report.html in DIR")

    parser = action("gradescope", gradescope, "write a Gradescope autograder for each assignment")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: gradescope/ in DIR")


def _course(arguments: argparse.Namespace) -> "Course":
    from autograder.classroom.layout import Course

    return Course.open(arguments.dir)


def _standings(arguments: argparse.Namespace) -> list["Standings"]:
    from autograder.classroom.gradebook import open_gradebook
    from autograder.classroom.standings import standings

    taught = _course(arguments)
    with open_gradebook(taught) as book:
        return [standings(book, taught, each) for each in taught.assignments(arguments.assignment)]


def _list(heading: str, lines: list[str]) -> None:
    if lines:
        print(printable("\n  ".join([heading, *lines])))


def init(arguments: argparse.Namespace) -> int:
    from autograder import course
    from autograder.classroom import creation, demo

    taught, added = creation.create(arguments.dir, course.select_lessons(arguments.lessons))
    if arguments.demo:
        for assignment in taught.assignments():
            demo.add_submissions(assignment)
    _list("Released, in release/:", [assignment.name for assignment in added])
    print(
        f"The course is in {taught.root}. See its syllabus.md, and keep private/ and source/ from students."
    )
    return 0


def release(arguments: argparse.Namespace) -> int:
    from autograder.classroom import creation, gradebook

    taught = _course(arguments)
    for assignment in taught.assignments(arguments.assignment):
        gradebook.release(taught, assignment)
        print(f"Released {assignment.released}")
    creation.write_syllabus(taught)
    return 0


def take_in(arguments: argparse.Namespace) -> int:
    from autograder.classroom.intake import import_submissions

    intake = import_submissions(_course(arguments), arguments.source, arguments.assignment, arguments.roster)
    for name, count in intake.imported.items():
        print(f"{name}: {count} submissions imported")
    _list("Notes:", intake.notes)
    _list("Not imported. Files without a student are copied to unmatched/:", intake.unmatched)
    return int(bool(intake.unmatched))


def grade(arguments: argparse.Namespace) -> int:
    from filelock import FileLock, Timeout

    taught = _course(arguments)
    if taught.grader_version != __version__ and not arguments.accept_version:
        raise ValueError(
            f"The course was made with torch-patterns {taught.grader_version}, and this is {__version__}. "
            "Its checks may differ from those that students ran. Install that version, "
            "or pass --accept-version."
        )
    try:
        with FileLock(taught.root / ".grading.lock", timeout=0):
            return _grade(taught, arguments)
    except Timeout:
        raise ValueError(f"Another `class grade` is running in {taught.root}. Wait for it to end.") from None


def _grade(taught: "Course", arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from autograder.classroom.gradebook import Sheet, open_gradebook
    from autograder.classroom.grading import Batch
    from autograder.runner.submission import Settings

    settings, failed, warned = Settings(taught.seed(), *running_options(arguments), (taught.root,)), 0, False
    with open_gradebook(taught) as book:
        for assignment in taught.assignments(arguments.assignment):
            batch, everyone = (
                Batch(assignment, Sheet(book, taught, assignment), settings),
                assignment.students(),
            )
            students, stuck, slow = everyone if arguments.force else batch.waiting(), [], []
            graded = batch.grade(students, arguments.jobs)
            hide = None if students else True  # None hides it unless this is a terminal
            for student, result in tqdm(
                graded, assignment.name, len(students), False, sys.stderr, disable=hide
            ):
                if result.unconfined and not warned:
                    warn_unconfined(result.unconfined)
                    warned = True
                if not result.graded:
                    stuck.append(f"{student}: {' '.join(result.problems)}")
                slow += [
                    f"{student}: {m.verdict.exercise}"
                    for m in result.marks
                    if m.verdict.status == "timed out"
                ]
            print(
                f"{assignment.name}: {len(students) - len(stuck)} graded, "
                f"{len(everyone) - len(students)} graded before, {len(stuck)} could not be graded"
            )
            _list("Could not be graded:", sorted(stuck))
            _list("Stopped at the time limit, with the points earned until then:", sorted(slow))
            failed += len(stuck)
    return int(failed > 0)


def feedback(arguments: argparse.Namespace) -> int:
    from autograder.classroom.pages import write_feedback

    count = sum(write_feedback(each, _course(arguments).seed()) for each in _standings(arguments))
    print(f"Wrote {count} pages in {arguments.dir / 'feedback'}")
    return 0


def export(arguments: argparse.Namespace) -> int:
    from autograder.classroom import exports
    from autograder.storage import write_atomically

    all_standings, kind = _standings(arguments), arguments.format
    target = arguments.out or arguments.dir / ("grades.csv" if kind == "csv" else f"grades-{kind}.csv")
    if kind == "moodle":
        if arguments.worksheet is None or len(all_standings) != 1:
            raise ValueError(
                "For Moodle, name one assignment, and its downloaded grading worksheet with --worksheet."
            )
        if target.resolve() == arguments.worksheet.resolve():
            raise ValueError("--out names the worksheet itself. Choose another file.")
        content, notes = exports.moodle(all_standings[0], arguments.worksheet, arguments.grade_column)
    else:
        content, notes = (exports.canvas if kind == "canvas" else exports.plain)(all_standings)
    write_atomically(target, content)
    print(f"Wrote {target}")
    blank = [
        (each, row)
        for each in all_standings
        for row in each.rows
        if row.status not in ("graded", "no submission")
    ]
    _list("Left empty:", [f"{row.student.id}, {each.assignment.name}: {row.status}" for each, row in blank])
    _list("Notes:", notes)
    return 0


def report(arguments: argparse.Namespace) -> int:
    from autograder.classroom.pages import class_report
    from autograder.storage import write_atomically

    page, target = class_report(_standings(arguments)), arguments.out or arguments.dir / "report.html"
    write_atomically(target, page)
    print(f"Wrote {target}")
    return 0


def gradescope(arguments: argparse.Namespace) -> int:
    from autograder.classroom.gradescope import autograder_zip
    from autograder.storage import write_atomically

    taught = _course(arguments)
    for assignment in taught.assignments(arguments.assignment):
        target = (arguments.out or arguments.dir / "gradescope") / f"{assignment.name}.zip"
        write_atomically(target, autograder_zip(taught, assignment))
        print(f"Wrote {target}. It holds the solutions and the seed: give it to Gradescope only.")
    return 0
