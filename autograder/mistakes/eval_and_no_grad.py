"""Mistakes with a model's mode."""

from autograder.mistakes import Mistake

LESSON = "06_eval_and_no_grad"

MISTAKES = (
    Mistake(
        "train-in-eval-mode",
        "Training runs in evaluation mode",
        explanation="A model keeps its mode until it is changed. In evaluation mode dropout does "
        "nothing, and BatchNorm stops learning its statistics.",
        look="Which mode can the model be in when your forward pass runs, and who set it last?",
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
)
