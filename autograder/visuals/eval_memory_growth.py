"""Figures for lesson 08."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib.axes import Axes

from autograder.probes.memory import LiveBytes
from autograder.visuals.charts import FOURTH, GUIDE, RIGHT, THIRD, WRONG, Chart, label, legend, panels

MB = 1e6


@dataclass
class MemoryLog:
    """Bytes above the level at the start. Call `record` after each batch."""

    device: torch.device
    probe: LiveBytes
    baseline: int
    live: list[int] = field(default_factory=list)
    allocator: list[int] = field(default_factory=list)
    """CUDA's own count; empty on a CPU."""

    def record(self) -> None:
        self.live.append(self.probe.now)
        if self.device.type == "cuda":
            self.allocator.append(torch.cuda.memory_allocated(self.device) - self.baseline)

    @property
    def peak(self) -> int:
        return self.probe.peak

    @property
    def growth(self) -> float:
        """Bytes per batch."""
        return (self.live[-1] - self.live[0]) / (len(self.live) - 1) if len(self.live) > 1 else 0.0


@contextmanager
def watch_memory(device: torch.device, budget_mb: float | None = None) -> Iterator[MemoryLog]:
    """Count the bytes of the tensors made in the block. Past the budget, raise `torch.OutOfMemoryError`."""
    baseline = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    with LiveBytes(None if budget_mb is None else int(budget_mb * MB)) as probe:
        yield MemoryLog(device, probe, baseline)


def _plot(axes: Axes, log: MemoryLog, name: str, style: dict[str, object]) -> None:
    batches = np.arange(1, len(log.live) + 1)
    axes.plot(batches, np.array(log.live) / MB, label=name, **style)  # type: ignore[arg-type]
    if log.allocator:
        axes.plot(batches, np.array(log.allocator) / MB, "k+", markersize=4, label="CUDA allocator")
    axes.locator_params(axis="x", integer=True)


def four_ways(logs: Mapping[str, MemoryLog]) -> Chart:
    figure, (whole, close_up) = panels(2, height=3.6)
    for (name, log), style in zip(logs.items(), (WRONG, FOURTH, THIRD, RIGHT), strict=True):
        _plot(whole, log, name, style)
        _plot(close_up, log, name, style)
    second = sorted(max(log.live) for log in logs.values())[-2]
    close_up.set_ylim(-0.05 * second / MB, 1.5 * second / MB)
    label(whole, "Live tensors after each batch", "batch", "memory (MB)")
    label(close_up, "The same, close up", "batch", "memory (MB)")
    legend(figure, columns=2)
    listed = "; ".join(f"{name}: {log.growth / 1000:.1f} kB" for name, log in logs.items())
    return Chart(figure, f"Growth per batch. {listed}.")


def against_budget(log: MemoryLog, budget_mb: float, batch_count: int) -> Chart:
    figure, (axes,) = panels()
    ran_out = len(log.live) < batch_count
    _plot(axes, log, "live tensors after each batch", {**(WRONG if ran_out else RIGHT), "marker": "."})
    axes.axhline(budget_mb, label="budget", **{**GUIDE, "color": "black"})
    if ran_out:
        axes.plot(
            len(log.live) + 1, budget_mb, "X", color=WRONG["color"], markersize=12, label="out of memory"
        )
    axes.set(xlim=(0, batch_count + 1), ylim=(-0.03 * budget_mb, 1.15 * budget_mb))
    label(axes, f"Evaluating within {budget_mb:g} MB", "batch", "memory (MB)")
    legend(figure)
    end = (
        f"Out of memory in batch {len(log.live) + 1} of {batch_count}."
        if ran_out
        else f"All {batch_count} batches ran."
    )
    return Chart(
        figure,
        f"{end} Memory grew by {log.growth / 1000:.1f} kB a batch, to a peak of {log.peak / MB:.2f} MB.",
    )
