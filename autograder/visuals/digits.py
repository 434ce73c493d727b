"""The demos' data: 1,797 handwritten digits of 8 by 8 pixels that come with scikit-learn.

They are the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository.
"""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

VALIDATION_SIZE = 517  # leaves 1,280 for training, which the usual batch sizes divide


class Split(NamedTuple):
    x: Tensor
    """Shape (samples, 64), from 0 to 1."""
    y: Tensor


def _pixels_and_labels() -> tuple[np.ndarray, np.ndarray]:
    """Importing scikit-learn takes seconds, so its file is read directly while it lies where expected."""
    package = importlib.util.find_spec("sklearn")
    if package is not None and package.origin is not None:
        path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        if path.is_file():
            table = np.loadtxt(path, delimiter=",")
            return table[:, :-1], table[:, -1]
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    return pixels, labels


def load_digits(device: str | torch.device = "cpu") -> tuple[Split, Split]:
    """The training and the validation set, always shuffled the same way."""
    pixels, labels = _pixels_and_labels()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x = (torch.tensor(pixels, dtype=torch.float32) / 16)[order].to(device)
    y = torch.tensor(labels, dtype=torch.int64)[order].to(device)
    return Split(x[VALIDATION_SIZE:], y[VALIDATION_SIZE:]), Split(x[:VALIDATION_SIZE], y[:VALIDATION_SIZE])


def batches(split: tuple[Tensor, Tensor], size: int, epochs: int = 1) -> list[tuple[Tensor, Tensor]]:
    """The split as `(x, y)` batches, in order, `epochs` times over. The last of an epoch may be short."""
    x, y = split
    return list(zip(x.split(size), y.split(size), strict=True)) * epochs


def accuracy(model: nn.Module, split: tuple[Tensor, Tensor]) -> float:
    """The share of right predictions, measured in evaluation mode. The model is left as it was."""
    x, y = split
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            return (model(x).argmax(dim=1) == y).float().mean().item()
    finally:
        for module, training in modes:
            module.training = training
