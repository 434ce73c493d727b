"""Mistakes with BatchNorm's running statistics, and with restoring modes."""

from autograder.mistakes import Mistake

LESSON = "07_batchnorm_contamination"

MISTAKES = (
    Mistake(
        "statistics-changed",
        "BatchNorm's running statistics change where they should not",
        explanation="The statistics are buffers, which each forward pass in training mode updates. "
        "Neither `no_grad` nor `requires_grad=False` protects them.",
        look="Which mode is each BatchNorm layer in when data passes through it?",
        remedy="Put the layers that must not learn in evaluation mode, after any `model.train()`.",
        lesson=LESSON,
        symptom="My model gets worse after a validation, or my frozen backbone changes",
    ),
    Mistake(
        "mode-not-restored",
        "The modes are not left as they were",
        explanation="Each submodule has its own `training` flag. `train()` and `eval()` overwrite all "
        "of them, also where a layer was set apart on purpose.",
        look="What do you remember before you switch the mode, and is it enough to undo the switch?",
        remedy="Note `module.training` for each of `model.modules()`, and set each one back.",
        lesson=LESSON,
        symptom="My frozen BatchNorm layers start to learn after a validation",
    ),
    Mistake(
        "stale-statistics",
        "The old statistics still count",
        explanation="BatchNorm moves its statistics only in training mode, and only part of the way "
        "from where they stand.",
        look="What is in the buffers when your first batch arrives, and does each layer update them?",
        remedy="Call `reset_running_stats()` on each BatchNorm layer, and run the data in training mode.",
        lesson=LESSON,
    ),
    Mistake(
        "moving-average",
        "The batches do not count equally in the statistics",
        explanation="With a numeric `momentum`, recent batches count most, and the starting value "
        "fades slowly.",
        look="What is each layer's `momentum` while your batches run?",
        remedy="Set `momentum = None` for the pass, which gives a plain average.",
        lesson=LESSON,
    ),
    Mistake(
        "momentum-not-restored",
        "A layer's momentum is left changed",
        explanation="Later training would update that layer's statistics at another rate. "
        "Layers need not share one momentum.",
        look="What is each layer's `momentum` after your function returns?",
        remedy="Note each layer's momentum, and set it back.",
        lesson=LESSON,
    ),
)
