"""Mistakes in averaging a loss over an epoch."""

from autograder.mistakes import Mistake

LESSON = "09_running_loss"

MISTAKES = (
    Mistake(
        "mean-of-means",
        "Batch means are averaged as if the batches were equal",
        explanation="A short batch then counts as much as a full one, and the result changes with "
        "the batch size.",
        look="Does each batch's loss count in proportion to its number of samples?",
        remedy="Add up each loss times its batch's size, and divide by the number of samples.",
        lesson=LESSON,
        symptom="My validation loss changes with the batch size",
    ),
    Mistake(
        "wrong-denominator",
        "The total and its divisor do not match",
        explanation="A mean per sample is a sum over samples divided by their number. "
        "The criterion returns a batch's mean, not its sum.",
        look="What does your total add up, and what does your divisor count?",
        remedy="Add up each loss times its batch's size, and divide by the number of samples seen.",
        lesson=LESSON,
        symptom="My epoch loss is far from my batch losses",
    ),
    Mistake(
        "total-overwritten",
        "One batch stands for the whole epoch",
        explanation="The result depends on a single batch's loss, and the others are lost.",
        look="Check that the total is added to inside the loop, and returned after it.",
        remedy="Start the total before the loop, add to it with `+=`, and return after the loop.",
        lesson=LESSON,
    ),
    Mistake(
        "samples-miscounted",
        "The divisor counts other samples than the loop saw",
        explanation="A dataset's length is what a loader could give. `drop_last` and samplers make it "
        "give fewer samples, or more.",
        look="Where does your divisor come from, and does it know which batches really arrived?",
        remedy="Add up `len(x)` in the loop, and divide by that.",
        lesson=LESSON,
        symptom="My loss dropped when I added a sampler or drop_last",
    ),
)
