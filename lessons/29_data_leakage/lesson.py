# %% [markdown]
# # 29. Data leakage
#
# *Why a validation score can be far too good, and how to split your data so that it is not.*
#
# Your validation loss falls with every epoch, so you train longer and deploy the last checkpoint. On real
# data the model is worse than one that you trained for a tenth of the time. The training loop is correct. The
# validation set contained data that the model had already seen in training, which is called *data leakage*.
#
# About 40 minutes. It builds on lessons 06 and 10.

# %% tags=["setup"]
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, random_split

from autograder import check, choose_device, hint, solution
from autograder.visuals import Slider, explore, load_digits, load_text
from autograder.visuals import data_leakage as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# You cut a text into windows of 32 characters, with a new window starting at every 4th character. Then you hold
# out a random fifth of the windows.
#
# ```python
# windows = tokens.unfold(0, 32, 4)
# train, val = random_split(windows, [0.8, 0.2])
# ```
#
# How much of the validation text is also in the training set? Decide first, then click your answer.
#
# - [ ] None, since `random_split` puts each window on one side only.
#   It does. But neighbouring windows overlap: they share 28 of their 32 characters.
# - [ ] About 80%.
#   That is the chance that one particular neighbour is in training. But each character is in 8 windows.
# - [x] Almost all of it.
#   A character is unseen only if all 8 of its windows went to validation. That happens 3 times in a million.

# %% tags=["claims"]
in_train, in_val = random_split(torch.arange(4000).unfold(0, 32, 4), [0.8, 0.2])
assert torch.isin(in_val[:], in_train[:]).float().mean() > 0.99 and round(0.2**8 * 1e6) == 3

# %% [markdown]
# ## Watch it break
#
# A small convolutional model predicts each character of Lewis Carroll's *Alice* from the six before it. It
# gets only 4,000 characters, so it can memorise them, as a large model can memorise a fine-tuning set. The
# next 2,000 characters are kept aside, and represent the new text that it will get in production.

# %%
text = load_text()[:6000].lower()
alphabet = sorted(set(text))
tokens = torch.tensor([alphabet.index(character) for character in text], device=device)
known, new_text = tokens[:4000], tokens[4000:].unfold(0, 32, 32)


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(alphabet), 16)
        self.layers = nn.Sequential(nn.Conv1d(16, 192, 6), nn.ReLU(), nn.Conv1d(192, len(alphabet), 1))

    def forward(self, windows):
        logits = self.layers(self.embed(windows[:, :-1]).transpose(1, 2))
        return F.cross_entropy(logits, windows[:, 6:])


def fit(train, val):
    torch.manual_seed(0)
    model = CharacterModel().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    history = []
    for update in range(1, 301):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (24,))]).backward()
        optimizer.step()
        if update % 15 == 0:
            with torch.no_grad():
                history.append((update, model(val).item(), model(new_text).item()))
    return history


windows = known.unfold(0, 32, 4)
train, val = random_split(windows, [0.8, 0.2], torch.Generator().manual_seed(0))  # the mistake
leaky = fit(train[:], val[:])
clean = fit(known[:3200].unfold(0, 32, 4), known[3200:].unfold(0, 32, 32))
figures.validation_and_truth(leaky, clean)

# %% [markdown]
# Both models overfit in the same way: on new text the loss falls for a short time, and then rises. On the
# left, the validation loss hides that. It is less than a third of the true loss, and it picks one of the
# worst checkpoints as the best. On the right, the validation loss rises too, so early stopping works.
#
# A leak does not only make the score look too good. It rewards memorising, so it pushes every choice that you
# base on validation in the wrong direction: more epochs, a larger model, less regularisation.

# %% tags=["claims"]
_, reported, true = min(leaky, key=lambda point: point[1])
_, honest, chosen = min(clean, key=lambda point: point[1])
assert reported < true / 3 and true > chosen + 0.8 and abs(honest - chosen) < 0.4
assert clean[-1][1] > honest + 0.5 and clean[-1][2] > chosen + 0.5

# %% [markdown]
# ## Turn the knob
#
# Rows often come in *groups*: the scans of one patient, the messages of one user, the frames of one video.
# Here each of 300 simulated patients has several scans that resemble each other. The diagnosis is a coin flip
# for each patient, so no model can do better than 50% on new patients, except by luck.


# %%
def held_out_accuracy(x, y, is_val):
    model = nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    train_x, train_y = x[~is_val], y[~is_val]
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(train_x), train_y).backward()
        optimizer.step()
    with torch.no_grad():
        return (model(x[is_val]).argmax(dim=1) == y[is_val]).float().mean().item()


def both_splits(scans, noise):
    torch.manual_seed(0)
    patient = torch.arange(300).repeat_interleave(scans)
    x = (torch.randn(300, 32)[patient] + noise * torch.randn(len(patient), 32)).to(device)
    y = torch.randint(2, (300,))[patient].to(device)
    by_row = torch.rand(len(patient)) < 1 / 3  # the mistake
    by_patient = patient < 100
    return {
        "split by row": held_out_accuracy(x, y, by_row.to(device)),
        "split by patient": held_out_accuracy(x, y, by_patient.to(device)),
    }


explore(
    lambda scans, noise: figures.coin_flips(both_splits(scans, noise)),
    scans=Slider("Scans of each patient", [1, 2, 4, 8], default=4),
    noise=Slider("Difference between scans", [0.0, 0.3, 1.0, 3.0], default=0.3),
)

# %% [markdown]
# With four similar scans, a split by row reports over 85% for a task that is impossible. The model recognises
# the patient, and recalls the label. The leak disappears when each patient has one scan, or when the scans
# hardly resemble each other.
#
# The same figure describes three other mistakes. With a difference of 0, the scans are *duplicates*, or rows that
# you *oversampled* before the split. With a small difference, they are copies that you *augmented* before the split.

# %% tags=["claims"]
scores = both_splits(4, 0.3)
assert scores["split by row"] > 0.85 and abs(scores["split by patient"] - 0.5) < 0.13
assert both_splits(1, 0.3)["split by row"] < 0.65 and both_splits(4, 3.0)["split by row"] < 0.65
assert both_splits(4, 0.0)["split by row"] > 0.85

# %% [markdown]
# ## Why
#
# Validation should imitate production. Whatever will be new to the model in production must also be new to it
# in validation.
#
# | In production, the model gets | So hold out |
# |:--|:--|
# | New patients, users or documents | Whole groups |
# | Next month's data | The latest part |
# | Independent samples from the same source | Random rows, after removing duplicates |
#
# Then split *first*. Make windows, augmented copies and oversampled rows afterwards, each from only one side
# of the split.
#
# The split must also be the same in every run. If a resumed run makes a new random split, the model has
# already trained on most of its new validation set. A seed is not enough if you shuffle `list(set(ids))`:
# Python orders a set of strings differently in each process.
#
# ### Preprocessing is a part of the model
#
# A mean, a vocabulary or a choice of features is fitted to data, like a weight. Fit it on the training rows
# only, and apply that same transformation to all data. Here are three ways to break the rule, on the
# handwritten digits.

# %%
digits, digits_val = load_digits(device)
train_x, val_x = 16 * digits.x, 16 * digits_val.x  # the raw pixels, from 0 to 16


def scale(x, fitted_on):
    return (x - fitted_on.mean(dim=0)) / (fitted_on.std(dim=0) + 1)


def trained_on(x, y):
    torch.manual_seed(0)
    model = nn.Linear(64, 10).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.requires_grad_(False)


def score(model, x, y):
    return (model(x).argmax(dim=1) == y).float().mean().item()


model = trained_on(scale(train_x, train_x), digits.y)
both = torch.cat([train_x, val_x])
peeking = trained_on(scale(train_x, both), digits.y)
by_class = digits_val.y.argsort()  # the order of a folder for each class
each_batch = torch.cat([scale(batch, batch) for batch in val_x[by_class].split(32)])
accuracies = {
    "fitted on training rows (correct)": score(model, scale(val_x, train_x), digits_val.y),
    "fitted on all rows": score(peeking, scale(val_x, both), digits_val.y),
    "validation not scaled": score(model, val_x, digits_val.y),
    "fitted on each validation batch": score(model, each_batch, digits_val.y[by_class]),
}
for name, accuracy in accuracies.items():
    print(f"{name:<34} {accuracy:.1%}")

# %% [markdown]
# The best-known mistake, a scaler fitted on all rows, changes this accuracy by less than one percentage
# point, because 1,280 rows and 1,797 rows have nearly the same mean. That mistake matters when the data
# drifts over time, or when the fitted step uses the labels, as feature selection and target encoding do.
# Preprocessing that *differs* between training and validation costs far more here.
#
# ### Compare with a baseline
#
# A score means little until you know what a model that ignores its input would get. Suppose that the task is to find
# the digit 8.

# %%
is_eight = digits_val.y == 8
always_no = torch.zeros_like(is_eight)
baseline = (always_no == is_eight).float().mean().item()
print(
    f"always 'no': accuracy {baseline:.1%}, and it finds {always_no[is_eight].sum()} of {is_eight.sum()} eights"
)

# %% [markdown]
# With such a *class imbalance*, report the rare class's precision and recall as well as the accuracy. Keep
# the real class proportions in validation, even if you balance the training set. And when a score is far
# better than you expected, look for a leak before you believe it.

# %% tags=["claims"]
correct, on_all, unscaled, per_batch = accuracies.values()
assert abs(correct - on_all) < 0.01 and unscaled < correct - 0.05 and per_batch < correct - 0.3
assert baseline > 0.85 and (len(train_x), len(both)) == (1280, 1797)

# %% [markdown]
# ## Exercises
#
# ### Exercise 1: split by group
#
# Easy, 5 minutes.


# %% exercise="split_by_group"
def split_by_group(groups, val_fraction, seed):
    """Return (train, val): two lists of row numbers, which together contain each row once.

    `groups` is a list with a string for each row. Do not change it. All rows of a group go to the same side.
    Validation gets the fraction `val_fraction` of the groups (not of the rows), rounded up or down. `seed`
    chooses them at random. The same arguments give the same split, in any Python process. Your code may
    choose a different group than this example does:

    >>> split_by_group(["ann", "bo", "ann", "cy"], val_fraction=1 / 3, seed=0)
    ([0, 2, 3], [1])
    """
    ### BEGIN SOLUTION
    names = sorted(set(groups))
    held_out = set(random.Random(seed).sample(names, round(val_fraction * len(names))))
    train = [row for row, group in enumerate(groups) if group not in held_out]
    val = [row for row, group in enumerate(groups) if group in held_out]
    return train, val
    ### END SOLUTION


# %% [markdown] final_hint="split_by_group"
# Draw the validation groups with `random.Random(seed).sample` from `sorted(set(groups))`. Then put each row's number
# in one list or the other, by whether its group was drawn.

# %% [markdown] explanation="split_by_group"
# `sorted` makes the order the same in every process, and your own generator makes the choice independent of
# all other random numbers. Pass each list to `torch.utils.data.Subset`. scikit-learn's `GroupShuffleSplit`
# does the same job. If the data set grows between runs, assign each group by a stable hash of its name, such
# as `zlib.crc32`, so that no group ever changes sides.

# %% [markdown]
# ### Exercise 2: split by time
#
# Easy, 5 minutes. The sequence may be a text, or a sensor's readings.


# %% exercise="split_into_windows"
def split_into_windows(tokens, held_out, length, stride):
    """Return (train, val): two tensors whose rows are windows of `length` consecutive tokens.

    `tokens` has one dimension. Its last `held_out` tokens are for validation, and the others for training.
    Training windows start at every `stride`-th token. Validation windows follow each other without overlap.
    On each side, begin at its first token, and keep every window that is complete. Each side is long enough
    for at least one window.

    >>> train, val = split_into_windows(torch.arange(14), held_out=7, length=3, stride=2)
    >>> train.tolist(), val.tolist()
    ([[0, 1, 2], [2, 3, 4], [4, 5, 6]], [[7, 8, 9], [10, 11, 12]])
    """
    ### BEGIN SOLUTION
    train = tokens[:-held_out].unfold(0, length, stride)
    val = tokens[-held_out:].unfold(0, length, length)
    return train, val
    ### END SOLUTION


# %% [markdown] final_hint="split_into_windows"
# Slice `tokens` at `-held_out`. Call `unfold(0, length, step)` on each part, with a step of `stride` for training and
# of `length` for validation.

# %% [markdown] explanation="split_into_windows"
# It is not enough to make the windows first and split them in order: the last training windows would still
# overlap the first validation window. Splitting the tokens first avoids any overlap. `unfold` returns a view,
# so the overlapping windows take no extra memory.

# %% [markdown] ids="exercise-3-write-the-test"
# ### Exercise 3: test preprocessing for leakage
#
# Medium, 8 minutes. You can test preprocessing without reading its code. The check gives your test several
# functions. It must accept all the correct ("sound") ones, whatever they compute, and reject all the others.


# %% exercise="preprocessing_is_sound"
def preprocessing_is_sound(preprocess, train, val):
    """Return True if `preprocess` follows both of these rules, and False otherwise.

    1. Its output for `train` does not depend on `val`, whatever values `val` holds.
    2. It transforms each row of `val` just as it transforms an equal row of `train`.

    `preprocess(train, val)` takes two float tensors of shape (rows, features), and returns both, transformed.
    It keeps the rows and their order, may change the number of columns, and never changes its arguments.
    You may call it with any rows. Differences below 1e-5 are rounding errors. A bug gives more than 1e-3.

    >>> def own_means(train, val):
    ...     return train - train.mean(dim=0), val - val.mean(dim=0)
    >>> preprocessing_is_sound(own_means, torch.randn(50, 3), torch.randn(20, 3))
    False
    """
    ### BEGIN SOLUTION
    expected, _ = preprocess(train, val)
    beside_outliers, _ = preprocess(train, val + 1000)
    _, as_validation = preprocess(train, train[:10])
    independent = torch.allclose(beside_outliers, expected, atol=1e-4)
    consistent = torch.allclose(as_validation, expected[:10], atol=1e-4)
    return independent and consistent
    ### END SOLUTION


# %% [markdown] final_hint="preprocessing_is_sound"
# Keep the training output of `preprocess(train, val)`. It must be the same with `val + 1000`. Its first ten rows must
# equal the validation output of `preprocess(train, train[:10])`. Compare with `torch.allclose(a, b, atol=1e-4)`.

# %% [markdown] explanation="preprocessing_is_sound"
# The change to `val` has to be large, because a minimum or a maximum ignores values within its range. The
# second experiment uses only *some* training rows: with all of them, statistics that are wrongly taken from
# `val` would equal the correct ones. Run the test on your own pipeline with augmentation switched off.

# %% [markdown]
# ### Exercise 4: review a colleague's pipeline
#
# Harder, 12 minutes. This function prepares a table of lab results, in which class 1 is rare. It runs without an
# error. Make it do what its docstring says.


# %% exercise="prepare_patient_data"
def prepare_patient_data(x, y, patients, held_out, augment, copies):
    """Return a dict with train_x, train_y, val_x, val_y, mean, std and baseline. Change no argument.

    `x` is (rows, features). `y` holds 0 or 1 for each row, and `patients` an integer id. `held_out` is a
    tensor of ids.

    Validation has the real rows of the held-out patients, once each. Training has the other real rows, except
    any whose features equal a validation row's: some records were stored under two patient ids. For each of
    its rows of class 1, it also has `copies` noisy copies. `augment(rows)` returns one noisy copy of each
    row. The order of the rows does not matter.

    `mean` and `std` are computed for each feature, over the training side, with or without its noisy copies.
    Both sides are returned as (x - mean) / std. `baseline` is a float: the validation accuracy of a model
    that always answers 0.

    >>> x = torch.tensor([[1.0], [2.0], [3.0], [4.0], [5.0], [5.0]])  # the last record is stored twice
    >>> y = torch.tensor([0, 1, 0, 0, 1, 1])
    >>> patients = torch.tensor([7, 7, 7, 8, 8, 9])
    >>> data = prepare_patient_data(x, y, patients, torch.tensor([8]), lambda rows: rows + 0.01, copies=2)
    >>> len(data["train_x"]), len(data["val_x"]), data["baseline"]  # 3 real rows and 2 copies for training
    (5, 2, 0.5)
    """
    ### BEGIN SOLUTION
    is_val = torch.isin(patients, held_out)
    val_x = x[is_val]
    val_y = y[is_val]

    # A validation row equals itself, so this leaves out both those rows and their duplicates.
    seen_in_val = (x[:, None] == val_x).all(dim=2).any(dim=1)
    train_x = x[~seen_in_val]
    train_y = y[~seen_in_val]

    mean = train_x.mean(dim=0)
    std = train_x.std(dim=0)

    rare = train_y == 1
    train_x = torch.cat([train_x, augment(train_x[rare].repeat(copies, 1))])
    train_y = torch.cat([train_y, train_y[rare].repeat(copies)])

    return {
        "train_x": (train_x - mean) / std,
        "train_y": train_y,
        "val_x": (val_x - mean) / std,
        "val_y": val_y,
        "mean": mean,
        "std": std,
        "baseline": (val_y == 0).float().mean().item(),
    }
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    # Balance the classes.
    rare = y == 1
    x = torch.cat([x, augment(x[rare].repeat(copies, 1))])
    y = torch.cat([y, y[rare].repeat(copies)])
    patients = torch.cat([patients, patients[rare].repeat(copies)])

    # Keep the statistics, for use in production.
    mean = x.mean(dim=0)
    std = x.std(dim=0)

    # Split by patient.
    is_val = torch.isin(patients, held_out)
    train_x = x[~is_val]
    train_y = y[~is_val]
    val_x = x[is_val]
    val_y = y[is_val]

    # Standardise.
    train_x = (train_x - mean) / std
    val_x = (val_x - val_x.mean(dim=0)) / val_x.std(dim=0)

    # Remove the records that were stored twice.
    seen_in_val = (train_x[:, None] == val_x).all(dim=2).any(dim=1)
    train_x = train_x[~seen_in_val]
    train_y = train_y[~seen_in_val]

    return {
        "train_x": train_x,
        "train_y": train_y,
        "val_x": val_x,
        "val_y": val_y,
        "mean": mean,
        "std": std,
        "baseline": (y == 0).float().mean().item(),
    }


# %% [markdown] final_hint="prepare_patient_data"
# Put the steps in this order: split, remove the duplicates from the raw training rows, take `mean` and `std` from
# those rows, add their copies, and scale both sides with that `mean` and `std`. Take the baseline from `val_y`.

# %% [markdown] explanation="prepare_patient_data"
# The copies were made before the split, which changed the class proportions in validation. `mean` and `std`
# were computed with the validation rows included, and validation was then scaled with its own statistics.
# That also broke the search for duplicates, because equal records were no longer equal after scaling. The
# baseline was computed on the balanced data, so it was too easy to beat.
#
# Comparing every pair of rows needs a lot of memory. For a large table, put a hash of each validation row in
# a set.

# %% [markdown]
# ## Is this a bug?
#
# ```python
# dataset = ImageFolder(root, transform=augment_and_normalise)
# train, val = random_split(dataset, [0.8, 0.2], generator)
# val.dataset.transform = normalise
# ```
#
# - [ ] No: training is augmented, and validation is not.
#   That is the intention. But `train.dataset` and `val.dataset` are one object.
# - [x] Yes: training has lost its augmentation.
#   Both subsets point to the same data set. Build two data sets, and give each a `Subset` with its own row
#   numbers.

# %% [markdown]
# ```python
# train = [row for row in rows if row.day < 300]
# val = [row for row in rows if row.day >= 300]      # many customers are on both sides
# ```
#
# The model will predict what your existing customers order next month.
#
# - [ ] Yes: a customer must never be on both sides.
#   That is true if the model is meant for new customers. In production, this model will also know its
#   customers' past.
# - [x] No.
#   The split matches how the model will be used. But check that each row's features were already known on
#   that row's day.

# %% tags=["claims"]
one, other = random_split(TensorDataset(torch.arange(10)), [0.8, 0.2])
assert one.dataset is other.dataset

# %% [markdown]
# ## Keep this
#
# - Hold out what will be new in production: whole groups, or the latest data. Make the split the same in
#   every run.
# - Split first. Then remove duplicates, fit the preprocessing, cut windows, augment and oversample.
# - Transform validation with the training statistics, and compare its score with a constant baseline.
#
# In PyTorch's documentation: [`random_split` and `Subset`](https://docs.pytorch.org/docs/stable/data.html).
# The same mistakes in public projects: [overlapping windows](https://github.com/Y-debug-sys/Diffusion-TS/issues/67),
# [one patient on both sides](https://github.com/Lightning-Universe/lightning-Covid19/issues/11),
# [a scaler fitted on test data](https://github.com/huseinzol05/Stock-Prediction-Models/issues/126) and
# [augmented validation data](https://github.com/gpleiss/efficient_densenet_pytorch/issues/51).
