"""Mistakes that make memory grow."""

from autograder.mistakes import Mistake

LESSON = "08_eval_memory_growth"

MISTAKES = (
    Mistake(
        "graph-retained",
        "An autograd graph is built or kept without need",
        explanation="While autograd records, each result holds the graph behind it, and the graph "
        "holds what it saved, for as long as anything refers to that result.",
        look="Is autograd recording here, and which tensors with a `grad_fn` outlive their batch?",
        remedy="Evaluate under `torch.no_grad()`. In training, back-propagate each loss at once and "
        "keep only `loss.detach()`.",
        lesson=LESSON,
        symptom="Memory grows with every batch",
    ),
)
