"""The right way to clip a flat gradient, and the usual wrong ones."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autograder.grading.compare import Suspect


def clipped(gradient: Tensor, max_norm: float) -> Tensor:
    return gradient * (max_norm / gradient.norm()).clamp(max=1)


def clipping_suspects(raw: Tensor, limit: float, model: nn.Module, seen: str) -> Iterator[Suspect]:
    """What other kinds of clipping make of `model`'s gradient `raw`. `seen` opens each one's evidence."""
    parts = raw.split([parameter.numel() for parameter in model.parameters()])
    apart = torch.cat([clipped(part, limit) for part in parts])
    yield "clip-misplaced", raw, f"{seen} It was not clipped when the optimizer used it."
    yield "wrong-clipping", raw * limit / raw.norm(), f"{seen} It was within the limit, and was scaled up."
    yield "wrong-clipping", apart, f"{seen} Each parameter was clipped on its own."
    yield "wrong-clipping", raw.clamp(-limit, limit), f"{seen} Its elements were clipped one by one."
