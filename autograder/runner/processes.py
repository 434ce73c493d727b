"""Measuring and ending a tree of processes."""

from contextlib import suppress

import psutil


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_descendants(pid: int) -> None:
    for _ in range(50):  # again, since one may have started another meanwhile
        killed = False
        for process in _descendants(pid):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    killed = True
        if not killed:
            return


def private_bytes(pid: int) -> int:
    """The memory that a process and its descendants do not share with one another."""
    total = 0
    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *_descendants(pid)):
            with suppress(psutil.Error):
                total += process.memory_full_info().uss
    return total
