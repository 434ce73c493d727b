"""Mistakes with a model's mode."""

from autograder.mistakes import Mistake

LESSON = "06_eval_and_no_grad"

MISTAKES = (
    Mistake(
        "train-in-eval-mode",
        "Training runs in evaluation mode",
        explanation="A model keeps its mode until it is changed. In evaluation mode dropout does "
        "nothing, and BatchNorm stops learning its statistics.",
        look="Which mode can each layer be in when your forward pass runs, and who set it last?",
        remedy="Call `model.train()` before training, and again after each validation.",
        lesson=LESSON,
        symptom="My training loss drops after the first validation, and the model overfits",
    ),
    Mistake(
        "eval-in-train-mode",
        "Evaluation runs in training mode",
        explanation="In training mode dropout discards activations, and BatchNorm uses and learns from "
        "the batch at hand. Switching autograd off changes neither.",
        look="Which mode is each layer in when your forward pass runs?",
        remedy="Call `model.eval()` before evaluating.",
        lesson=LESSON,
        symptom="My validation loss is noisy",
    ),
    Mistake(
        "dropout-ignores-mode",
        "Dropout does not follow the model's mode",
        explanation="`train()` and `eval()` only set `training` on the modules that the model holds. "
        "A function, or a module made inside `forward`, never hears of it.",
        look="At the moment of the forward pass, how does your dropout learn the mode?",
        remedy="Keep an `nn.Dropout` as an attribute, or pass `training=self.training` to `F.dropout`.",
        lesson=LESSON,
        symptom="My predictions change from call to call, even after eval()",
    ),
    Mistake(
        "wrong-dropout",
        "Dropout has the wrong rate, scale or randomness",
        explanation="Dropout zeroes a fresh random share `p` of the values and divides the rest by "
        "`1 - p`, so that the expected value is the same as in evaluation.",
        look="Check which rate reaches the dropout, and what happens to the values that it keeps.",
        remedy="Use PyTorch's own dropout, with the given `p`.",
        lesson=LESSON,
    ),
    Mistake(
        "block-altered",
        "The block's steps are not those of the task",
        explanation="A block with a step missing, replaced or moved still runs, and is another model.",
        look="Follow `x` through `forward`, and hold each step against the docstring.",
        remedy="Apply the linear layer, then tanh, then dropout.",
    ),
    Mistake(
        "grad-mode-changed",
        "Autograd is left switched on or off",
        explanation="The grad mode belongs to the thread, not to the function. A plain call of "
        "`set_grad_enabled` lasts until the next one.",
        look="What is the grad mode after your function returns, if the caller had it on? And if off?",
        remedy="Use `with torch.no_grad():`, which restores the caller's mode.",
        lesson=LESSON,
    ),
    Mistake(
        "requires-grad-changed",
        "requires_grad is not left as it was",
        explanation="`requires_grad` says which parameters learn. Switching it off stops training, and "
        "switching it on for all unfreezes layers that were frozen on purpose.",
        look="Look for `requires_grad_`. Is there a way to stop recording that leaves the model alone?",
        remedy="Use `torch.no_grad()` to evaluate, and leave `requires_grad` alone.",
        lesson=LESSON,
        symptom="My frozen layers start to learn after a validation",
    ),
    Mistake(
        "gradients-polluted",
        "The parameters' .grad is changed",
        explanation="`backward()` adds to the `.grad` of everything that requires grad, and the next "
        "update may apply it.",
        look="Which tensors does your backward pass write to, and which do you need?",
        remedy="Ask for the one gradient that you need, with `torch.autograd.grad`.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-probabilities",
        "The result is not each sample's class probabilities",
        explanation="A classifier returns logits. Softmax over the classes turns each row into "
        "probabilities that add up to 1.",
        look="Sum your result along each dimension.",
        remedy="Apply `softmax(dim=1)` once.",
    ),
)
