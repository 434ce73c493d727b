"""What every evaluation is held to: evaluation behaviour, no graph, and a model left as it was found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autograder.grading.exercise import Failure, Trial, Undecided, forbid
from autograder.grading.problems import Batch, Loader, Problem
from autograder.probes.loop import Event, Forward, only, watch_loop
from autograder.rules.graphs import unused_graph
from autograder.rules.modes import eval_in_train_mode


def expect_forward_pass(events: Sequence[Event]) -> list[Forward]:
    if passes := only(Forward, events):
        return passes
    raise Undecided("This needs a forward pass first.")


def expect_evaluation_mode(events: Sequence[Event]) -> None:
    """Every pass is an evaluation here, even one that the rule would take for training by its backward."""
    passes = [replace(forward, backpropagated=False) for forward in expect_forward_pass(events)]
    forbid(eval_in_train_mode(passes))


def expect_no_graph(events: Sequence[Event]) -> None:
    forbid(unused_graph(events))
    if any(forward.builds_graph for forward in expect_forward_pass(events)):
        raise Failure(
            "graph-retained", "Autograd recorded a forward pass, and a backward pass ran through it."
        )


def reference_outputs(problem: Problem, x: Tensor, events: Sequence[Event]) -> Tensor:
    """The model's outputs in evaluation mode, once the answer has used that mode too."""
    if any(forward.training for forward in only(Forward, events)):
        raise Undecided("This needs evaluation behaviour first.")
    with torch.no_grad():
        outputs: Tensor = problem.twin.eval()(x)
    return outputs


@dataclass(frozen=True)
class ModelState:
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    requires_grad: dict[str, bool]
    training: dict[str, bool]
    grad_enabled: bool

    @classmethod
    def of(cls, model: nn.Module) -> "ModelState":
        return cls(
            {name: weight.detach().clone() for name, weight in model.named_parameters()},
            {name: buffer.detach().clone() for name, buffer in model.named_buffers()},
            {name: weight.requires_grad for name, weight in model.named_parameters()},
            {name: module.training for name, module in model.named_modules()},
            torch.is_grad_enabled(),
        )


@dataclass(frozen=True)
class Pass:
    """One call of an answer over a loader."""

    problem: Problem
    batches: list[Batch]
    events: list[Event]
    returned: Any
    before: ModelState
    after: ModelState

    def outputs(self) -> list[Tensor]:
        return [reference_outputs(self.problem, x, self.events) for x, _ in self.batches]


def run_over(trial: Trial, problem: Problem, batches: list[Batch], *more: object, grad: bool = True) -> Pass:
    loader = Loader(batches)
    with torch.set_grad_enabled(grad), watch_loop(problem.model, problem.optimizer) as events:
        before, returned = ModelState.of(problem.model), trial.answer(problem.model, loader, *more)
        return Pass(problem, batches, events, returned, before, ModelState.of(problem.model))


def changed(before: dict[str, Tensor], after: dict[str, Tensor]) -> list[str]:
    """The names of the tensors that are no longer the same, bit for bit."""
    return [name for name, old in before.items() if name not in after or not torch.equal(old, after[name])]


def expect_same_weights(before: ModelState, after: ModelState) -> None:
    if names := changed(before.weights, after.weights):
        raise Failure("weights-changed", f"The parameter `{names[0]}` changed.")


def expect_same_buffers(before: ModelState, after: ModelState) -> None:
    if names := changed(before.buffers, after.buffers):
        raise Failure("statistics-changed", f"The buffer `{names[0]}` changed.")


def expect_same_modes(before: ModelState, after: ModelState) -> None:
    words = {True: "training", False: "evaluation"}
    for name, was in before.training.items():
        if after.training.get(name) != was:
            which = f"The submodule `{name}`" if name else "The model"
            raise Failure(
                "mode-not-restored", f"{which} came in {words[was]} mode, and left in {words[not was]} mode."
            )


def expect_same_autograd(before: ModelState, after: ModelState) -> None:
    for name, was in before.requires_grad.items():
        if after.requires_grad.get(name) != was:
            raise Failure(
                "requires-grad-changed", f"`requires_grad` of `{name}` was {was}, and is now {not was}."
            )
    if after.grad_enabled != before.grad_enabled:
        was_on, is_on = ("on", "off") if before.grad_enabled else ("off", "on")
        raise Failure("grad-mode-changed", f"Autograd was {was_on} before the call, and is {is_on} after it.")
