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
    Mistake(
        "nll-without-log",
        "The negative log-likelihood is given something other than log-probabilities",
        explanation="`nll_loss` takes no logarithm. It only picks out one entry and changes its sign.",
        look="Which form of prediction does your loss function expect, and which does it get?",
        remedy="Give logits to `cross_entropy`, or the output of `log_softmax` to `nll_loss`.",
        lesson=LESSON,
        symptom="My classification loss is negative",
    ),
    Mistake(
        "log-of-softmax",
        "The logarithm is taken of probabilities that have been rounded",
        explanation="A very small probability rounds to 0. Its logarithm is infinite, and a small constant "
        "that prevents this also removes the gradient.",
        look="Is there a probability, or an `exp`, between the logits and the loss?",
        remedy="Use `cross_entropy` or `log_softmax`, which work on the logits.",
        lesson=LESSON,
        symptom="My loss turns to NaN once the model is confident",
    ),
    Mistake(
        "weights-on-wrong-axis",
        "The samples' weights are applied to the outputs",
        explanation="Broadcasting lines shapes up from the right, so a vector of shape (N,) meets the last "
        "dimension of a matrix, not the first.",
        look="Write down the shapes of the two tensors that you multiply, aligned at the right.",
        remedy="Reduce the errors to one for each sample before weighting them.",
        lesson=LESSON,
    ),
    Mistake(
        "batch-dimension-lost",
        "A batch of one loses its batch dimension",
        explanation="`squeeze()` without an argument removes every dimension of size 1, also that of the "
        "samples. What follows then takes the outputs for samples.",
        look="Write down the shape after each operation, for a batch of one.",
        remedy="Name the dimension, as in `squeeze(-1)`, or reshape to the shape that you want.",
        lesson=LESSON,
    ),
    Mistake(
        "wrong-reduction",
        "The errors are combined by another rule than the task's",
        explanation="A sum, a mean and a weighted mean differ in scale, and so do their gradients.",
        look="What does your code add up, and what does it divide by?",
        remedy="Divide a sum by the number of its terms, and a weighted sum by the sum of its weights.",
        lesson=LESSON,
    ),
    Mistake(
        "overfit-in-train-mode",
        "The one-batch test runs in training mode",
        explanation="Dropout changes the network at each step, so the loss stays above 0 in a healthy model.",
        look="Which mode is the model that you run in, at each of its forward passes?",
        remedy="Call `eval()` on the copy before its first forward pass. It still learns.",
        lesson=LESSON,
    ),
)
