"""Mistakes in which parameters learn, and which stay as they are."""

from autograder.mistakes import Mistake

LESSON = "22_untrained_parameters"

MISTAKES = (
    Mistake(
        "untrained-parameters",
        "The optimizer does not hold some parameters that should learn",
        explanation="An optimizer updates only the tensors that it was handed. Any other parameter still "
        "gets a gradient from `backward()`, and nothing ever applies it.",
        look="Compare the layers that run with `model.named_parameters()`, and those with what the "
        "optimizer was given, at the moment when it was built.",
        remedy="Keep layers in `nn.ModuleList` or `nn.ModuleDict`, and build the optimizer after the last "
        "change to the model, or extend it with `add_param_group`.",
        lesson=LESSON,
        symptom="Some of my layers never change",
    ),
)
