"""Rules on the mode that layers run in. A pass counts as training if it is back-propagated."""

from collections.abc import Sequence

from autograder.probes.loop import Event, Forward, only
from autograder.rules import Finding


def train_in_eval_mode(events: Sequence[Event]) -> Finding | None:
    trained = [forward for forward in only(Forward, events) if forward.backpropagated]
    for number, forward in enumerate(trained, 1):
        if forward.evaluating:
            return Finding(
                "train-in-eval-mode",
                f"In training pass {number}, the layer {forward.evaluating[0]} ran in evaluation mode.",
            )
    return None


def eval_in_train_mode(events: Sequence[Event]) -> Finding | None:
    evaluated = [forward for forward in only(Forward, events) if not forward.backpropagated]
    for number, forward in enumerate(evaluated, 1):
        if forward.training:
            return Finding(
                "eval-in-train-mode",
                f"In evaluation pass {number}, the layer {forward.training[0]} ran in training mode.",
            )
    return None
