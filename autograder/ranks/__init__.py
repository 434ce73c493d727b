"""Runs a function on real `torch.distributed` ranks, from a notebook or a script. See docs/ranks.md."""

from autograder.ranks.errors import LaunchError, RankError, RanksDisagree, RanksTimedOut
from autograder.ranks.launcher import launch, stop_ranks
from autograder.ranks.worker import fence, rank_device

__all__ = [
    "LaunchError",
    "RankError",
    "RanksDisagree",
    "RanksTimedOut",
    "fence",
    "launch",
    "rank_device",
    "stop_ranks",
]
