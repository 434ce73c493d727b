"""The result of grading one notebook."""

from dataclasses import dataclass, field
from typing import Any

from autograder.grading.verdict import Result, Verdict


def verdict_from(stored: dict[str, Any]) -> Verdict:
    results = tuple(Result(**{**result, "frames": tuple(result["frames"])}) for result in stored["results"])
    return Verdict(**{**stored, "results": results})


@dataclass(frozen=True)
class Mark:
    """The outcome of one test cell."""

    cell_id: str
    score: float
    max_score: float
    verdict: Verdict

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.verdict.exercise,
            "status": self.verdict.status,
            "passed": self.verdict.passed,
            "score": self.score,
            "max_score": self.max_score,
            "mistake": self.verdict.mistake,
            "verdict": str(self.verdict),
        }


@dataclass
class Report:
    file: str
    device: str
    lesson: str | None = None
    max_score: float | None = None
    marks: list[Mark] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    graded: bool = False
    """False if there is no score to give, which is not the same as a score of 0."""
    unconfined: str | None = None
    """Why the notebook ran without the sandbox, if it did."""
    printed: dict[str, str] = field(default_factory=dict)
    """The start of what each cell printed, by "cell N"."""

    @property
    def score(self) -> float | None:
        return round(sum(mark.score for mark in self.marks), 2) if self.graded else None

    def as_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "lesson": self.lesson,
            "device": self.device,
            "score": self.score,
            "max_score": self.max_score,
            "exercises": [mark.as_json() for mark in self.marks],
            "problems": self.problems,
        }

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "Report":
        """The inverse of `dataclasses.asdict`."""
        marks = [Mark(**{**mark, "verdict": verdict_from(mark["verdict"])}) for mark in stored["marks"]]
        return cls(**{**stored, "marks": marks})
