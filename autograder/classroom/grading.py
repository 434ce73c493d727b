"""Grades an assignment's submitted/ folders into the gradebook."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autograder import __version__, notebook_file
from autograder.classroom.autograded import autograded_notebook
from autograder.classroom.choosing import choose, files_in, starters_of
from autograder.classroom.gradebook import Sheet
from autograder.classroom.layout import Assignment
from autograder.classroom.results import copy_receipts, load_result, save_result, timestamp_in
from autograder.runner.batch import in_lanes
from autograder.runner.lane import Lane
from autograder.runner.reports import Report
from autograder.runner.submission import Settings, grade_notebook
from autograder.storage import write_atomically


def digest_of(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in files_in(folder):
        try:
            with path.open("rb") as file:
                small = path.stat().st_size <= notebook_file.MAX_BYTES
                content = hashlib.file_digest(file, "sha256").hexdigest() if small else "too large"
        except OSError:
            content = "unreadable"
        digest.update(f"{path.relative_to(folder).as_posix()!a} {content}\n".encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class Batch:
    assignment: Assignment
    sheet: Sheet
    settings: Settings

    @property
    def inputs(self) -> str:
        tests = [(test.id, test.points, test.code) for test in self.assignment.paper().tests]
        facts = (__version__, self.settings.seed, self.settings.device, self.settings.limits, tests)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def waiting(self) -> list[str]:
        """Those with no grade for the files that they have handed in, under these tests and settings."""
        inputs, in_gradebook, students = self.inputs, self.sheet.students(), []
        for student in self.assignment.students():
            result = load_result(self.assignment, student) if student in in_gradebook else None
            current = result and result[1:] == (
                inputs,
                digest_of(self.assignment.folder("submitted", student)),
            )
            if not (result and current and result[0].graded):
                students.append(student)
        return students

    def grade(self, students: list[str], jobs: int | None) -> Iterator[tuple[str, Report]]:
        """Notebooks run side by side. Only this thread writes the gradebook, and then the result file."""
        assignment, paper, inputs = self.assignment, self.assignment.paper(), self.inputs
        self.sheet.expect_same_tests(paper)
        starters, released = starters_of(assignment.released), notebook_file.load(assignment.released)

        def work(lane: Lane, student: str) -> tuple[Report, str]:
            folder, target = assignment.folder("submitted", student), assignment.folder("autograded", student)
            files = digest_of(folder)
            try:
                path, notes = choose(files_in(folder), paper, starters)
            except notebook_file.Unreadable as error:
                return Report(
                    "", self.settings.device, assignment.name, paper.max_score, problems=[str(error)]
                ), files
            report = grade_notebook(lane, path, self.settings, paper)
            report.file, report.problems = path.name, notes + report.problems
            if report.graded:
                text = autograded_notebook(released, notebook_file.load(path), paper, report)
                write_atomically(target / assignment.released.name, text)
                copy_receipts(assignment, student, "autograded")
            return report, files

        for student, (report, files) in in_lanes(work, students, self.settings.device, [paper], jobs):
            if report.graded:
                self.sheet.save(student, report, timestamp_in(assignment.folder("submitted", student)))
            save_result(assignment, student, report, inputs, files)
            yield student, report
