"""The limits on one submission."""

import math
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Limits:
    seconds: float = 300
    """For the whole notebook."""
    cell_seconds: float = 30
    """For each cell. A check has its exercise's own limit."""
    memory_mb: float = 4096
    """On top of what Python and torch take to start."""
    output_kb: float = 10
    """Of each cell's printed text, this much is kept."""
    file_mb: float = 100
    """For each file that the notebook writes."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (math.isfinite(value) and value > 0):
                raise ValueError(f"The limit {field.name} must be a positive number, not {value}.")
