"""Grades several notebooks at a time."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import psutil

from autograder import notebook_file
from autograder.runner.lane import Lane
from autograder.runner.paper import Paper, standard_paper
from autograder.runner.plan import recognise
from autograder.runner.reports import Report
from autograder.runner.submission import Settings, grade_notebook

T = TypeVar("T")
R = TypeVar("R")


def default_jobs(device: str) -> int:
    """One for each core, as far as memory allows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 16 if device == "cpu" else 2, int(psutil.virtual_memory().available / 1.5e9)))


def in_lanes(
    work: Callable[[Lane, T], R], items: Iterable[T], device: str, papers: Sequence[Paper], jobs: int | None
) -> Iterator[tuple[T, R]]:
    """Yield each item with its result, as they finish. Only a few are in hand at a time."""
    waiting = deque(items)
    jobs = max(1, min(jobs or default_jobs(device), len(waiting)))
    lanes, idle = [Lane(device, papers) for _ in range(jobs)], SimpleQueue[Lane]()
    for lane in lanes:
        idle.put(lane)

    def borrow_a_lane(item: T) -> tuple[T, R]:
        lane = idle.get()
        try:
            return item, work(lane, item)
        finally:
            idle.put(lane)

    running, pool = set[Future[tuple[T, R]]](), ThreadPoolExecutor(jobs)
    try:
        while waiting or running:
            while waiting and len(running) < 4 * jobs:
                running.add(pool.submit(borrow_a_lane, waiting.popleft()))
            done, running = wait(running, timeout=1, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for lane in lanes:
            lane.close()


def grade_files(paths: Sequence[Path], settings: Settings, jobs: int | None = None) -> list[Report]:
    def work(lane: Lane, index: int) -> Report:
        return grade_notebook(lane, paths[index], settings)

    papers = []
    with suppress(notebook_file.Unreadable):  # most batches are of one lesson, which is worth preloading
        papers.append(standard_paper(recognise(notebook_file.load(paths[0])).name))
    results = dict(in_lanes(work, range(len(paths)), settings.device, papers, jobs))
    return [results[index] for index in sorted(results)]
