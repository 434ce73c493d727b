"""Lesson 25: whole scripts to repair. Each is held to its docstring, by what it does."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from autograder.grading.compare import Suspect, close, expect_close, expect_floats
from autograder.grading.exercise import Criterion, Exercise, Failure, Trial, Undecided, criterion, forbid
from autograder.grading.problems import (
    Batch,
    FixedDropout,
    Loader,
    Problem,
    classifier,
    image_classifier,
    join,
    make_problem,
    uneven_sizes,
)
from autograder.grading.updates import Run, expect_one_step_each, expect_training_mode
from autograder.probes.graph import LiveGraphs
from autograder.probes.loop import Event, Forward, flat_weights, only, watch_loop
from autograder.rules.gradients import missing_zero_grad, step_without_gradients
from autograder.rules.graphs import unused_graph
from autograder.rules.modes import eval_in_train_mode, train_in_eval_mode

LESSON = "25_bug_hunt"


class SquaredError(nn.Module):
    def __init__(self, *, broadcast: bool = False) -> None:
        super().__init__()
        self.broadcast = broadcast

    def forward(self, out: Tensor, y: Tensor) -> Tensor:
        return ((out if self.broadcast else out.squeeze(1)) - y).square().mean()


class SoftmaxTwice(nn.Module):
    def forward(self, out: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(out.softmax(1), y)


class NllOfProbabilities(nn.Module):
    def forward(self, out: Tensor, y: Tensor) -> Tensor:
        return nn.functional.nll_loss(out.softmax(1), y)


WRONG_LOSSES = {
    "softmax-before-cross-entropy": (SoftmaxTwice(), "cross-entropy on probabilities"),
    "nll-without-log": (NllOfProbabilities(), "`nll_loss` on probabilities"),
    "loss-broadcast": (SquaredError(broadcast=True), "every output against every target"),
}


# repair_classifier and repair_regressor


@dataclass(frozen=True)
class Fit:
    run: Run
    validation: list[Batch]
    epochs: int
    rates: list[float]
    """The learning rate that each epoch should have, and then the one to leave behind."""

    @property
    def evaluations(self) -> list[Forward]:
        """The passes over anything but a training batch."""
        passes = only(Forward, self.run.events)
        return [f for f in passes if not any(torch.equal(f.inputs, x) for x, _ in self.run.batches)]

    def outputs(self) -> Iterator[list[Batch]]:
        """For each epoch, the validation outputs and targets at the weights that the answer reached."""
        twin, each = self.run.problem.twin, len(self.run.updates) // self.epochs
        for update in self.run.updates[each - 1 :: each]:
            nn.utils.vector_to_parameters(update.step.after.clone(), twin.parameters())
            with torch.no_grad():
                outputs = [(twin.eval()(x), y) for x, y in self.validation]
            yield outputs


def _fit(trial: Trial, problem: Problem, epochs: int, *, scheduled: bool) -> Fit:
    model, optimizer = problem.model.eval(), problem.optimizer
    training, validation = problem.batches(uneven_sizes(trial, 3)), problem.batches(uneven_sizes(trial, 4))
    decay, start = trial.rng.uniform(0.6, 0.8), flat_weights(model)
    rates = [optimizer.param_groups[0]["lr"] * decay**epoch for epoch in range(epochs + 1)]
    scheduler = [torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)] if scheduled else []
    with watch_loop(model, optimizer) as events:
        returned = trial.answer(model, Loader(training), Loader(validation), optimizer, *scheduler, epochs)
    return Fit(Run(problem, start, training * epochs, events, returned), validation, epochs, rates)


def _one_output(trial: Trial, optimizer: Any) -> Problem:
    features, width = trial.rng.randint(4, 8), trial.rng.randint(8, 14)
    model = nn.Sequential(nn.Linear(features, width), nn.Tanh(), FixedDropout(), nn.Linear(width, 1))

    def draw(size: int) -> Batch:
        x = torch.randn(size, features)
        return x, 2 * x[:, 0] + 1

    return make_problem(trial, "a regression model", model, SquaredError(), optimizer, draw)


def classifier_fits(trial: Trial) -> list[Fit]:
    problems = classifier(trial, batchnorm=False), image_classifier(trial, batchnorm=False)
    return [
        _fit(trial, replace(problem, criterion=nn.CrossEntropyLoss()), epochs, scheduled=False)
        for problem, epochs in zip(problems, (3, 2), strict=True)
    ]


def regressor_fits(trial: Trial) -> list[Fit]:
    optimizers = partial(torch.optim.SGD, lr=0.05, momentum=0.9), partial(torch.optim.Adam, lr=0.02)
    return [
        _fit(trial, _one_output(trial, optimizer), epochs, scheduled=True)
        for optimizer, epochs in zip(optimizers, (3, 2), strict=True)
    ]


def _updates_once_a_batch(fits: Any, trial: Trial) -> None:
    for fit in trial.shared(fits):
        expect_one_step_each(fit.run)


def _trains_in_training_mode(fits: Any, trial: Trial) -> None:
    for fit in trial.shared(fits):
        expect_training_mode(fit.run)


def _follows_its_loss(fits: Any, mistakes: tuple[str, ...], trial: Trial) -> None:
    """Each update is judged in the mode that it ran in, so that each repair earns its own point."""
    for fit in trial.shared(fits):
        run = fit.run
        forbid(step_without_gradients(run.events))
        trained = [forward for forward in only(Forward, run.events) if forward.backpropagated]
        modes = [not forward.evaluating for forward in trained]
        modes = modes if len(modes) == len(run.batches) else [True] * len(run.batches)
        for update, batch, training in zip(run.updates, run.batches, modes, strict=True):
            got, weights = update.step.gradient, update.step.before
            expected = run.problem.reference(weights, batch, training=training)[1]
            if close(got, expected):
                continue
            if update.number > 1:
                forbid(missing_zero_grad(run.events))
            what = f"The gradient at update {update.number}"
            suspects: list[Suspect] = [
                ("gradient-scaled", expected * len(batch[0]), f"{what} is that of a sum, not a mean.")
            ]
            for mistake in mistakes:
                faulty, cause = WRONG_LOSSES[mistake]
                wrong = replace(run.problem, criterion=faulty).reference(weights, batch, training=training)
                suspects.append((mistake, wrong[1], f"{what} is that of {cause}."))
            expect_close(got, expected, what, suspects)


def _evaluations(fit: Fit) -> list[Forward]:
    if not fit.evaluations:
        raise Undecided("This needs a pass over the validation data first.")
    return fit.evaluations


def _validates_in_eval_mode(fits: Any, trial: Trial) -> None:
    for fit in trial.shared(fits):
        forbid(eval_in_train_mode(_evaluations(fit)))


def _validates_without_graph(fits: Any, trial: Trial) -> None:
    for fit in trial.shared(fits):
        forbid(unused_graph(_evaluations(fit)))


def _expect_scores(fit: Fit, score: Any, faulty: nn.Module | None = None) -> None:
    returned = expect_floats(fit.run.returned, fit.epochs)
    if any(forward.training for forward in fit.evaluations):
        raise Undecided("This needs validation in evaluation mode first.")
    epochs = list(fit.outputs())

    def per_sample(measure: Any) -> Tensor:
        sums = [sum(float(measure(out, y)) * len(y) for out, y in outputs) for outputs in epochs]
        return torch.tensor(sums) / len(join(fit.validation)[1])

    means = torch.tensor(
        [sum(float(score(*batch)) for batch in outputs) / len(outputs) for outputs in epochs]
    )
    suspects: list[Suspect] = [("mean-of-means", means, "Each batch counted the same, whatever its size.")]
    if faulty is not None:
        suspects.append(
            ("loss-broadcast", per_sample(faulty), "In validation, each output met every target.")
        )
    expect_close(torch.tensor(returned), per_sample(score), "The list of results", suspects)


@criterion("it returns each epoch's validation accuracy", guard=True)
def returns_accuracies(trial: Trial) -> None:
    for fit in trial.shared(classifier_fits):
        _expect_scores(fit, lambda out, y: (out.argmax(1) == y).float().mean())


@criterion("each epoch's updates use that epoch's learning rate")
def rates_follow_epochs(trial: Trial) -> None:
    for fit in trial.shared(regressor_fits):
        each = len(fit.run.updates) // fit.epochs
        for index, update in enumerate(fit.run.updates):
            if not close(update.step.lr, due := fit.rates[index // each]):
                raise Failure(
                    "scheduler-misplaced",
                    f"Update {update.number}, in epoch {index // each + 1}, used a learning rate of "
                    f"{update.step.lr:.4f}. The schedule's value for that epoch is {due:.4f}.",
                )


@criterion("it returns each epoch's validation loss per sample")
def returns_validation_losses(trial: Trial) -> None:
    for fit in trial.shared(regressor_fits):
        _expect_scores(fit, SquaredError(), SquaredError(broadcast=True))


def _bound(demand: str, test: Callable[..., None], *arguments: Any, guard: bool = False) -> Criterion:
    """A criterion of a test that both scripts share."""
    return Criterion(demand, update_wrapper(partial(test, *arguments), test), guard)


ONE_UPDATE = "each training batch makes one update"
TRAINING_MODE = "every update is computed in training mode"
OWN_GRADIENT = "each update follows the gradient of the stated loss on its batch"
EVALUATION_MODE = "validation runs in evaluation mode"
NO_GRAPH = "validation builds no graph"

REPAIR_CLASSIFIER = Exercise(
    "repair_classifier",
    LESSON,
    ("repair_classifier(model, train_loader, val_loader, optimizer, epochs)",),
    (
        _bound(ONE_UPDATE, _updates_once_a_batch, classifier_fits, guard=True),
        _bound(
            OWN_GRADIENT,
            _follows_its_loss,
            classifier_fits,
            ("softmax-before-cross-entropy", "nll-without-log"),
        ),
        _bound(TRAINING_MODE, _trains_in_training_mode, classifier_fits),
        _bound(EVALUATION_MODE, _validates_in_eval_mode, classifier_fits, guard=True),
        _bound(NO_GRAPH, _validates_without_graph, classifier_fits, guard=True),
        returns_accuracies,
    ),
    hints=(
        "Report A has a floor under its loss, and two passes that agree. Those are two mistakes.",
        "Ask what `cross_entropy` expects to be given. Then follow the model's mode into the second epoch.",
    ),
)

REPAIR_REGRESSOR = Exercise(
    "repair_regressor",
    LESSON,
    ("repair_regressor(model, train_loader, val_loader, optimizer, scheduler, epochs)",),
    (
        _bound(ONE_UPDATE, _updates_once_a_batch, regressor_fits, guard=True),
        _bound(TRAINING_MODE, _trains_in_training_mode, regressor_fits, guard=True),
        _bound(OWN_GRADIENT, _follows_its_loss, regressor_fits, ("loss-broadcast",)),
        rates_follow_epochs,
        _bound(EVALUATION_MODE, _validates_in_eval_mode, regressor_fits),
        _bound(NO_GRAPH, _validates_without_graph, regressor_fits, guard=True),
        returns_validation_losses,
    ),
    hints=(
        "Report C has three symptoms: where the loss settles, how the rate falls, "
        "and two validation losses that differ.",
        "Print the shape of what is squared, in both places. Count the scheduler's steps in one epoch. "
        "Print `model.training` during validation.",
    ),
    points=5,
)


# repair_fine_tuning

TOLERANCE = 1e-3  # on the distance moved, over a dozen updates with momentum


@dataclass(frozen=True)
class Tuning:
    twin: nn.Sequential
    """The model with its new head, as it began."""
    batches: list[Batch]
    lr: float
    max_norm: float
    epochs: int
    moved: Tensor
    events: list[Event]
    graphs_kept: int
    returned: Any

    def replay(self, *, clips: bool = True, clears: bool = True) -> tuple[Tensor, Tensor]:
        """How far the weights should move, and each batch's loss, with a row for each epoch."""
        model, losses = copy.deepcopy(self.twin).train(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr, momentum=0.9)
        for x, y in self.batches * self.epochs:
            if clears:
                optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), self.max_norm)
            optimizer.step()
            losses.append(loss.item())
        return flat_weights(model) - flat_weights(self.twin), torch.tensor(losses).view(self.epochs, -1)


def _count_graphs(graphs: LiveGraphs, alive: list[int], layer: nn.Module, args: Any, out: Tensor) -> None:
    alive.append(graphs.count)
    graphs.mark(out)


def tunings(trial: Trial) -> list[Tuning]:
    done = []
    for epochs, limit in ((2, 0.2), (1, 0.6)):
        problem = classifier(trial, batchnorm=False)
        model: Any = problem.model.eval()
        head = nn.Linear(model[-1].in_features, model[-1].out_features + 1).to(trial.device)
        whole = nn.Sequential(*model[:-1], head)
        twin, batches = copy.deepcopy(whole), problem.batches(uneven_sizes(trial, 6))
        lr, max_norm = trial.rng.uniform(0.05, 0.1), limit * trial.rng.uniform(0.8, 1.2)
        alive: list[int] = []
        counting = partial(_count_graphs, LiveGraphs(), alive)
        with watch_loop(whole) as events, head.register_forward_hook(counting):
            returned = trial.answer(model, head, Loader(batches), lr, max_norm, epochs)
        if model[-1] is not head:
            raise Failure("head-not-replaced", "Afterwards, the model's last layer is not `head`.")
        moved = flat_weights(whole) - flat_weights(twin)
        done.append(Tuning(twin, batches, lr, max_norm, epochs, moved, events, max([0, *alive]), returned))
    return done


def _unmoved(tuning: Tuning) -> list[str]:
    named = dict(tuning.twin.named_parameters())
    parts = tuning.moved.split([parameter.numel() for parameter in named.values()])
    return [name for name, part in zip(named, parts, strict=True) if not part.any()]


@criterion("every parameter of the model is trained")
def everything_moves(trial: Trial) -> None:
    for tuning in trial.shared(tunings):
        if not tuning.moved.any():
            raise Failure(None, "No weight changed.")
        if names := _unmoved(tuning):
            raise Failure("untrained-parameters", f"`{names[0]}` is exactly as it began, while others moved.")


@criterion("the weights end where clipped updates in training mode take them")
def updates_are_clipped(trial: Trial) -> None:
    for tuning in trial.shared(tunings):
        if _unmoved(tuning):
            raise Undecided("This needs every parameter to be trained first.")
        forbid(train_in_eval_mode(tuning.events))

        def suspects(tuning: Tuning = tuning) -> Iterator[Suspect]:
            yield (
                "clip-misplaced",
                tuning.replay(clips=False)[0],
                "The weights are those of a run without clipping.",
            )
            for clips in (True, False):
                stale = tuning.replay(clips=clips, clears=False)[0]
                yield "missing-zero-grad", stale, "The weights are those of a run that never clears `.grad`."

        expect_close(tuning.moved, tuning.replay()[0], "The weights' change", suspects(), TOLERANCE)


@criterion("the graphs of finished batches do not pile up")
def graphs_are_let_go(trial: Trial) -> None:
    for tuning in trial.shared(tunings):
        if not any(forward.backpropagated for forward in only(Forward, tuning.events)):
            raise Undecided("This needs a forward and a backward pass first.")
        if tuning.graphs_kept > 2:
            raise Failure(
                "graph-retained", f"The graphs of {tuning.graphs_kept} earlier batches were alive at once."
            )


@criterion("it returns each epoch's training loss per sample")
def returns_training_losses(trial: Trial) -> None:
    for tuning in trial.shared(tunings):
        returned, (moved, losses) = expect_floats(tuning.returned, tuning.epochs), tuning.replay()
        if not close(tuning.moved, moved, TOLERANCE):
            raise Undecided("This needs the right updates first.")
        sizes = torch.tensor([float(len(x)) for x, _ in tuning.batches])
        suspect = "mean-of-means", losses.mean(1), "Each batch counted the same, whatever its size."
        expect_close(torch.tensor(returned), losses @ sizes / sizes.sum(), "The list of losses", [suspect])


REPAIR_FINE_TUNING = Exercise(
    "repair_fine_tuning",
    LESSON,
    ("repair_fine_tuning(model, head, loader, lr, max_norm, epochs)",),
    (everything_moves, updates_are_clipped, graphs_are_let_go, returns_training_losses),
    hints=(
        "Report D shows two mistakes. A third changes no number, and shows in none of the four panels.",
        "Which tensors does the optimizer hold? What has already happened when the gradient is clipped? "
        "What is `total.grad_fn` at the end of an epoch?",
    ),
    points=5,
)

EXERCISES = (REPAIR_CLASSIFIER, REPAIR_REGRESSOR, REPAIR_FINE_TUNING)
