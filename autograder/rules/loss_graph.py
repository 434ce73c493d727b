"""Rules on what a loss function is given."""

import math

from autograder.probes.loss_graph import Spread, Squashed
from autograder.rules import Finding


def softmax_before_cross_entropy(seen: Squashed) -> Finding:
    bounded = seen.function == "sigmoid" and seen.loss == "cross-entropy"
    expected = "log-probabilities" if seen.loss == "negative log-likelihood" else "logits"
    return Finding(
        "softmax-before-cross-entropy",
        f"The {seen.loss} loss expects {expected}, and was given the output of a {seen.function}.",
        unless="the logits are meant to lie between 0 and 1" if bounded else None,
    )


def loss_broadcast(seen: Spread) -> Finding | None:
    """Each prediction met every target. One target for all, or several for each, is no mistake."""
    copies = math.prod(seen.result) // max(math.prod(seen.shape), 1)
    if copies < 2 or not (seen.mutual or copies in seen.shape) or copies not in seen.result:
        return None
    if seen.among_pairs or (seen.mutual and copies not in seen.shape):
        unless = "each prediction is meant to meet every target"
    else:
        unless = None
    return Finding(
        "loss-broadcast",
        f"In the loss, a tensor of shape {seen.shape} was broadcast to {seen.result}, "
        f"so each of its values met {copies} others instead of one.",
        unless,
    )
