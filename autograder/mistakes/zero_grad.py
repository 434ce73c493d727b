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
        look="Look at what `.grad` holds just after you clear it.",
        remedy="Use `zero_grad(set_to_none=True)`, which is the default.",
        lesson=LESSON,
        symptom="Weights that this batch did not use keep changing",
    ),
)
