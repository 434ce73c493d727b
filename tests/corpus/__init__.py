"""Training code for the doctor. It is model-written and model-labelled.

A `@faulty` case takes `wrong`: with False it is its own repaired twin. `# here` marks the line that the
finding must name. A `@correct` case looks faulty and is not. scripts/ holds whole programs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass(frozen=True)
class Case:
    run: Any
    mistake: str | None = None
    level: str = "error"
    notes: tuple = ()
    """The notes that it may get besides."""

    def __str__(self):
        return self.run.__name__


FAULTY, CORRECT = [], []


def faulty(mistake, level="error", notes=()):
    return lambda run: FAULTY.append(Case(run, mistake, level, notes))


def correct(*notes):
    return lambda run: CORRECT.append(Case(run, notes=notes))


def data(count=96):
    x = torch.randn(count, 6)
    return x, x[:, :3].argmax(1)


def loader(count=96, **options):
    return DataLoader(TensorDataset(*data(count)), batch_size=12, **options)


def batches(epochs=2):
    source = loader()
    for _ in range(epochs):
        yield from source


def net(*middle, outputs=3):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.ReLU(), nn.Linear(8, outputs))


def with_sgd(model):
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer, epochs=1):
    for x, y in batches(epochs):
        update(optimizer, loss_of(model, x, y))


def accuracy(model, source):
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum() for x, y in source).item()
