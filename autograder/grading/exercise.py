"""What an exercise is made of, and how a criterion reports."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, TypeVar

import torch

from autograder.grading.isolation import seed_generators
from autograder.rules import Finding

T = TypeVar("T")


class Failure(Exception):
    """A criterion is not met. `evidence` says what was seen; `mistake` is None if no known cause fits."""

    def __init__(self, mistake: str | None, evidence: str) -> None:
        super().__init__(mistake, evidence)
        self.mistake = mistake
        self.evidence = evidence


class Undecided(Exception):
    """A criterion cannot be judged until something else works. It counts as not met."""


class NotAttempted(Exception):
    """The answer is still the starter code."""


def forbid(*findings: Finding | None) -> None:
    """Fail with the first of these rules' findings."""
    for finding in findings:
        if finding is not None:
            raise Failure(finding.mistake, finding.evidence)


@dataclass
class Trial:
    """One grading of one answer: what a criterion gets."""

    answers: tuple[Callable[..., Any], ...]
    device: torch.device
    seed: str
    rng: random.Random = field(default_factory=random.Random)
    """Draw every size and setting from this, so that hidden tests differ from the practice inputs."""
    _shared: dict[Callable[..., Any], Any] = field(default_factory=dict)
    _raised: dict[Callable[..., Any], tuple[Exception, TracebackType | None]] = field(default_factory=dict)

    @property
    def answer(self) -> Callable[..., Any]:
        return self.answers[0]

    def reseed(self, purpose: str) -> None:
        self.rng.seed(f"{self.seed}/{purpose}")
        seed_generators(self.rng.getrandbits(32), self.device)

    def shared(self, experiment: Callable[["Trial"], T]) -> T:
        """Run `experiment` once, however many criteria read its result or meet its exception."""
        if experiment in self._raised:
            earlier, traceback = self._raised[experiment]
            raise earlier.with_traceback(traceback)
        if experiment not in self._shared:
            self.reseed(experiment.__name__)
            try:
                self._shared[experiment] = experiment(self)
            except Exception as error:
                self._raised[experiment] = error, error.__traceback__
                raise
        result: T = self._shared[experiment]
        return result


@dataclass(frozen=True)
class Criterion:
    demand: str
    test: Callable[[Trial], None]
    guard: bool = False


def criterion(demand: str, *, guard: bool = False) -> Callable[[Callable[[Trial], None]], Criterion]:
    """Make a criterion of a function that raises `Failure`.

    A guard is a criterion that idle code, or the code to repair, already meets. Guards earn points
    only when some other criterion is met too.
    """
    return lambda test: Criterion(demand, test, guard)


@dataclass(frozen=True)
class Exercise:
    name: str
    lesson: str
    signatures: tuple[str, ...]
    """One for each function or class that the learner writes, as in "train_step(model, x)"."""
    criteria: tuple[Criterion, ...]
    """In the order of diagnosis: the first cause found is the verdict's."""
    hints: tuple[str, ...]
    """The early hints. The final one stands in the lesson's source."""
    points: int = 4
    time_limit: float = 10.0

    @property
    def answer_names(self) -> tuple[str, ...]:
        return tuple(signature.partition("(")[0] for signature in self.signatures)
