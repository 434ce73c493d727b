"""The rule on when gradients are clipped."""

from collections import Counter
from enum import Enum

from autograder.rules import Finding


class Clip(Enum):
    """What was in `.grad` when a clipping function ran."""

    READY = "the finished gradient"
    EMPTY = "no gradient, because it ran before `backward()`, after clearing, or on no parameters"
    EXHAUSTED = "no parameters, because the first call had used up the generator from `parameters()`"
    SPENT = "only a gradient that `step()` had already used"
    SCALED = "a gradient that still carried the scaler's factor"
    PARTIAL = "a partial sum, to which later micro-batches were added"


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
