"""Rules on what has to carry over from one epoch, or one run, to the next."""

from autograder.rules import Finding


def missing_set_epoch(epochs: int, orders: int) -> Finding | None:
    """A shuffling sampler served `epochs` epochs of training, in `orders` different orders."""
    if epochs < 2 or orders > 1:
        return None
    return Finding("missing-set-epoch", f"The DistributedSampler gave the same order in all {epochs} epochs.")


def resumed_without_optimizer(optimizer: str, state_before: bool, state_after: bool) -> Finding | None:
    """Judges the first update of weights that came from a file. Plain SGD has no state to lose."""
    if state_before or not state_after:
        return None
    return Finding(
        "checkpoint-without-optimizer",
        f"Training went on from loaded weights, and the {optimizer} optimizer began with no state.",
        unless="this is a new run from pretrained weights, and not a resumed one",
    )
