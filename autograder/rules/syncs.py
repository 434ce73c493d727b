"""Rules on how often the host waits for the device."""

from collections.abc import Sequence

from autograder.probes.syncs import Sync
from autograder.rules import Finding

FEWEST_STEPS = 4
"""In a shorter run, a line that reports at the start and the end would look like one in every step."""
MOST_STEPS = 0.9
SHOWN_LINES = 4


def by_line(syncs: Sequence[Sync]) -> list[list[Sync]]:
    """The syncs of each line, the busiest line first."""
    lines: dict[tuple[str, int], list[Sync]] = {}
    for sync in syncs:
        lines.setdefault((sync.file, sync.line), []).append(sync)
    return sorted(lines.values(), key=len, reverse=True)


def counted(syncs: Sequence[Sync]) -> str:
    return "1 host sync" if len(syncs) == 1 else f"{len(syncs)} host syncs"


def list_lines(lines: Sequence[Sequence[Sync]]) -> str:
    """A row of text for each line: how often it waited, why, and where it is."""
    rows = [
        f"{len(line)} from {' and '.join(dict.fromkeys(sync.how for sync in line))}, at {line[0].place}"
        for line in lines
    ]
    more = [f"and {len(rows) - SHOWN_LINES} more"] if len(rows) > SHOWN_LINES else []
    return "\n".join(rows[:SHOWN_LINES] + more)


def lines_in_every_step(syncs: Sequence[Sync], steps: int) -> list[list[Sync]]:
    """The lines that wait in nearly every step. Logging now and then, or a validation pass, does not."""
    if steps < FEWEST_STEPS:
        return []
    return [line for line in by_line(syncs) if len({sync.step for sync in line}) >= MOST_STEPS * steps]


def sync_every_step(syncs: Sequence[Sync], steps: int) -> Finding | None:
    if not (lines := lines_in_every_step(syncs, steps)):
        return None
    return Finding("sync-every-step", f"{steps} steps made {counted(syncs)}:\n{list_lines(lines)}")
