"""Trains a small model with the wrong and the correct lines of a page that has no other measurement."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from autograder.grading.isolation import isolated, seed_generators

UPDATES = 200
VALIDATE_EVERY = 10
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Comparison:
    """Each run's loss at every update."""

    task: str
    wrong: list[float]
    right: list[float]


def _run(lines: str, **names: Any) -> dict[str, Any]:
    names |= {"copy": copy, "F": F}
    exec(lines, names)
    return names


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def _regression() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(256, 8)
    return inputs, inputs @ torch.randn(8, 1)


def _train(
    model: nn.Module, loss_of: Callable[[], torch.Tensor], after: Callable[[int], None] = lambda _: None
) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for update in range(1, UPDATES + 1):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        after(update)
    return losses


def _preferences(lines: str) -> list[float]:
    policy = _model()
    reference = _run(lines, policy=policy)["reference"]
    chosen = torch.randn(256, 8) + 0.5
    rejected = torch.randn(256, 8) - 0.5

    def loss_of() -> torch.Tensor:
        with torch.no_grad():
            baseline = reference(chosen) - reference(rejected)
        return -F.logsigmoid(policy(chosen) - policy(rejected) - baseline).mean()

    return _train(policy, loss_of)


def _given_loss(lines: str) -> list[float]:
    model = _model()
    inputs, targets = _regression()
    return _train(model, lambda: _run(lines, model=model, inputs=inputs, targets=targets)["loss"])


def _validated_average(lines: str) -> list[float]:
    model = _model()
    inputs, targets = _regression()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))

    def after(update: int) -> None:
        average.update_parameters(model)
        if update % VALIDATE_EVERY == 0:
            _run(lines, model=model, averaged_weights=average.module.state_dict(), validate=lambda _: None)

    return _train(model, lambda: F.mse_loss(model(inputs), targets), after)


TASKS = {
    "loss-never-changes": ("a preference loss against the reference model, as in DPO", _preferences),
    "zero-gradients": ("a regression", _given_loss),
    "weights-overwritten": (
        f"a regression, with an EMA of the weights swapped in every {VALIDATE_EVERY} updates",
        _validated_average,
    ),
}


def compare(mistake: str, wrong: str, right: str) -> Comparison | None:
    """Both runs start from the same weights and data."""
    if mistake not in TASKS:
        return None
    task, losses_with = TASKS[mistake]

    def run(lines: str) -> list[float]:
        with isolated(CPU):
            seed_generators(0, CPU)
            return losses_with(lines)

    return Comparison(task, run(wrong), run(right))
