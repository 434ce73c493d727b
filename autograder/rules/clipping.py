"""The rule on when gradients are clipped."""

from collections import Counter

from autograder.probes.clipping import Clip
from autograder.rules import Finding


def clip_misplaced(calls: Counter[Clip]) -> Finding | None:
    """`calls` are those of one line. A batch that gives no gradient now and then is no mistake."""
    total = calls.total()
    idle = calls[Clip.EMPTY] + calls[Clip.SPENT]
    if idle == total >= 2:
        found = max(Clip.EMPTY, Clip.SPENT, key=calls.__getitem__)
    else:
        found = max(Clip.SCALED, Clip.PARTIAL, Clip.EXHAUSTED, key=calls.__getitem__)
    if (idle < total and calls[found] < max(2, total / 3)) or total < 2:
        return None
    return Finding("clip-misplaced", f"In {calls[found]} of {total} calls, clipping found {found.value}.")
