"""What the exercises on micro-batches share: one graph at a time, and the wrong ways to weight them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autograder.grading.compare import Suspect
from autograder.grading.exercise import Failure, Undecided, forbid
from autograder.grading.problems import Batch, Problem
from autograder.probes.loop import Event, Forward, only
from autograder.rules.graphs import graphs_pile_up


def mix(gradients: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([g * weight for g, weight in zip(gradients, weights, strict=True)]).sum(dim=0)


def weighting_suspects(
    problem: Problem, weights: Tensor, micro_batches: Sequence[Batch]
) -> Iterator[Suspect]:
    """The usual wrong ways to combine the gradients of these micro-batches."""
    gradients = [problem.reference(weights, batch)[1].nan_to_num() for batch in micro_batches]
    sizes, count = [len(x) for x, _ in micro_batches], len(micro_batches)
    listed = ", ".join(map(str, sizes))
    size = (
        f"points the right way but is {count:.2f} times too large" if len(set(sizes)) == 1 else "is too large"
    )
    yield (
        "unscaled-accumulation",
        mix(gradients, [1] * count),
        f"Your gradient {size}: it is the sum of the gradients of {count} mean losses.",
    )
    yield (
        "unweighted-micro-batches",
        mix(gradients, [1 / count] * count),
        f"With micro-batches of {listed} samples, your gradient gives each the same weight, 1/{count}.",
    )
    for share in (1, 1 / count, sizes[-1] / sum(sizes)):
        yield (
            "accumulation-cleared",
            gradients[-1] * share,
            f"Of {count} micro-batches, only the last shows in `.grad`.",
        )


def expect_one_graph_at_a_time(events: Sequence[Event], micro_batches: Sequence[Batch]) -> None:
    passes, largest = only(Forward, events), max(len(x) for x, _ in micro_batches)
    if not any(forward.backpropagated for forward in passes):
        raise Undecided("This needs a forward and a backward pass first.")
    if (most := max(len(forward.inputs) for forward in passes)) > largest:
        raise Failure(
            "micro-batches-joined",
            f"One forward pass got {most} samples. The largest micro-batch has {largest}.",
        )
    forbid(graphs_pile_up(events))
