"""Mistakes in what a loss function is given."""

from autograder.mistakes import Mistake

LESSON = "23_loss_inputs"

MISTAKES = (
    Mistake(
        "softmax-before-cross-entropy",
        "Cross-entropy is given probabilities",
        explanation="Cross-entropy applies a softmax of its own. After a second one no prediction can be "
        "confident, and a confidently wrong sample has almost no gradient.",
        look="Follow the tensor from the last linear layer to the loss. What range are its values in?",
        remedy="Pass the raw logits to the loss, and apply a softmax only where you report probabilities.",
        lesson=LESSON,
        symptom="My accuracy is good but my loss stalls far above zero",
    ),
    Mistake(
        "loss-broadcast",
        "Predictions and targets are broadcast against each other",
        explanation="Shapes (N, 1) and (N,) broadcast to (N, N), so each prediction is compared with every "
        "target in the batch. The best that the model can then do is to ignore its input.",
        look="Print the shapes of the two tensors that meet in the loss, and of their difference.",
        remedy="Give predictions and targets the same shape, for example with `squeeze(-1)` on the output.",
        lesson=LESSON,
        symptom="My regression model predicts the same value for every input",
    ),
)
