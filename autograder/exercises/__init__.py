"""The exercises. Each module here lists, as EXERCISES, those of the lesson that it is named after."""

import difflib
import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch

from autograder import course
from autograder.grading.devices import usable_device
from autograder.grading.exercise import Exercise
from autograder.grading.judge import judge
from autograder.grading.verdict import Verdict


def _of_module(name: str) -> Iterator[Exercise]:
    yield from import_module(f"{__name__}.{name}").EXERCISES


@cache
def all_exercises() -> dict[str, Exercise]:
    found: dict[str, Exercise] = {}
    for module in pkgutil.iter_modules(__path__):
        for exercise in _of_module(module.name):
            if found.setdefault(exercise.name, exercise) is not exercise:
                raise ValueError(f"The exercise {exercise.name!r} is defined twice; see {module.name}.py.")
    return found


def find_exercise(name: str) -> Exercise:
    if not isinstance(name, str):
        raise TypeError('The first argument is the name of the exercise, as in ("train_step", train_step).')
    for lesson in course.lessons():  # the built notebooks say which single module to import
        if name in lesson.exercises:
            for exercise in _of_module(lesson.name[3:]):
                if exercise.name == name:
                    return exercise
    if name in all_exercises():
        return all_exercises()[name]
    similar = difflib.get_close_matches(name, all_exercises())
    advice = (
        f"Did you mean {similar[0]!r}?" if similar else f"The exercises are: {', '.join(all_exercises())}."
    )
    raise ValueError(f"There is no exercise {name!r}. {advice}")


def grade(
    name: str,
    *answers: Any,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    timeout: float | None = None,
) -> Verdict:
    """Grade an answer to the exercise `name`. Prints nothing and stores nothing.

    `seed=None` means the practice inputs; a number gives other models, shapes and values.
    `timeout` is in seconds, and defaults to TORCH_PATTERNS_TIMEOUT or the exercise's own limit.
    """
    return judge(find_exercise(name), answers, seed, usable_device(device), timeout)
