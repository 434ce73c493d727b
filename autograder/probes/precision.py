"""Records the dtypes of a model's weights and losses, and what each loss is multiplied by."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Precision:
    weights: set[torch.dtype] = field(default_factory=set)
    """The dtypes that the parameters had at any forward pass, or at the end."""
    losses: set[torch.dtype] = field(default_factory=set)
    factors: list[float] = field(default_factory=list)
    """The gradient that arrived at each loss: 1 for a plain `backward()`, the scale for a scaled one."""


@contextmanager
def watch_precision(model: nn.Module, criterion: nn.Module) -> Iterator[Precision]:
    """Yield a record that fills as the model and the criterion run."""
    seen = Precision()

    def note_weights(*_: object) -> None:
        seen.weights.update(parameter.dtype for parameter in model.parameters())

    def note_loss(layer: nn.Module, args: tuple[Any, ...], loss: Tensor) -> None:
        seen.losses.add(loss.dtype)
        if loss.requires_grad:
            loss.register_hook(lambda gradient: seen.factors.append(float(gradient.detach().mean())))

    with model.register_forward_pre_hook(note_weights), criterion.register_forward_hook(note_loss):
        yield seen
    note_weights()
