"""Mistakes in clipping gradients and in scheduling the learning rate."""

from autograder.mistakes import Mistake

LESSON = "24_clipping_and_schedules"

MISTAKES = (
    Mistake(
        "clip-misplaced",
        "Clipping is missing, or does not get the finished gradient",
        explanation="Clipping rescales whatever is in `.grad` of the parameters that it is given, when it "
        "is called. It works only on the finished, true gradient, before the optimizer has read it.",
        look="Is there a line that clips? Each time that it runs, what is it given, and what is in `.grad`?",
        remedy="Clip a fresh `model.parameters()` after the last `backward()` and any `unscale_()`, "
        "directly before `step()`.",
        lesson=LESSON,
        symptom="Gradient clipping makes no difference",
    ),
    Mistake(
        "wrong-clipping",
        "The gradient is clipped by another rule",
        explanation="Clipping by norm treats all gradients as one vector. It keeps the direction, "
        "and leaves a vector alone that is short enough.",
        look="Check which function clips, which parameters it gets at once, and its limit.",
        remedy="Call `clip_grad_norm_(model.parameters(), max_norm)` once.",
        lesson=LESSON,
    ),
    Mistake(
        "scheduler-misplaced",
        "The schedule is out of step with the updates",
        explanation="A scheduler counts its own `step()` calls and nothing else, so it has to be "
        "stepped at the rate it was built for, after the update.",
        look="How often does `scheduler.step()` run, and on which side of `optimizer.step()`?",
        remedy="Step a per-batch schedule after each `optimizer.step()`, a per-epoch one after each epoch.",
        lesson=LESSON,
        symptom="My learning rate does not follow its schedule",
    ),
    Mistake(
        "wrong-schedule-length",
        "The schedule is built for another number of steps than it gets",
        explanation="A schedule that is too long ends the run at a high rate. A cosine that is too short "
        "reaches zero early, and rises again.",
        look="Count the calls of `optimizer.step()` in a small run, and compare that with your total.",
        remedy="Count updates: the epochs times the windows in an epoch, a short last one included.",
        lesson=LESSON,
        symptom="My learning rate never comes down, or rises again at the end",
    ),
    Mistake(
        "schedule-shifted",
        "The schedule is off by one step",
        explanation="A scheduler sets the rate for count 0 when it is built, and the first update uses that.",
        look="Print the rate before the first update, and at the end of the warm-up.",
        remedy="Count updates from 0, and do not step the scheduler before the first one.",
        lesson=LESSON,
    ),
    Mistake(
        "rate-as-factor",
        "A learning rate is returned where a factor is expected",
        explanation="`LambdaLR` multiplies the starting rate by what its function returns.",
        look="Does your function read the learning rate?",
        remedy="Return only the factor from the function that you give to `LambdaLR`.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-scheduler-argument",
        "The scheduler's step gets the wrong argument",
        explanation="`ReduceLROnPlateau` judges progress by the number that it is given. "
        "Any other scheduler reads an argument as the count to jump to.",
        look="For each kind of scheduler, what stands between the brackets of `step()`?",
        remedy="Give `ReduceLROnPlateau` the latest validation loss, and other schedulers nothing.",
        lesson=LESSON,
        symptom="My learning rate does not follow its schedule",
        raises=r"step\(\) missing 1 required positional argument: 'metrics'",
    ),
    Mistake(
        "wrong-norm-logged",
        "The reported norm is not that of the whole gradient before clipping",
        explanation="After clipping no norm exceeds the limit, so the spikes that you want to see are gone.",
        look="When is the norm measured, and what does the call that clips return?",
        remedy="Log the value that `clip_grad_norm_` returns.",
        lesson=LESSON,
    ),
    Mistake(
        "validation-misplaced",
        "Validation does not run once after each epoch",
        explanation="A validation describes the weights of its moment, and costs a pass over its data.",
        look="Check which loop and which condition the call stands in, and whether there is a second one.",
        remedy="Validate once after each epoch's last update, and keep the result in a variable.",
        lesson=LESSON,
    ),
)
