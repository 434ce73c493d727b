"""Watches optimizers that the watched code builds for itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

EVERY_OPTIMIZER: Any = SimpleNamespace(
    register_step_pre_hook=register_optimizer_step_pre_hook,
    register_step_post_hook=register_optimizer_step_post_hook,
)
"""Given to `watch_loop` in place of an optimizer, it has the steps of all optimizers recorded."""


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def watch_optimizers() -> Iterator[list[Optimizer]]:
    """Yield a list that gets each optimizer at its first step."""
    stepped: list[Optimizer] = []

    def note(optimizer: Optimizer, *_: object) -> None:
        if optimizer not in stepped:
            stepped.append(optimizer)

    with register_optimizer_step_post_hook(note):
        yield stepped
