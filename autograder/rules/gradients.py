"""Rules on what is in `.grad` at each backward pass and step."""

from collections.abc import Sequence

from autograder.probes.loop import Backward, Event, Step, only
from autograder.rules import Finding


def step_without_gradients(events: Sequence[Event], earlier_steps: int = 0) -> Finding | None:
    steps, passes = earlier_steps, list[Backward]()
    for event in events:
        if isinstance(event, Backward):
            passes.append(event)
        elif isinstance(event, Step):
            steps += 1
            truly_zero = passes and all(backward.vanished for backward in passes)
            if not event.gradient.any() and not truly_zero:
                if passes:
                    why = "A backward pass had run, but its result was gone."
                elif only(Backward, events):
                    why = "No backward pass had run for it yet."
                else:
                    why = "No backward pass ever reached the model."
                return Finding("step-without-gradients", f"At update {steps} every `.grad` was empty. {why}")
            passes.clear()
    return None


def missing_zero_grad(events: Sequence[Event], earlier_steps: int = 0) -> Finding | None:
    steps, just_stepped = earlier_steps, False
    for event in events:
        if isinstance(event, Step):
            steps, just_stepped = steps + 1, True
        elif isinstance(event, Backward):
            if just_stepped and event.found_values:
                return Finding(
                    "missing-zero-grad",
                    f"When the backward pass for update {steps + 1} began, "
                    f"`.grad` still held the gradient of update {steps}.",
                )
            just_stepped = False
    return None


def zeros_instead_of_none(events: Sequence[Event]) -> Finding | None:
    if any(backward.found_gradients and not backward.found_values for backward in only(Backward, events)):
        return Finding("zeros-instead-of-none", "When a backward pass began, `.grad` held tensors of zeros.")
    return None


def backward_under_autocast(events: Sequence[Event]) -> Finding | None:
    if any(backward.autocast for backward in only(Backward, events)):
        return Finding("backward-under-autocast", "Autocast was still on when `backward()` ran.")
    return None


def unscaled_accumulation(weights: Sequence[float]) -> Finding | None:
    """`weights` are the factors of the mean losses that one update added up."""
    if len(weights) < 2 or any(weight != 1 for weight in weights):
        return None
    return Finding(
        "unscaled-accumulation",
        f"The gradients of {len(weights)} mean losses were added up, none of them scaled down.",
        unless="the learning rate and any clipping limit were chosen for the sum",
    )
