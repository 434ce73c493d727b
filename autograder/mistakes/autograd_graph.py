"""Mistakes with the autograd graph."""

from autograder.mistakes import Mistake

LESSON = "03_autograd_graph"

MISTAKES = (
    Mistake(
        "graph-cut",
        "The graph is cut before the loss",
        explanation="Gradients flow only along recorded operations. `detach()`, `item()`, NumPy, "
        "`torch.tensor(...)` and `no_grad` all give a value with no history.",
        look="Follow `grad_fn` from the model's output to the value that you differentiate.",
        remedy="Keep the path to the loss in torch operations, with autograd on.",
        lesson=LESSON,
        symptom="Some of my layers get no gradient",
        raises=r"does not require grad and does not have a grad_fn",
    ),
    Mistake(
        "graph-reused",
        "A graph is used after it was freed",
        explanation="`backward()` frees what the graph saved. Anything computed from that graph "
        "afterwards leads a later backward pass into the freed part.",
        look="Find the tensor that was computed before one `backward()` and is used in the next.",
        remedy="Back-propagate the sum once, or detach what is carried from step to step.",
        lesson=LESSON,
        symptom="I get 'Trying to backward through the graph a second time'",
        raises=r"backward through the graph a second time",
    ),
)
