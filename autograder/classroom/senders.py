"""Reads who handed a file in from its name, as Canvas, Moodle, Blackboard or a person wrote it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePosixPath

from autograder import course
from autograder.storage import decode

MOODLE = re.compile(
    r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_(?:file|onlinetext)(?:_(?P<file>.*))?", re.DOTALL
)
BLACKBOARD = re.compile(r"(?P<head>.+)_attempt_(?P<at>\d{4}(?:-\d\d){5})(?:_(?P<file>.+)|\.txt)", re.DOTALL)
CANVAS = re.compile(r"(?P<name>\D*?\d*)(?P<late>_LATE|_late)?_(?P<id>\d+)_\d+_(?P<file>.+)", re.DOTALL)


@dataclass(frozen=True)
class Sender:
    system: str
    """canvas, moodle, blackboard or folder."""
    id: str
    name: str = field(default="", compare=False)


@dataclass(frozen=True)
class Upload:
    label: PurePosixPath
    """Its name in the download."""
    path: Path
    sender: Sender | None
    file_name: str
    at: datetime | None = None
    late: bool = False


def _blackboard_senders(files: Sequence[tuple[PurePosixPath, Path]]) -> dict[str, Sender]:
    """By "<assignment>_<user>". Both parts may hold underscores, so the receipts are asked first."""
    matches = [
        (found, path) for name, path in files for part in name.parts if (found := BLACKBOARD.fullmatch(part))
    ]
    heads = {found["head"] for found, _ in matches}
    shared = os.path.commonprefix(sorted(heads)).rpartition("_")[0]  # noqa: RUF071
    shared = next(
        (each.name for each in course.lessons() if f"{shared}_".startswith(f"{each.name}_")), shared
    )
    senders = {
        head: Sender("blackboard", head[len(shared) + 1 :] if shared else head.rpartition("_")[2])
        for head in heads
    }
    for found, path in matches:
        receipt = None if found["file"] else re.match(r"[^:\n]+: *(.*) \((\S+)\)", decode(path.read_bytes()))
        if receipt and found["head"].endswith(f"_{receipt[2]}"):
            senders[found["head"]] = Sender("blackboard", receipt[2], receipt[1])
    return senders


def _from_an_lms(name: PurePosixPath, path: Path, blackboard: dict[str, Sender]) -> Upload | None:
    for part in name.parts:
        last = part == name.name
        if found := MOODLE.fullmatch(part):
            file = found["file"] if last and found["file"] else name.name
            return Upload(name, path, Sender("moodle", found["id"], found["name"]), file)
        if found := BLACKBOARD.fullmatch(part):
            with suppress(ValueError):  # not a date after all
                at = datetime.strptime(found["at"], "%Y-%m-%d-%H-%M-%S")
                file = (found["file"] or "receipt.txt") if last else name.name
                return Upload(name, path, blackboard[found["head"]], file, at)
        found = CANVAS.fullmatch(part)
        if found and not found["id"].startswith("0") and (last or part.lower().endswith(".zip")):
            sender = Sender("canvas", found["id"], found["name"])
            return Upload(name, path, sender, found["file"] if last else name.name, late=bool(found["late"]))
    return None


def _without_lesson(text: str) -> str:
    """What is left of "alice_05_gradient_accumulation (1).ipynb" to name a student."""
    text = re.sub(
        r"(\.(ipynb|json|txt|zip|pdf|html|py))+$|^Copy of | ?\(\d+\)|-Copy\d+", "", text, flags=re.IGNORECASE
    )
    for lesson in course.lessons():
        text = re.sub(rf"(^|[ _-]+)({lesson.name}|{lesson.name[3:]}$)[ _-]*", "", text, flags=re.IGNORECASE)
    return text.strip()


def _wrapping_folders(names: Sequence[PurePosixPath]) -> int:
    """How many folders at the top hold everything, and so name no student."""
    depth = 0
    while names and all(
        len(name.parts) > depth + 1 and name.parts[depth] == names[0].parts[depth] for name in names
    ):
        below = {_without_lesson(name.parts[depth + 1]) for name in names} - {"", "timestamp"}
        folders = any(len(name.parts) > depth + 2 for name in names)
        notebooks = {name.name for name in names if ".ipynb" in name.name and _without_lesson(name.name)}
        if not below or not (folders or len(notebooks) > 1):
            break
        depth += 1
    return depth


def identify(files: Sequence[tuple[PurePosixPath, Path]]) -> list[Upload]:
    blackboard = _blackboard_senders(files)
    known = [_from_an_lms(name, path, blackboard) for name, path in files]
    if 2 * sum(map(bool, known)) >= len(files):  # in an LMS's download, an odd file is no student's id
        return [
            upload or Upload(name, path, None, name.name)
            for upload, (name, path) in zip(known, files, strict=True)
        ]
    depth, uploads = _wrapping_folders([name for name, _ in files]), []
    for upload, (name, path) in zip(known, files, strict=True):
        loose = len(name.parts) == depth + 1
        who = next(filter(None, map(_without_lesson, name.parts[depth:])), "")
        usable = who and (not loose or re.search(r"\.(ipynb|json)", name.name, re.IGNORECASE))
        uploads.append(
            upload or Upload(name, path, Sender("folder", who, who) if usable else None, name.name)
        )
    return uploads
