"""The seed of the hidden tests, and the points for a score. Needs no torch."""

import hashlib
import os


def hidden_seed(text: str | None = None) -> int:
    """The seed for `text`, or for TORCH_PATTERNS_SEED. Either may be a number or any words."""
    text = (os.environ.get("TORCH_PATTERNS_SEED", "") if text is None else text).strip() or "hidden tests"
    if text.isascii() and text.isdigit() and len(text) < 100:
        return int(text)
    return int.from_bytes(hashlib.sha256(text.encode("utf-8", "replace")).digest()[:8])


def points_for(score: float, points: float) -> float:
    return float(points) if score == 1 else min(round(float(score * points), 2), float(points))


def without_seed(text: str, seed: int) -> str:
    """For text that goes to a student. A short seed is left, since its digits also occur by chance."""
    return text.replace(str(seed), "[hidden]") if seed > 99_999 else text
