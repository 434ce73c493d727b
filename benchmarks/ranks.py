"""Times the rank launcher with each start method: python benchmarks/ranks.py [LAUNCHES]

Targets, on two cores: 0.5 s for a launch after the first; 15 s to report ranks that disagree;
200 launches in a row without a failure. Each launch builds a DDP model and takes one step.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from torch import nn

from autograder.ranks import RanksDisagree, launch, stop_ranks


def one_step() -> list[float]:
    layer = nn.Linear(8, 1)
    model = nn.parallel.DistributedDataParallel(layer)
    model(torch.randn(4, 8)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return layer.weight.flatten().tolist()


def agree() -> None:
    first, second = launch(one_step)
    if first != second:
        raise SystemExit("The ranks' weights differ after a DDP step.")


def disagree() -> None:
    try:
        launch(lambda: dist.get_rank() or dist.barrier())
    except RanksDisagree:
        return
    raise SystemExit("A barrier on one rank went unreported.")


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def idle_gigabytes() -> float:
    children = psutil.Process().children(recursive=True)
    if sys.platform == "linux":
        return sum(child.memory_full_info().pss for child in children) / 1e9
    return sum(child.memory_info().rss for child in children) / 1e9


def main() -> None:
    launches = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for method in ("fork", "spawn") if sys.platform == "linux" else ("spawn",):
        os.environ["TORCH_PATTERNS_START_METHOD"] = method
        first, warm = seconds(agree), [seconds(agree) for _ in range(launches)]
        print(
            f"{method:<6} first {first:.1f} s; {launches} more: median {statistics.median(warm):.3f} s, "
            f"slowest {max(warm):.3f} s; disagreement reported in {seconds(disagree):.3f} s; "
            f"two waiting ranks hold {idle_gigabytes():.2f} GB",
            flush=True,
        )
        stop_ranks()


if __name__ == "__main__":
    main()
