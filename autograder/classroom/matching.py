"""Finds the student that a sender is, or says why that cannot be told."""

import re
from collections import Counter
from collections.abc import Iterable

from autograder.classroom.senders import Sender
from autograder.classroom.students import Student, folded, id_key, name_key, safe_id, split_name


class NoMatch(ValueError):
    pass


def _ids_of(student: Student) -> set[str]:
    known = (
        student.id,
        student.aliases.get("id"),
        student.aliases.get("login"),
        student.email,
        student.email.partition("@")[0],
    )
    return {id_key(each) for each in known if each}


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", folded(text))


class Matcher:
    def __init__(self, students: dict[str, Student], from_roster: bool, senders: Iterable[Sender]) -> None:
        self.students, self._closed = students, from_roster
        self._namesakes = Counter((sender.system, name_key(sender.name)) for sender in set(senders))

    def _candidates(self, sender: Sender, alias: str) -> list[Student]:
        everyone, wanted = self.students.values(), id_key(sender.id)
        if known := [each for each in everyone if id_key(each.aliases.get(alias, "")) == wanted]:
            return known
        # A Moodle participant's number is no student id, and differs from one assignment to the next.
        if sender.system != "moodle" and (known := [each for each in everyone if wanted in _ids_of(each)]):
            return known
        if not sender.name or (sender.system != "moodle" and not self._closed):
            return []
        if self._namesakes[sender.system, name_key(sender.name)] > 1:
            return []
        free = [each for each in everyone if alias not in each.aliases]
        if sender.system == "canvas":
            return [each for each in free if _letters(each.last + each.first) == _letters(sender.name)]
        return [each for each in free if name_key(each.name) == name_key(sender.name)]

    def _newcomer(self, sender: Sender) -> Student:
        slug = "_".join(re.findall(r"[^\W_]+", folded(sender.name)))
        wanted = {"canvas": f"{slug}_{sender.id}".lstrip("_"), "moodle": slug}.get(sender.system, sender.id)
        if sender.system == "moodle" and (
            self._namesakes["moodle", name_key(sender.name)] > 1 or safe_id(wanted) in self.students
        ):
            wanted = f"{slug}_{sender.id}"
        first, last = split_name(sender.name) if sender.system != "folder" else ("", "")
        return self.students.setdefault(
            safe_id(wanted), Student(safe_id(wanted), first, last, aliases={"id": wanted})
        )

    def match(self, sender: Sender, assignment: str) -> Student:
        alias = f"moodle {assignment}" if sender.system == "moodle" else sender.system
        found, who = (
            self._candidates(sender, alias),
            f"{sender.name} ({sender.id})" if sender.name not in ("", sender.id) else sender.id,
        )
        if len(found) > 1 and (self._closed or sender.system != "moodle"):
            raise NoMatch(f"{who} could be {' or '.join(each.id for each in found)}")
        if not found and self._closed:
            shared = self._namesakes[sender.system, name_key(sender.name)] > 1 and sender.name
            raise NoMatch(
                f"{who} shares a name with another sender" if shared else f"{who} is not on the roster"
            )
        student = found[0] if len(found) == 1 else self._newcomer(sender)
        if sender.system != "folder":
            student.aliases[alias] = sender.id
        return student

    def enrol(self, roster: Iterable[Student]) -> None:
        """Add a roster. Someone who is known already keeps their id, which the gradebook uses."""
        for student in roster:
            canvas = student.aliases.get("canvas")
            same = (
                each
                for each in self.students.values()
                if id_key(each.id) in _ids_of(student) - {id_key(student.email.partition("@")[0])}
                or (canvas and each.aliases.get("canvas") == canvas)
            )
            if known := next(same, None):
                student.id, student.aliases = known.id, known.aliases | student.aliases
            self.students[student.id] = student
        self._closed = True
