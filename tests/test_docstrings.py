"""Each public name's docstring has an example, and the example is true."""

import doctest
import inspect
import re

import pytest
import torch
import torch.distributed as dist

import autograder
from autograder import kit, ranks
from autograder.kit.ranks import on_ranks

PUBLIC = {
    name: getattr(package, name) for package in (autograder, kit, ranks) for name in package.__all__
} | {"on_ranks": on_ranks}


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        """The examples name an exception without its module."""
        return super().check_output(want, re.sub(r"^autograder\.[a-z_.]+(?=[A-Z])", "", got), optionflags)


def train(model, x, y, criterion, optimizer):
    optimizer.zero_grad()
    criterion(model.train()(x), y).backward()
    optimizer.step()


@torch.no_grad()
def evaluate(model, x):
    return model.eval()(x)


def trial_of(answer):
    trial = kit.Trial((answer,), torch.device("cpu"), "practice", list(inspect.signature(answer).parameters))
    trial.reseed("examples")
    return trial


def run_of(answer):
    trial = trial_of(answer)
    problem = kit.classifier(trial)
    return trial.run(problem, problem.batches([8]))


@pytest.mark.usefixtures("no_ranks_left")
@pytest.mark.parametrize("name", PUBLIC)
def test_example_is_true(name, full, tmp_path, monkeypatch):
    if name in ("RanksTimedOut", "stop_ranks") and not full:
        pytest.skip("it ends the ranks, and new ones take seconds to start: use --full")
    monkeypatch.setenv("TORCH_PATTERNS_PROGRESS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    names = PUBLIC | {"__name__": "__main__", "torch": torch, "nn": torch.nn, "dist": dist}
    names |= {"trial": trial_of(train), "training_run": run_of(train), "evaluation_run": run_of(evaluate)}
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", names, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(Checker(), verbose=False, optionflags=doctest.ELLIPSIS)
    assert runner.run(examples, out=report.append).attempted, "the docstring has no example"
    assert not report, "".join(report)
