"""What the exercises on mixed precision all demand of a pass under autocast."""

from collections.abc import Sequence

import torch

from autograder.grading.exercise import Undecided, forbid
from autograder.probes.loop import Event, Forward, only
from autograder.probes.precision import Precision
from autograder.rules.gradients import backward_under_autocast
from autograder.rules.precision import loss_outside_autocast, missing_autocast, weights_in_half


def expect_mixed_precision(events: Sequence[Event], precision: Precision, dtype: torch.dtype) -> None:
    """The model ran under autocast; the weights and the loss stayed in float32; backward ran outside."""
    if not only(Forward, events):
        raise Undecided("This needs a forward pass first.")
    forbid(
        weights_in_half(precision),
        missing_autocast(events, dtype),
        loss_outside_autocast(precision),
        backward_under_autocast(events),
    )
