"""Puts a download of submissions into a course's submitted/ folder."""

import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

from autograder import notebook_file
from autograder.classroom import gradebook
from autograder.classroom.archives import unpack
from autograder.classroom.choosing import choose, files_in, may_be_notebook, starters_of
from autograder.classroom.layout import Assignment, Course
from autograder.classroom.matching import Matcher, NoMatch
from autograder.classroom.results import LATE_MARK, TIMESTAMP, timestamp_in
from autograder.classroom.roster import read_roster
from autograder.classroom.senders import Upload, identify
from autograder.classroom.students import RESERVED, load_students, save_students
from autograder.runner.plan import recognise
from autograder.storage import free_name, write_atomically

Picker = Callable[[list[Path]], tuple[Path, list[str]]]
"""Chooses the notebook that counts among a student's files."""


@dataclass
class Intake:
    imported: Counter[str] = field(default_factory=Counter)
    """Submissions by assignment."""
    notes: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)


def _safe_name(name: str) -> str:
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", name).strip(". ")
    name = name.encode("utf-8", "replace")[-150:].decode("utf-8", "ignore")
    return f"_{name}" if not name or RESERVED.fullmatch(name) or name == LATE_MARK else name


def _assignments_of(uploads: Sequence[Upload], offered: Sequence[Assignment]) -> list[Assignment | None]:
    """By content. A file that does not tell goes with its sender's others, or with most of the download."""
    by_name = {assignment.name: assignment for assignment in offered}
    if len(offered) == 1:
        return [offered[0]] * len(uploads)
    own: list[str | None] = []
    for upload in uploads:
        own.append(next((part for part in upload.label.parts if part in by_name), None))
        if may_be_notebook(upload.file_name):
            with suppress(notebook_file.Unreadable):
                own[-1] = recognise(notebook_file.load(upload.path)).name
    senders = {upload.sender: name for upload, name in zip(uploads, own, strict=True) if name in by_name}
    usual = [name for name, _ in Counter(name for name in own if name in by_name).most_common(1)]
    if not usual:
        raise ValueError(
            "No file is a notebook of this course's lessons. Name the assignment with --assignment."
        )
    return [
        by_name.get(name or senders.get(upload.sender) or usual[0])
        for upload, name in zip(uploads, own, strict=True)
    ]


def _counting_attempt(uploads: list[Upload]) -> list[Upload]:
    """The last attempt that has a notebook, late or not."""
    times = [each.at or datetime.min for each in uploads if ".ipynb" in each.file_name.lower()]
    last = max(times or [each.at or datetime.min for each in uploads])
    return [each for each in uploads if (each.at or datetime.min) == last]


def _stage(folder: Path, uploads: list[Upload], assignment: Assignment, pick: Picker) -> str | None:
    """Copy the files, and give the notebook that counts the name that stock nbgrader expects."""
    for upload in uploads:
        shutil.copyfile(upload.path, free_name(folder / _safe_name(upload.file_name)))
    if at := uploads[0].at:
        (folder / TIMESTAMP).write_text(f"{at} UTC", encoding="ascii")
    if any(upload.late for upload in uploads):
        (folder / LATE_MARK).write_text(
            "The learning management system marked this as late.\n", encoding="ascii"
        )
    try:
        chosen, _ = pick(files_in(folder))
    except notebook_file.Unreadable as error:
        return str(error)
    if chosen != (expected := folder / assignment.released.name):
        if expected.exists():
            expected.rename(free_name(folder / f"{assignment.name}-other.ipynb"))
        chosen.rename(expected)
    return None


def _contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in files_in(folder)}


def _place(assignment: Assignment, student: str, uploads: list[Upload], pick: Picker, intake: Intake) -> None:
    target, counting = assignment.folder("submitted", student), _counting_attempt(uploads)
    if attempts := len({upload.at for upload in uploads}) - 1:
        intake.notes.append(f"{student}: the attempt of {counting[0].at} counts, and {attempts} more do not")
    with tempfile.TemporaryDirectory(prefix=".importing-", dir=assignment.root) as scratch:
        (staged := Path(scratch, "staged")).mkdir()
        if problem := _stage(staged, counting, assignment, pick):
            intake.notes.append(f"{student}: {problem}")
        if target.is_dir():
            new, old = timestamp_in(staged), timestamp_in(target)
            if _contents(staged) == _contents(target) or (new and old and new < old):
                intake.notes += (
                    [f"{student}: a later submission is there already, and stays"] if new != old else []
                )
                intake.imported[assignment.name] += 0
                return
            kept = free_name(
                assignment.root / "replaced" / student / f"{assignment.name}-{time.strftime('%Y%m%d-%H%M%S')}"
            )
            kept.parent.mkdir(parents=True, exist_ok=True)
            target.rename(kept)
            intake.notes.append(
                f"{student}: replaces an earlier submission, now in {kept.relative_to(assignment.root)}"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(target)
    intake.imported[assignment.name] += 1


def _set_aside(taught: Course, upload: Upload, why: str, intake: Intake) -> None:
    target, content = (
        taught.root / "unmatched" / _safe_name("_".join(upload.label.parts)),
        upload.path.read_bytes(),
    )
    if not (target.is_file() and target.read_bytes() == content):
        write_atomically(free_name(target), content)
    intake.unmatched.append(f"{upload.label}: {why}")


def import_submissions(taught: Course, source: Path, wanted: str | None, roster: Path | None) -> Intake:
    if taught.root.is_relative_to(source.resolve()) or source.resolve().is_relative_to(
        taught.root / "submitted"
    ):
        raise ValueError(f"{source} holds the course's own submissions. Name the download to import.")
    offered, listed = taught.assignments(wanted), read_roster(roster) if roster else []
    students, from_roster = load_students(taught)
    with tempfile.TemporaryDirectory(prefix="torch-patterns-") as scratch:
        unpacked = unpack(source, Path(scratch))
        uploads, intake = identify(unpacked.files), Intake(unmatched=list(unpacked.skipped))
        if not uploads and not unpacked.skipped:
            raise ValueError(f"{source} holds no files.")
        matcher = Matcher(students, from_roster, (upload.sender for upload in uploads if upload.sender))
        if listed:
            matcher.enrol(listed)
        grouped: dict[tuple[str, str], list[Upload]] = defaultdict(list)
        for upload, assignment in zip(uploads, _assignments_of(uploads, offered), strict=True):
            try:
                if upload.sender is None:
                    raise NoMatch("its name does not say who handed it in")
                if assignment is None:
                    raise NoMatch("it is a lesson that this course does not have")
                grouped[assignment.name, matcher.match(upload.sender, assignment.name).id].append(upload)
            except NoMatch as why:
                _set_aside(taught, upload, str(why), intake)
        save_students(taught, students, from_roster or bool(listed))
        with gradebook.open_gradebook(taught) as book:
            gradebook.enrol(book, list(students.values()))
        for assignment in offered:
            handed_in = {
                student: theirs for (name, student), theirs in grouped.items() if name == assignment.name
            }
            if handed_in:
                pick = partial(choose, paper=assignment.paper(), starters=starters_of(assignment.released))
                for student, theirs in handed_in.items():
                    _place(assignment, student, theirs, pick, intake)
    return intake
