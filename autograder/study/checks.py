"""What a notebook's test cells call."""

import hashlib
import os
from typing import Any

import torch

from autograder.exercises import find_exercise, grade
from autograder.grading.devices import choose_device
from autograder.study.output import show


class CheckFailed(AssertionError):
    """Raised only under nbgrader's Validate, which looks for errors and nothing else."""

    def _render_traceback_(self) -> list[str]:  # IPython prints this in place of our frames
        return str(self).splitlines()


def check(
    name: str, *answers: Any, device: str | torch.device | None = None, timeout: float | None = None
) -> None:
    """Grade an answer on the practice inputs, and show the verdict."""
    verdict = grade(name, *answers, device=choose_device(device), timeout=timeout)
    show(verdict)
    if not verdict.passed and os.environ.get("NBGRADER_EXECUTION") == "validate":
        raise CheckFailed(str(verdict))


def hidden_seed() -> int:
    """The seed of the hidden tests. TORCH_PATTERNS_SEED may be any text."""
    text = os.environ.get("TORCH_PATTERNS_SEED", "").strip() or "hidden tests"
    if text.isascii() and text.isdigit():
        return int(text)
    return int.from_bytes(hashlib.sha256(text.encode("utf-8", "replace")).digest()[:8])


def hidden_test(name: str, *answers: Any, points: float | None = None) -> float:
    """Grade an answer on the hidden inputs, show the verdict, and return the points earned.

    nbgrader gives full marks for any last value but a plain number, so this is always a Python float.
    """
    verdict = grade(name, *answers, seed=hidden_seed(), device=choose_device())
    show(verdict)
    return points_for(verdict.score, find_exercise(name).points if points is None else points)


def points_for(score: float, points: float) -> float:
    return float(points) if score == 1 else min(round(float(score * points), 2), float(points))
