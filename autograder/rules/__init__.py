"""Rules name a mistake from recorded events alone, with no reference run. One function per mistake."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    mistake: str
    evidence: str
    unless: str | None = None
    """What would make the code right, where the events cannot tell a mistake from an intention."""
