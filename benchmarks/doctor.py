"""Measures what watching costs: python benchmarks/doctor.py [STEPS]

Targets: at most 1.10 times the time over 1,000 steps of about 10 ms, and memory that stays flat.
A plain and a watched process take turns, a few steps at a time, so that both meet the same machine.
"""

import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection

import psutil
import torch
from torch import nn

import autograder

TURN = 20
STEP_SECONDS = 0.010


def training(batch_size: int) -> Callable[[int], float]:
    """A loop with work for most of the watchers. It returns the seconds that its steps took."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1)) for _ in range(6)
    ]
    model = nn.Sequential(*blocks, nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    x, y = torch.randn(batch_size, 128), torch.randint(10, (batch_size,))

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            loss.item()
        return time.perf_counter() - start

    return run


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def take_turns(pipe: Connection, batch_size: int, watched: bool) -> None:
    training(batch_size)(TURN)  # torch's own first-use costs
    with autograder.watch(quiet=True) if watched else nullcontext():
        run = training(batch_size)
        pipe.send(None)
        while steps := pipe.recv():
            pipe.send(run(steps))


def seconds_of_both(batch_size: int, steps: int) -> list[float]:
    context, pipes, seconds = multiprocessing.get_context("spawn"), [], [0.0, 0.0]
    for watched in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=take_turns, args=(theirs, batch_size, watched), daemon=True).start()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    for done in range(0, steps, TURN):
        for index, pipe in enumerate(pipes):
            pipe.send(min(TURN, steps - done))
            seconds[index] += pipe.recv()
    for pipe in pipes:
        pipe.send(0)
    return seconds


def main() -> None:
    steps = int(sys.argv[1]) if sys.argv[1:] else 1000
    size = 256
    for _ in range(6):  # a step has a fixed cost too, so this takes a few rounds to settle
        size = max(16, round(size * STEP_SECONDS / (training(size)(40) / 40)))
    plain, slowed = seconds_of_both(size, steps)
    print(f"{steps} steps: {1000 * plain / steps:.2f} ms plain, {1000 * slowed / steps:.2f} ms watched")
    print(f"overhead: {slowed / plain:.3f} times")

    with autograder.watch(quiet=True) as report:
        run = training(16)
        for part in range(1, 5):
            run(steps)
            print(f"after {part * steps} watched steps: {resident_megabytes():.1f} MB resident")
    if report.faults or report.errors:
        raise SystemExit(str(report))


if __name__ == "__main__":
    main()
