"""Audits one rank's training or evaluation against what a single process would do with all ranks' data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from autograder.grading.compare import Suspect, close, describe_factor, expect_close, multiple
from autograder.grading.exercise import Failure, Undecided, forbid
from autograder.grading.problems import Batch, Problem, join
from autograder.grading.ranks import from_every_rank
from autograder.grading.updates import Run, Update, expect_one_step_each, expect_training_mode, wrong_updates
from autograder.probes.loop import Event, Forward, only
from autograder.rules.graphs import unused_graph
from autograder.rules.modes import eval_in_train_mode


@dataclass(frozen=True)
class Replica:
    run: Run
    shares: Sequence[Sequence[Batch]]
    """For each update, each rank's samples."""
    gradients: list[list[Tensor]]
    """For each rank, the gradient that each of its updates used."""


def compare_notes(
    problem: Problem, start: Tensor, shares: Sequence[Sequence[Batch]], events: Sequence[Event]
) -> Replica:
    """A collective: every rank calls it."""
    run = Run(problem, start, [join(share) for share in shares], events)
    return Replica(run, shares, from_every_rank([step.gradient.cpu() for step in run.steps]))


def _expect_agreement(replica: Replica, update: Update) -> None:
    rank, got = dist.get_rank(), update.step.gradient
    peers = [used[update.number - 1] for used in replica.gradients if len(used) >= update.number]
    if all(close(peer, got) for peer in peers) or not got.isfinite().all():
        return
    _, own = replica.run.reference(update.step.before, replica.shares[update.number - 1][rank])
    alone = f" That of rank {rank} comes from its own samples alone." if multiple(got, own) else ""
    raise Failure(
        "gradients-not-averaged", f"At update {update.number} the ranks used different gradients.{alone}"
    )


def _suspects(update: Update, micro_batches: int) -> Iterator[Suspect]:
    ranks, factor = dist.get_world_size(), multiple(update.step.gradient, update.gradient)
    if factor is None:
        return
    seen = f"At update {update.number} the gradient {describe_factor(factor)}"
    if micro_batches != ranks:  # otherwise the two causes cannot be told apart
        yield "ranks-summed", update.gradient * ranks, f"{seen}: it is the sum over {ranks} ranks."
        yield "averaged-twice", update.gradient / ranks, f"{seen}, with {ranks} ranks."
        yield "unscaled-accumulation", update.gradient * micro_batches, f"{seen}, with as many micro-batches."
    yield "gradient-scaled" if factor > 0 else "wrong-sign", update.step.gradient, f"{seen}."


def expect_updates_of_one_process(replica: Replica, micro_batches: Sequence[int] = ()) -> None:
    """`micro_batches` gives their number in each update, where there are several."""
    expect_one_step_each(replica.run)
    expect_training_mode(replica.run)
    for update in wrong_updates(replica.run):
        _expect_agreement(replica, update)
        count = micro_batches[update.number - 1] if micro_batches else 1
        what = f"With {replica.run.problem.name}, the gradient at update {update.number}"
        expect_close(update.step.gradient, update.gradient, what, _suspects(update, count))


def expect_plain_evaluation(events: Sequence[Event]) -> None:
    if not only(Forward, events):
        raise Undecided("This needs a forward pass first.")
    forbid(eval_in_train_mode(events), unused_graph(events))
