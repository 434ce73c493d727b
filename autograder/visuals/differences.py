"""How far apart two results are, as the captions and claims state it."""

from torch import Tensor


def error(gradient: Tensor, reference: Tensor) -> float:
    """The norm of the difference, as a fraction of the reference's norm."""
    return float((gradient - reference).norm() / reference.norm())
