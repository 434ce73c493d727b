"""Each exercise's docstring has a `>>>` example, which is true of the solution."""

import ast
import doctest

import pytest
import torch

from autograder import course
from tests.built import cells, namespace

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def docstrings(code):
    definitions = [
        node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    return [ast.get_docstring(node) or "" for node in definitions]


@pytest.mark.usefixtures("no_ranks_left")
def test_examples_are_true_of_the_solution(exercise, tmp_path, monkeypatch):
    """An example sees the setup, given and answer cells, and an empty folder. It sets its own seed."""
    monkeypatch.chdir(tmp_path)
    path = course.SOLUTIONS / f"{exercise.lesson}.ipynb"
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=FLAGS)
    for text in docstrings(cells(path)[f"{exercise.name}-answer"]):
        example = doctest.DocTestParser().get_doctest(text, namespace(path), exercise.name, None, 0)
        with torch.random.fork_rng(devices=[]):
            runner.run(example, out=report.append)
    assert runner.tries, "no docstring has an example"
    assert not report, "".join(report)
