"""Mistakes in clipping gradients and in scheduling the learning rate."""

from autograder.mistakes import Mistake

LESSON = "24_clipping_and_schedules"

MISTAKES = (
    Mistake(
        "clip-misplaced",
        "Clipping is missing, or happens at the wrong moment",
        explanation="Clipping rescales whatever is in `.grad` when it is called. It works only on "
        "the finished, true gradient, before the optimizer has read it.",
        look="Is there a line that clips, and what is in `.grad` when it runs?",
        remedy="Clip after the last `backward()` and any `unscale_()`, directly before `step()`.",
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
)
