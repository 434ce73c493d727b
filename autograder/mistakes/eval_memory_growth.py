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
    Mistake(
        "outputs-kept",
        "More is kept from each batch than the result needs",
        explanation="A tensor's memory lives while anything refers to it. A slice refers to the whole "
        "tensor that it was cut from, and so does its `detach()`.",
        look="What do you keep from one batch to the next, and whose memory does it use?",
        remedy="Reduce each batch as it arrives, and `clone()` a slice that you keep.",
        lesson=LESSON,
        symptom="Memory grows with every batch, even under no_grad",
    ),
    Mistake(
        "outputs-altered",
        "The outputs are reordered or transformed",
        explanation="The caller matches row i of the result with sample i, as the model returned it.",
        look="Follow one batch's output from the model to your result.",
        remedy="Keep the outputs as they are, and join them in the loader's order.",
    ),
    Mistake(
        "miscounted",
        "Samples are counted in the wrong place, or not at all",
        explanation="Each sample adds 1 to one cell. Note that `counts[rows, columns] += 1` adds "
        "only once to a cell, however often the indices name it.",
        look="Do your counts add up to the number of samples, in all and for each class?",
        remedy="Count with `torch.bincount`, or with `index_add_` where the host must not wait.",
    ),
)
