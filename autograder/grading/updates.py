"""Audits recorded training: each update is held to a reference at the weights that it started from.

An early mistake therefore never blurs the evidence about a later update.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autograder.grading.compare import TOLERANCE, Suspect, close, describe_factor, expect_close, multiple
from autograder.grading.exercise import Failure, Undecided, forbid
from autograder.grading.problems import Batch, Problem
from autograder.probes.loop import Event, Forward, Step, flat_weights, only
from autograder.rules.gradients import missing_zero_grad, step_without_gradients
from autograder.rules.modes import train_in_eval_mode


@dataclass(frozen=True)
class Update:
    number: int
    step: Step
    loss: Tensor
    gradient: Tensor
    """The reference gradient. What the answer used is `step.gradient`."""


@dataclass(frozen=True)
class Run:
    """What an answer did with one problem."""

    problem: Problem
    start: Tensor
    """The flat weights before the answer ran."""
    batches: Sequence[Batch]
    """The samples that each update should have learned from."""
    events: Sequence[Event]
    returned: Any = None

    @property
    def steps(self) -> list[Step]:
        return only(Step, self.events)

    def reference(self, weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Loss and gradient in the mode and precision that the answer used: other criteria judge those."""
        passes = only(Forward, self.events)
        first = next((forward for forward in passes if forward.backpropagated), passes[0] if passes else None)
        if first is None:
            return self.problem.reference(weights, batch)
        return self.problem.reference(weights, batch, training=not first.evaluating, autocast=first.autocast)

    @cached_property
    def updates(self) -> list[Update]:
        if len(self.steps) != len(self.batches):
            raise Undecided("This needs the right number of updates first.")
        return [
            Update(number, step, *self.reference(step.before, batch))
            for number, (step, batch) in enumerate(zip(self.steps, self.batches, strict=True), 1)
        ]


def expect_training_mode(run: Run) -> None:
    passes = only(Forward, run.events)
    if not any(forward.backpropagated for forward in passes):
        raise Undecided("This needs a forward and a backward pass first.")
    forbid(train_in_eval_mode(run.events))


def expect_one_step_each(run: Run) -> None:
    """The given optimizer stepped once for each entry of `run.batches`, and nothing else moved a weight."""
    steps = run.steps
    left_at = [run.start, *(step.after for step in steps)]
    found_at = [*(step.before for step in steps), flat_weights(run.problem.model)]
    for left, found in zip(left_at, found_at, strict=True):
        if not torch.allclose(left, found, rtol=0, atol=0, equal_nan=True):
            raise Failure(
                "optimizer-bypassed", "The weights changed outside `step()` of the given optimizer."
            )
    if any(step.state_lost for step in steps):
        raise Failure("optimizer-bypassed", "The optimizer's state was emptied between two updates.")
    if not steps:
        raise Failure("missing-step", "The optimizer never stepped, and the weights are as they were.")
    forbid(step_without_gradients(run.events))
    if len(steps) != len(run.batches):
        made = "1 update" if len(steps) == 1 else f"{len(steps)} updates"
        raise Failure("wrong-update-count", f"The optimizer made {made} instead of {len(run.batches)}.")


def wrong_updates(run: Run, tolerance: float = TOLERANCE) -> Iterator[Update]:
    """The updates whose gradient is not the reference's, unless the events alone name the cause."""
    forbid(step_without_gradients(run.events))
    for update in run.updates:
        if not close(update.step.gradient, update.gradient, tolerance):
            if update.number > 1:
                forbid(missing_zero_grad(run.events))
            forbid(train_in_eval_mode(run.events) if _mode_changes(run) else None)
            yield update


def _mode_changes(run: Run) -> bool:
    return len({tuple(f.evaluating) for f in only(Forward, run.events) if f.backpropagated}) > 1


def expect_batch_gradients(run: Run, tolerance: float = TOLERANCE) -> None:
    """Each update used the gradient of its own batch, and no more."""
    for update in wrong_updates(run, tolerance):
        what = f"With {run.problem.name}, the gradient at update {update.number}"
        if (factor := multiple(update.step.gradient, update.gradient, tolerance)) is not None:
            raise Failure(
                "gradient-scaled" if factor > 0 else "wrong-sign", f"{what} {describe_factor(factor)}."
            )
        expect_close(update.step.gradient, update.gradient, what, tolerance=tolerance)


def loss_suspects(run: Run, update: Update) -> Iterator[Suspect]:
    batch = run.batches[update.number - 1]
    later, _ = run.reference(update.step.after, batch)
    yield (
        "loss-after-update",
        later,
        f"You report {later:.4f}, the batch's loss at the new weights. It was {update.loss:.4f} before.",
    )
