"""What released notebooks, gradebooks and programs rely on. Add to released.json; never take from it."""

import inspect
import json
from importlib import import_module
from pathlib import Path

from autograder.exercises import find_exercise
from autograder.mistakes import catalogue

RELEASED = json.loads(Path(__file__).with_name("released.json").read_bytes())


def test_exercises_keep_their_lesson_points_and_signatures():
    found = {name: find_exercise(name) for name in RELEASED["exercises"]}
    now = {name: f"{each.lesson} {each.points} {'; '.join(each.signatures)}" for name, each in found.items()}
    assert now == RELEASED["exercises"]


def test_mistakes_keep_their_ids():
    assert set(RELEASED["mistakes"]) <= set(catalogue())


def test_learners_notebooks_can_still_call_their_figures():
    for path, listed in RELEASED["figures"].items():
        module, name = path.split(".")
        found, known = getattr(import_module(f"autograder.visuals.{module}"), name), listed.split()
        parameters = list(inspect.signature(found).parameters.values()) if callable(found) else []
        assert [each.name for each in parameters[: len(known)]] == known, path
        assert all(each.default is not each.empty for each in parameters[len(known) :]), path
