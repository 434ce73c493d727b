"""Mistakes in scaling a float16 loss."""

from autograder.mistakes import Mistake

LESSON = "14_fp16_scaling"

MISTAKES = (
    Mistake(
        "fp16-without-scaler",
        "A float16 backward pass runs on an unscaled loss",
        explanation="float16 rounds anything below about 3e-8 to zero. Small gradients are lost "
        "on their way back through the model, unless the loss is made larger first.",
        look="Which tensor is `backward()` called on, and what was it multiplied by?",
        remedy="Call `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()`.",
        lesson=LESSON,
        symptom="My model learns in float32 and stalls in float16",
        raises=r"Attempted \w+ but _scale is None",
    ),
    Mistake(
        "gradients-left-scaled",
        "The gradients still carry the loss scale",
        explanation="Whatever multiplies the loss multiplies every gradient, and stays in `.grad`.",
        look="What takes the scale out of `.grad` again?",
        remedy="Divide each `.grad` by the scale, in place, after the backward pass.",
        lesson=LESSON,
    ),
    Mistake(
        "overflow-misjudged",
        "The test for overflow gives the wrong answer",
        explanation="An overflow in the backward pass leaves the loss finite. "
        "It may show in a single element of one gradient, as infinity or as NaN.",
        look="Which tensors do you test, and for which values?",
        remedy="Test every gradient with `isfinite().all()`.",
        lesson=LESSON,
    ),
    Mistake(
        "scaler-bypassed",
        "The update does not go through the given scaler",
        explanation="The scaler takes its scale out of the gradients, skips an update that overflowed, "
        "and remembers a scale that works. The optimizer alone, or a new scaler, does not.",
        look="Who calls the optimizer's `step()`, and is that the scaler you were given?",
        remedy="Make one scaler for the whole run, and step with `scaler.step(optimizer)`.",
        lesson=LESSON,
        symptom="My weights become NaN in float16",
    ),
    Mistake(
        "missing-scaler-update",
        "The scaler is not updated",
        explanation="The scaler adjusts its scale, and gets ready for the next step, only when told to.",
        look="What does the scaler hear from you after its `step()`, skipped or not?",
        remedy="Call `scaler.update()` after each `scaler.step(optimizer)`.",
        lesson=LESSON,
    ),
    Mistake(
        "scaler-out-of-order",
        "The scaler's methods are called in the wrong order",
        explanation="One update has one scale. It can be taken out of `.grad` only once, "
        "when the gradient is complete, and can change only after the step.",
        look="List your calls of the scaler for one update. Which of them stand in a loop?",
        remedy="Call `scale` for each backward pass, then `unscale_`, `step` and `update` once each.",
        lesson=LESSON,
        symptom="I get 'unscale_() has already been called on this optimizer'",
        raises=r"has already been called (on this optimizer )?since the last update"
        r"|is being called after step|No inf checks were recorded prior to update",
    ),
)
