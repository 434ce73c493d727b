"""Mistakes in building one gradient from several micro-batches."""

from autograder.mistakes import Mistake

LESSON = "05_gradient_accumulation"

MISTAKES = (
    Mistake(
        "unscaled-accumulation",
        "Micro-batch means are added up",
        explanation="Each micro-batch's loss is already a mean. The sum of several means is "
        "several times the mean of the whole.",
        look="What does each loss count for when `backward()` is called on it?",
        remedy="Multiply each loss by its micro-batch's share of the samples before `backward()`.",
        lesson=LESSON,
        symptom="Training got worse when I turned on gradient accumulation",
    ),
    Mistake(
        "unweighted-micro-batches",
        "Unequal micro-batches count equally",
        explanation="A mean of means is the overall mean only when all groups have one size. "
        "Otherwise a sample in a small micro-batch counts for more than the others.",
        look="Does the weight of a loss depend on how many samples stand behind it?",
        remedy="Multiply each loss by its micro-batch's share of the samples.",
        lesson=LESSON,
        symptom="My results depend on the micro-batch size",
    ),
    Mistake(
        "padding-counted",
        "Padding is counted in the weights",
        explanation="With `ignore_index`, the loss is a mean over the real tokens alone. "
        "Rows and padded positions are not what was averaged.",
        look="What did the loss divide by, and what do you multiply by?",
        remedy="Weight each loss by its micro-batch's share of the tokens that are not padding.",
        lesson=LESSON,
        symptom="My results depend on the micro-batch size",
    ),
    Mistake(
        "accumulation-cleared",
        "Only the last micro-batch reaches the gradient",
        explanation="Accumulation is `backward()` adding to `.grad` again and again. It needs a "
        "backward pass for each micro-batch, and no clearing in between.",
        look="Check which loop `zero_grad()` and `backward()` stand in.",
        remedy="Call `backward()` for each micro-batch, and clear the gradients once for each window.",
        lesson=LESSON,
    ),
    Mistake(
        "micro-batches-joined",
        "The micro-batches run as one batch",
        explanation="The gradient is right, but the activations of all the samples are alive at once. "
        "That is the memory which accumulation is meant to save.",
        look="How many samples does one call of the model get?",
        remedy="Run the forward and backward pass on one micro-batch at a time.",
        lesson=LESSON,
    ),
    Mistake(
        "window-misaligned",
        "The optimizer steps in the middle of a window",
        explanation="`enumerate` counts from 0, and 0 is a multiple of every window size.",
        look="After which micro-batch is your condition true for the first time?",
        remedy="Step when the number of micro-batches seen so far is a multiple of the window size.",
        lesson=LESSON,
    ),
    Mistake(
        "last-window-dropped",
        "The short last window makes no update",
        explanation="When the batches do not fill the last window, a test for a full window never "
        "fires. Its gradient is lost, or leaks into the next epoch.",
        look="What happens to the micro-batches that remain when the loader ends?",
        remedy="Step after the last micro-batch too.",
        lesson=LESSON,
    ),
    Mistake(
        "short-window-misweighted",
        "The short last window is divided as if it were full",
        explanation="A window with fewer micro-batches has fewer samples to average over.",
        look="What do you divide by in the last window?",
        remedy="Divide by the number of samples that the window really holds.",
        lesson=LESSON,
    ),
    Mistake(
        "weights-changed",
        "The weights change where they should not",
        explanation="This code is only meant to measure. A change to the weights alters every later result.",
        look="Look for an optimizer step, or an in-place operation on a parameter.",
        remedy="Leave updates to the training step.",
    ),
    Mistake(
        "micro-batch-skipped",
        "A micro-batch with real tokens is left out",
        explanation="Each real token has the same share of the mean, however few its micro-batch has "
        "and wherever that stands in the list.",
        look="Which micro-batches does your condition pass over, and does the loop go on after one?",
        remedy="Skip only a micro-batch with no real token, and go on to the next.",
    ),
)
