"""Everything that goes through nbgrader: its configuration, its release step and its gradebook."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from nbgrader import api
from nbgrader.coursedir import CourseDirectory
from sqlalchemy.exc import SQLAlchemyError
from traitlets.config import Config
from traitlets.config.loader import PyFileConfigLoader

from autograder.classroom.layout import Assignment, Course
from autograder.classroom.students import Student
from autograder.runner.paper import Paper
from autograder.runner.reports import Report


def configuration(taught: Course) -> Config:
    """The course's nbgrader_config.py, so that we and the stock commands agree."""
    try:
        config: Config = PyFileConfigLoader("nbgrader_config.py", str(taught.root)).load_config()
    except Exception as error:
        raise ValueError(f"{taught.root / 'nbgrader_config.py'} cannot be loaded: {error}") from None
    config.CourseDirectory.root = str(taught.root)
    return config


@contextmanager
def open_gradebook(taught: Course) -> Iterator[Any]:
    folders = CourseDirectory(config=configuration(taught))
    try:
        with api.Gradebook(folders.db_url, folders.course_id or "default_course") as gradebook:
            yield gradebook
    except SQLAlchemyError as error:
        raise OSError(f"The gradebook cannot be used: {str(error).splitlines()[0]}") from error


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += record.getMessage().strip().splitlines()[-1:]


def release(taught: Course, assignment: Assignment) -> None:
    """`nbgrader generate_assignment --force`, in this process."""
    from nbgrader.converters import GenerateAssignment, NbGraderException

    config, log, errors = configuration(taught), logging.Logger("release"), _Errors()
    log.addHandler(errors)
    config.CourseDirectory.assignment_id = assignment.name
    config.GenerateAssignment.force = True
    before = assignment.released.read_bytes() if assignment.released.is_file() else None
    try:
        GenerateAssignment(coursedir=CourseDirectory(config=config), config=config, log=log).start()
    except NbGraderException as error:
        if before is not None:  # nbgrader removes the old release before it knows that it can make a new one
            assignment.released.parent.mkdir(parents=True, exist_ok=True)
            assignment.released.write_bytes(before)
        raise ValueError(
            f"nbgrader cannot release {assignment.source}: {' '.join(errors.lines[:2]) or error}"
        ) from None


def enrol(gradebook: Any, students: list[Student]) -> None:
    for student in students:
        row = gradebook.db.get(api.Student, student.id) or api.Student(id=student.id)
        row.first_name, row.last_name = student.first or row.first_name, student.last or row.last_name
        row.email = student.email or row.email
        gradebook.db.add(row)
    gradebook.db.commit()


@dataclass(frozen=True)
class Entry:
    """One student's grade for one assignment, as the gradebook has it now."""

    scores: dict[str, float | None]
    """By cell id; None where neither the grader nor the instructor has given one."""
    comments: dict[str, str]
    penalty: float
    late: bool

    @property
    def total(self) -> float | None:
        known = [score for score in self.scores.values() if score is not None]
        return round(max(0.0, sum(known) - self.penalty), 2) if len(known) == len(self.scores) else None


class Sheet:
    """One assignment's part of the gradebook."""

    def __init__(self, gradebook: Any, taught: Course, assignment: Assignment) -> None:
        self._db, self._taught, self._name = gradebook.db, taught, assignment.name
        try:
            notebook = gradebook.find_notebook(assignment.name, assignment.name)
        except api.MissingEntry:
            raise ValueError(
                f"The gradebook does not know {assignment.name}. Run `class release` first."
            ) from None
        self._notebook, self._assignment, self._due = (
            notebook.id,
            notebook.assignment_id,
            notebook.assignment.duedate,
        )
        graded = [*notebook.grade_cells, *notebook.task_cells]
        self.points: dict[str, float] = {cell.name: cell.max_score for cell in graded}
        self._graded = {cell.id: cell.name for cell in graded}
        self._commented = {cell.id: cell.name for cell in (*notebook.solution_cells, *notebook.task_cells)}

    def expect_same_tests(self, paper: Paper) -> None:
        for test in paper.tests:
            if self.points.get(test.id) != test.points:
                raise ValueError(
                    f"In source/{self._name}, the cell {test.id} is new or has other points than the "
                    "gradebook has for it. Run `class release` first."
                )

    def _submissions(self, *columns: Any) -> Any:
        query = self._db.query(*columns).select_from(api.SubmittedNotebook).join(api.SubmittedAssignment)
        return query.filter(api.SubmittedNotebook.notebook_id == self._notebook)

    def students(self) -> set[str]:
        return {student for (student,) in self._submissions(api.SubmittedAssignment.student_id)}

    def save(self, student: str, report: Report, timestamp: datetime | None) -> None:
        """One transaction, so that a kill leaves all or nothing. Manual grades and comments stay."""
        db, owner = self._db, api.SubmittedAssignment.student_id == student
        found = self._submissions(api.SubmittedNotebook.id, api.SubmittedAssignment.id).filter(owner).first()
        notebook, submission = found or self._add(student)
        db.query(api.SubmittedAssignment).filter_by(id=submission).update({"timestamp": timestamp}, False)
        db.query(api.SubmittedNotebook).filter_by(id=notebook).update(
            {"late_submission_penalty": None}, False
        )
        scores = {mark.cell_id: mark.score for mark in report.marks}
        for cell, name in self._graded.items():
            if name in scores:  # as in nbgrader, a manual grade is flagged for review after a regrade
                values = {
                    "auto_score": scores[name],
                    "needs_manual_grade": api.Grade.manual_score.is_not(None),
                }
                db.query(api.Grade).filter_by(notebook_id=notebook, cell_id=cell).update(values, False)
        db.commit()
        if self._due and timestamp and timestamp > self._due:
            self._penalise(student)

    def _add(self, student: str) -> tuple[str, str]:
        db, notebook, submission = self._db, api.new_uuid(), api.new_uuid()
        if not db.query(api.Student.id).filter_by(id=student).first():
            db.add(api.Student(id=student))
        db.add(api.SubmittedAssignment(id=submission, assignment_id=self._assignment, student_id=student))
        db.add(api.SubmittedNotebook(id=notebook, assignment_id=submission, notebook_id=self._notebook))
        db.add_all(api.Grade(cell_id=cell, notebook_id=notebook) for cell in self._graded)
        db.add_all(api.Comment(cell_id=cell, notebook_id=notebook) for cell in self._commented)
        db.flush()
        return notebook, submission

    def _penalise(self, student: str) -> None:
        """Apply whatever late policy the course has configured in nbgrader. By default there is none."""
        from nbformat.v4 import new_notebook
        from nbgrader.preprocessors import AssignLatePenalties

        config = configuration(self._taught)
        where = {
            "notebook": self._name,
            "assignment": self._name,
            "db_url": CourseDirectory(config=config).db_url,
        }
        step = AssignLatePenalties(config=config, log=logging.Logger("late", logging.ERROR))
        step.preprocess(new_notebook(), {"nbgrader": {**where, "student": student}})

    def entries(self) -> dict[str, Entry]:
        who, notebook, submission = (
            api.SubmittedAssignment.student_id,
            api.SubmittedNotebook,
            api.SubmittedAssignment,
        )
        entries = {}
        for student, penalty, at, extension in self._submissions(
            who, notebook.late_submission_penalty, submission.timestamp, submission.extension
        ):
            late = bool(self._due and at and at > (self._due + extension if extension else self._due))
            entries[student] = Entry({}, {}, penalty or 0.0, late)
        grade, comment = api.Grade, api.Comment
        for student, cell, automatic, manual, extra in self._submissions(
            who, grade.cell_id, grade.auto_score, grade.manual_score, grade.extra_credit
        ).join(grade, grade.notebook_id == notebook.id):
            score = automatic if manual is None else manual
            entries[student].scores[self._graded[cell]] = None if score is None else score + (extra or 0)
        for student, cell, text in self._submissions(who, comment.cell_id, comment.manual_comment).join(
            comment, comment.notebook_id == notebook.id
        ):
            if text:
                entries[student].comments[re.sub(r"-answer$", "-test", self._commented[cell])] = text
        return entries
