"""Mistakes in which parameters learn, and which stay as they are."""

from autograder.mistakes import Mistake

LESSON = "22_untrained_parameters"

MISTAKES = (
    Mistake(
        "untrained-parameters",
        "Some tensors that should learn are out of the optimizer's reach",
        explanation="A module lists only the `nn.Parameter`s and modules that are assigned to it, and an "
        "optimizer updates only the tensors that it was handed. Nothing applies any other gradient.",
        look="Compare what `forward` uses with `model.named_parameters()`. If there is an optimizer, "
        "compare those with what it was given, at the moment when it was built.",
        remedy="Keep layers in `nn.ModuleList` or `nn.ModuleDict`, and build the optimizer after the last "
        "change to the model, or extend it with `add_param_group`.",
        lesson=LESSON,
        symptom="Some of my layers never change",
    ),
    Mistake(
        "freeze-ineffective",
        "A part that should be frozen still gets gradients",
        explanation="Autograd reads `requires_grad` of each tensor. It does not look at a module's "
        "attributes or mode, or at what the optimizer holds.",
        look="Print `requires_grad` of each of the part's parameters.",
        remedy="Call `part.requires_grad_(False)`.",
        lesson=LESSON,
        symptom="My frozen layers keep changing",
    ),
    Mistake(
        "frozen-still-updated",
        "The optimizer goes on updating a frozen parameter",
        explanation="`step()` does not read `requires_grad`. It updates whatever has a `.grad`, and "
        "momentum and weight decay move a parameter even when that is zero.",
        look="What is in `.grad` of the frozen parameters when the optimizer steps?",
        remedy="Set `.grad` to `None` when you freeze a parameter.",
        lesson=LESSON,
        symptom="My frozen layers keep changing",
    ),
    Mistake(
        "left-frozen",
        "A parameter that should learn does not require grad",
        explanation="It gets no gradient, so the optimizer skips it even if it holds it.",
        look="Which parameters does each line that sets `requires_grad` reach, at the moment when it runs?",
        remedy="Freeze only the part that should stay, and call `requires_grad_(True)` to release one.",
        lesson=LESSON,
        symptom="Some of my layers never change",
    ),
    Mistake(
        "parameter-held-twice",
        "The optimizer is given a parameter that it already holds",
        explanation="A parameter that is listed twice would be updated twice in each step.",
        look="Which of these parameters are in `optimizer.param_groups` already?",
        remedy="Add only the parameters that no group holds.",
        lesson=LESSON,
        raises=r"some parameters appear in more than one parameter group",
    ),
    Mistake(
        "other-parameters-disturbed",
        "The change reaches parameters outside the part",
        explanation="The other parameters are in the middle of training, and rely on their settings and "
        "on the state that the optimizer has built up for them.",
        look="Look for code that rebuilds the optimizer, replaces a group or clears `optimizer.state`.",
        remedy="Change only the part's own parameters, and extend the optimizer with `add_param_group`.",
        lesson=LESSON,
    ),
    Mistake(
        "head-not-replaced",
        "The given model does not get a fresh head of the right size",
        explanation="A model runs the layers that are assigned to it. Setting `out_features` changes no "
        "weights, and building another model leaves the caller's as it was.",
        look="After your code has run, print the model that was passed in, and its head's weight.",
        remedy="Assign a new `nn.Linear` to the attribute that held the old head.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-optimizer",
        "The optimizer's kind or settings are not those of the task",
        explanation="An update depends on the optimizer's class, and on the settings of the group that "
        "holds the parameter. A setting that you leave out takes its default.",
        look="Print the optimizer, which lists each group's settings. Which group holds the parameter?",
        remedy="Build the optimizer that the task names, and give new parameters a group of their own.",
        lesson=LESSON,
    ),
    Mistake(
        "parameters-compared-by-value",
        "Parameters are matched by value or shape",
        explanation="An optimizer updates the very tensors that it holds, and an equal copy is another "
        "tensor. `in` on a list compares tensors element by element.",
        look="How does your code decide that two tensors are the same one?",
        remedy="Compare parameters with `is`, or keep their `id` in a set.",
        lesson=LESSON,
    ),
    Mistake(
        "coverage-misjudged",
        "The wrong parameters are reported as left out",
        explanation="A parameter is left out if it requires grad and none of the optimizer's groups holds "
        "it. Its `.grad` and the optimizer's state do not tell.",
        look="Which groups do you read, and which parameters do you pass over?",
        remedy="Collect the parameters of all `param_groups`, and skip those that do not require grad.",
        lesson=LESSON,
    ),
)
