"""Mistakes in the order and the parts of a training step."""

from autograder.mistakes import Mistake

LESSON = "01_training_step"

MISTAKES = (
    Mistake(
        "step-without-gradients",
        "The optimizer steps with no gradients",
        explanation="`step()` computes no gradients. It reads `.grad`, and skips what is `None` in silence.",
        look="Follow `.grad` line by line: what fills it, what empties it, and what does `step()` find?",
        remedy="Call `backward()` before `step()`, and never clear the gradients between the two.",
        lesson=LESSON,
        symptom="My loss does not move at all",
    ),
    Mistake(
        "missing-step",
        "The weights are never updated",
        explanation="`backward()` only fills `.grad`. The weights change when something applies it.",
        look="Find the line that should change the weights, and check that it is a call that runs.",
        remedy="Call `optimizer.step()` after `backward()`.",
        lesson=LESSON,
        symptom="My loss does not move at all",
    ),
    Mistake(
        "optimizer-bypassed",
        "The update does not use the given optimizer and its state",
        explanation="An optimizer carries settings and state, such as momentum, from step to step. "
        "A new optimizer or a manual update has neither.",
        look="Look for a second optimizer, or for code that writes to the parameters or its state.",
        remedy="Build the optimizer once, and change the weights only through its `step()`.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-update-count",
        "The number of updates is wrong",
        explanation="Each `step()` moves the weights and advances the optimizer's state once.",
        look="Check which loop and which condition `step()` stands in.",
        remedy="Step once for each batch, or once for each window of micro-batches.",
        lesson=LESSON,
    ),
    Mistake(
        "gradient-scaled",
        "The gradient is off by a constant factor",
        explanation="Whatever multiplies the loss multiplies its gradient, and so does a repeated "
        "`backward()`. The criterion already returns the batch's mean.",
        look="Look at what happens to the loss between the criterion and `backward()`.",
        remedy="Back-propagate the criterion's value once, as it is.",
        lesson=LESSON,
    ),
    Mistake(
        "extra-forward",
        "The model runs more than once on a batch",
        explanation="In training mode each forward pass moves BatchNorm's running statistics, "
        "even under `no_grad`, and costs as much as the first.",
        look="Count the calls of `model`.",
        remedy="Run the model once, and report the loss that you back-propagate.",
        lesson=LESSON,
    ),
    Mistake(
        "loss-after-update",
        "The reported loss is measured after the update",
        explanation="The weights have just been fitted to this batch, so its loss now flatters them.",
        look="Which weights produced the value that you return?",
        remedy="Report the loss that you back-propagated.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-sign",
        "The update goes uphill",
        explanation="The gradient points to where the loss rises fastest.",
        look="Check the sign of the update, and of the loss.",
        remedy="Subtract the learning rate times the gradient.",
        lesson=LESSON,
        symptom="My loss rises from the first step",
    ),
    Mistake(
        "update-not-in-place",
        "The update never reaches the parameter",
        explanation="`a = a - b` makes a new tensor and points a local name at it. "
        "The model still holds the old one.",
        look="Does your line change the tensor, or only what the name refers to?",
        remedy="Change the parameter in place, under `torch.no_grad()`.",
        lesson=LESSON,
    ),
    Mistake(
        "update-tracked",
        "Autograd is recording the update",
        explanation="Autograd refuses in-place changes to a parameter while it records operations.",
        look="An update is no part of the function that you differentiate. Does autograd know that?",
        remedy="Change parameters under `torch.no_grad()`.",
        lesson=LESSON,
        raises=r"leaf Variable that requires grad is being used in an in-place",
    ),
    Mistake(
        "missing-gradient-unhandled",
        "A parameter without a gradient is not skipped",
        explanation="`.grad` is `None` for a frozen parameter, and for one that the loss did not use.",
        look="What does your loop do when `.grad` is `None`?",
        remedy="Skip parameters whose `.grad` is `None`.",
        lesson=LESSON,
    ),
    Mistake(
        "blocking-transfer",
        "A batch is not moved with a non-blocking transfer",
        explanation="A plain transfer makes Python wait until the GPU has the data. "
        "A non-blocking one from pinned memory lets it queue the next work meanwhile.",
        look="Look at how both the inputs and the targets get to the device.",
        remedy="Move each tensor with `.to(device, non_blocking=True)`.",
        lesson=LESSON,
    ),
)
