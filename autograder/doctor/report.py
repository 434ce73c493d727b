"""What the doctor found, as text and as JSON. Needs no torch."""

import linecache
import re
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from autograder.doctor.places import Place
from autograder.mistakes import catalogue
from autograder.rules import Finding

SILENCER = re.compile(r"#\s*doctor:\s*ignore\b(?:\[([^\]]*)\])?")
WIDTH = 100


@dataclass(frozen=True)
class Entry:
    mistake: str
    level: str
    file: str
    line: int
    evidence: str
    code: str
    unless: str | None

    def __str__(self) -> str:
        mistake = catalogue()[self.mistake]
        parts = [f"Seen: {self.evidence}"]
        if self.unless:
            parts.append(f"This is right if {self.unless}.")
        parts.append(f"{'Otherwise' if self.unless else 'Remedy'}: {mistake.remedy}")
        if mistake.lesson:
            parts.append(f"Lesson: {mistake.lesson}")
        lines = [f"{self.file}:{self.line}: {self.level}: {mistake.title} [{self.mistake}]"]
        lines += [f"    {self.code}"] if self.code else []
        lines += [textwrap.fill(part, WIDTH, initial_indent="  ", subsequent_indent="  ") for part in parts]
        return "\n".join(lines)


def known_ids(ids: Iterable[str]) -> frozenset[str]:
    wanted = frozenset([ids] if isinstance(ids, str) else ids)
    if unknown := sorted(wanted - catalogue().keys()):
        raise ValueError(f"There is no mistake {unknown[0]!r}. Use the id that a finding gives in brackets.")
    return wanted


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


@dataclass
class Report:
    ignore: frozenset[str] = frozenset()
    findings: list[Entry] = field(default_factory=list)
    """Errors first."""
    silenced: int = 0
    updates: int = 0
    passes: int = 0
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def errors(self) -> list[Entry]:
        return [entry for entry in self.findings if entry.level == "error"]

    def add(self, finding: Finding, place: Place) -> None:
        code = linecache.getline(*place).strip()
        comment = SILENCER.search(code)
        by_comment = comment and (comment[1] is None or finding.mistake in re.split(r"[,\s]+", comment[1]))
        if by_comment or finding.mistake in self.ignore:
            self.silenced += 1
        else:
            level = "note" if finding.unless else "error"
            self.merge(Entry(finding.mistake, level, *place, finding.evidence, code, finding.unless))

    def merge(self, entry: Entry) -> None:
        """A line gets one finding for each mistake, and an error outranks a note."""
        ranked = sorted([*self.findings, entry], key=lambda each: (each.level, each.file, each.line))
        distinct: dict[tuple[str, str, int], Entry] = {}
        for each in ranked:
            distinct.setdefault((each.mistake, each.file, each.line), each)
        self.findings = list(distinct.values())

    def as_json(self) -> dict[str, Any]:
        findings = [asdict(entry) for entry in self.findings]
        return {"findings": findings, "updates": self.updates, "passes": self.passes, "faults": self.faults}

    def __str__(self) -> str:
        errors = len(self.errors)
        found = f"{_count(errors, 'error')} and {_count(len(self.findings) - errors, 'note')}"
        summary = f"doctor: {found if self.findings else 'no findings'} in {_count(self.updates, 'update')}"
        summary += f" ({self.silenced} silenced)." if self.silenced else "."
        if not self.updates and not self.passes:
            summary += " It saw no model run, so it checked nothing."
        faults = [
            f"doctor: a check failed and may have missed something: {n}: {e}" for n, e in self.faults.items()
        ]
        return "\n\n".join([*map(str, self.findings), *faults, summary])
