"""Mistakes in clearing gradients."""

from autograder.mistakes import Mistake

LESSON = "02_zero_grad"

MISTAKES = (
    Mistake(
        "missing-zero-grad",
        "Old gradients are still in .grad",
        explanation="`backward()` adds to `.grad` and `step()` leaves it as it is, so each update "
        "also repeats the earlier ones.",
        look="What empties `.grad` between one update and the next backward pass?",
        remedy="Call `optimizer.zero_grad()` once for each update, before `backward()` or after `step()`.",
        lesson=LESSON,
        symptom="My loss falls and then diverges",
    ),
    Mistake(
        "zeros-instead-of-none",
        "Gradients are filled with zeros, not set to None",
        explanation="An optimizer skips a parameter whose gradient is `None`. One whose gradient is "
        "zero still moves by momentum and weight decay, and keeps its memory.",
        look="Look at what `.grad` holds just after you clear it, and for an unused parameter at the step.",
        remedy="Use `zero_grad(set_to_none=True)`, which is the default.",
        lesson=LESSON,
        symptom="Weights that this batch did not use keep changing",
    ),
    Mistake(
        "wrong-batches-skipped",
        "The wrong batches are skipped",
        explanation="One update from a gradient with NaN or infinity in it spoils the weights for good. "
        "A finite loss does not rule such a gradient out.",
        look="What does your condition look at, and does the step run only when it should?",
        remedy="After `backward()`, step if every gradient is finite, and only then.",
        lesson=LESSON,
        symptom="My weights turn to NaN although I skip batches with a NaN loss",
    ),
)
