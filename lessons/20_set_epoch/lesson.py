# %% [markdown]
# # 20. DistributedSampler and set_epoch
#
# *How samples are divided between ranks, and why every epoch has the same order without `set_epoch`.*
#
# Your loader shuffles, and you have checked that. After you move to several GPUs, the loss curve has the same
# bump at the same step of every epoch. And the validation score changes a little with the number of GPUs.
#
# About 25 minutes. It builds on lesson 10 for loaders, and on lesson 19 for ranks and `launch`.

# %% tags=["setup"]
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from autograder import check, choose_device, hint, solution
from autograder.ranks import launch, rank_device
from autograder.visuals import Slider, Switch, explore, load_digits
from autograder.visuals import set_epoch as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# A *sampler* tells a loader which samples to fetch, and in which order. `DistributedSampler` gives each rank
# its own part of the dataset, which this lesson calls the rank's *share*. Two ranks run this code.
#
# ```python
# sampler = DistributedSampler(dataset, shuffle=True)
# loader = DataLoader(dataset, batch_size=4, sampler=sampler)
# for epoch in range(6):
#     for batch in loader:
#         ...
# ```
#
# What does rank 0 get in the second epoch? Decide first, then click your answer.
#
# - [ ] A new random half of the samples.
#   A plain loader with `shuffle=True` makes a new order each time, from the global random number generator.
#   This sampler does not use that generator, because the ranks would then get different orders.
# - [ ] The same half, in a new order.
#   The sampler shuffles first and divides the samples afterwards, so a new order would also mean a new half.
# - [x] The same half, in the same order.
#   The shuffle depends only on a seed and an epoch number, and this code changes neither of them.
# - [ ] The half that rank 1 had.
#   The ranks do not swap their halves. A rank never learns which samples another rank had.

# %% [markdown]
# ## Watch it break
#
# Run it on two ranks. The dataset has 16 samples, which are simply the numbers 0 to 15.


# %%
def samples_met(set_epoch):
    dataset = range(16)
    sampler = DistributedSampler(dataset, shuffle=True)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler)
    orders = []
    for epoch in range(6):
        if set_epoch:  # leaving this out is the mistake
            sampler.set_epoch(epoch)
        orders.append([number for batch in loader for number in batch.tolist()])
    return orders


without, with_it = launch(samples_met, False), launch(samples_met, True)
for epoch in range(3):
    print(f"rank 0, epoch {epoch}:  without {without[0][epoch]!s:<34} with {with_it[0][epoch]}")
figures.who_meets_which(without, with_it, samples=16)

# %% [markdown]
# On the left, every column has one colour. The data were shuffled once, and each epoch repeats that shuffle:
# the same samples go to the same rank, in the same batches. On the right, `set_epoch` gives a new shuffle in
# each epoch. In both cases each sample is used exactly once per epoch, so nothing looks wrong.

# %% tags=["claims"]
assert all(order == orders[0] for orders in without for order in orders)
assert without[0][0] != sorted(without[0][0])
assert len({tuple(order) for order in with_it[0]}) == 6
for first, second in (without, with_it):
    assert all(sorted(a + b) == list(range(16)) for a, b in zip(first, second, strict=True))

# %% [markdown]
# Now train on the digits. The loader has `drop_last=True`, as is common, so each rank leaves out its short
# last batch.

# %%
(train_x, train_y), (validation_x, validation_y) = load_digits()


def run(set_epoch):
    dataset = TensorDataset(train_x, train_y, torch.arange(len(train_x)))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=96, sampler=sampler, drop_last=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(rank_device())
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), lr=0.02)
    orders = []
    for epoch in range(10):
        if set_epoch:
            sampler.set_epoch(epoch)
        orders.append([])
        for x, y, numbers in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(wrapped(x.to(rank_device())), y.to(rank_device())).backward()
            optimizer.step()
            orders[-1] += numbers.tolist()
    with torch.no_grad():
        right = model(validation_x.to(rank_device())).argmax(dim=1).cpu() == validation_y
    return orders, right.float().mean().item()


stale, stale_accuracy = zip(*launch(run, False, device=device), strict=True)
fresh, fresh_accuracy = zip(*launch(run, True, device=device), strict=True)
print(f"validation accuracy: {stale_accuracy[0]:.1%} without set_epoch, {fresh_accuracy[0]:.1%} with it")
figures.coverage(stale, fresh, samples=len(train_x))

# %% [markdown]
# `drop_last` is meant to leave out a few samples, and different ones in each epoch. Without `set_epoch` it
# leaves out the same samples every time, so 10% of this dataset is never trained on. With `set_epoch`, almost
# every sample has been used after a few epochs.
#
# The two accuracies are close: on data this easy, the mistake costs little or nothing. So a metric will not
# reveal it. To find it, compare the first batches of two epochs.

# %% tags=["claims"]
assert figures.never_met(stale, 1280) == [128] * 10 and figures.never_met(fresh, 1280)[4] == 0
assert abs(stale_accuracy[0] - fresh_accuracy[0]) < 0.03 and stale_accuracy[0] > 0.9

# %% [markdown]
# ## Turn the knob
#
# Lesson 19 showed that the job hangs if one rank has more batches than the others. So the sampler gives every
# rank the same number of samples, even when the dataset does not divide evenly. See how it does that. To ask
# a sampler what any rank would get, pass `num_replicas` (the world size) and `rank` yourself.


# %%
def deal(samples, ranks, set_epoch, drop_last):
    shares = []
    for rank in range(ranks):
        sampler = DistributedSampler(range(samples), num_replicas=ranks, rank=rank, drop_last=drop_last)
        shares.append([])
        for epoch in range(6):
            if set_epoch:
                sampler.set_epoch(epoch)
            shares[rank].append(list(sampler))
    return shares


def draw(samples, ranks, set_epoch, drop_last):
    return figures.one_deal(deal(samples, ranks, set_epoch, drop_last), samples)


explore(
    draw,
    samples=Slider("Samples", [8, 10, 12, 13, 15, 16], default=10),
    ranks=Slider("Ranks", [1, 2, 3, 4], default=4),
    set_epoch=Switch("set_epoch", default=False),
    drop_last=Switch("drop_last on the sampler", default=False),
)

# %% [markdown]
# By default the sampler *pads* the dataset with duplicates: 10 samples become 12, and two of them go to two
# ranks each. The sampler also has its own `drop_last`, separate from the loader's. With it, the sampler keeps
# only 8 of the 10 samples. Without `set_epoch`, the same samples are duplicated or dropped in every epoch.

# %% tags=["claims"]
assert deal(16, 2, False, False) == without and deal(16, 2, True, False) == with_it
assert [sum(len(orders[0]) for orders in deal(10, 4, False, drop)) for drop in (False, True)] == [12, 8]
assert figures.never_met(deal(10, 4, False, True), 10) == [2] * 6

# %% [markdown]
# ## Why
#
# The samplers of different ranks never communicate. Each computes the same permutation, and takes its own
# slice of it. This is everything that a sampler does when a loop over the loader starts:


# %%
def by_hand(samples, ranks, rank, seed, epoch):
    order = torch.randperm(samples, generator=torch.Generator().manual_seed(seed + epoch)).tolist()
    order += order[: -samples % ranks]  # pad with the first few
    return order[rank::ranks]


print("by hand:    ", by_hand(10, 4, rank=3, seed=0, epoch=2))
print("the sampler:", deal(10, 4, set_epoch=True, drop_last=False)[3][2])

# %% tags=["claims"]
for rank, orders in enumerate(deal(10, 4, True, False)):
    assert orders == [by_hand(10, 4, rank, 0, epoch) for epoch in range(6)]

# %% [markdown]
# This has three consequences.
#
# - **You must supply the epoch number.** `set_epoch` only stores it. Call it on every rank, before the loop
#   over the loader. The order depends only on that number and the seed, so a resumed run gets the same order
#   as an uninterrupted run.
# - **The seed must be the same on all ranks.** Slices of different permutations overlap, and miss some
#   samples.
# - **Padding is fine in training, but not in evaluation.** In training, a duplicated sample does little
#   harm. In evaluation it is counted twice, and the number of duplicates depends on the number of ranks.
#
# The last effect is small, but it makes the score of one model depend on the number of GPUs. Suppose that a
# model gets only the first of the 517 validation digits wrong:


# %%
def errors_counted(ranks):
    numbers = []
    for rank in range(ranks):
        numbers += DistributedSampler(validation_x, num_replicas=ranks, rank=rank, shuffle=False)
    return numbers.count(0), len(numbers)


for ranks in (1, 2, 8, 64):
    print("world size {:>2}: {} wrong of {}".format(ranks, *errors_counted(ranks)))

# %% tags=["claims"]
assert [errors_counted(ranks) for ranks in (1, 2, 8, 64)] == [(1, 517), (2, 518), (2, 520), (2, 576)]

# %% [markdown]
# ## Exercises
#
# As in lesson 19, the check runs your function on every rank of a process group that is already initialized.
# A dataset's items are `(x, y)` pairs. In the exercises with a model, they are on the model's device.
#
# ### Exercise 1: a loader for one rank
#
# Easy, 3 minutes. Here `batch_size` is the size of one rank's batches.


# %% exercise="make_rank_loader"
def make_rank_loader(dataset, batch_size, seed):
    """Return this rank's DataLoader, with batches of `batch_size`. The last batch may be smaller.

    All ranks get the same number of samples. Together they cover the dataset, with as few duplicates as
    possible. `seed` decides the shuffle, and `loader.sampler.set_epoch(epoch)` gives a new shuffle.

    >>> launch(lambda: [len(batch) for batch in make_rank_loader(range(11), 4, seed=0)])
    [[4, 2], [4, 2]]
    """
    ### BEGIN SOLUTION
    sampler = DistributedSampler(dataset, shuffle=True, seed=seed)
    return DataLoader(dataset, batch_size=batch_size, sampler=sampler)
    ### END SOLUTION


# %% [markdown] final_hint="make_rank_loader"
# Build `DistributedSampler(dataset, seed=seed)`, and give it to `DataLoader` as `sampler=`, with the batch size.

# %% [markdown] explanation="make_rank_loader"
# The sampler shuffles, so the loader must not: `DataLoader` raises an error if it gets both `shuffle=True`
# and a sampler. `batch_size` is per rank. The *global batch size*, the number of samples in one update, is
# `batch_size` times the world size.

# %% [markdown] ids="exercise-2-repair-the-epochs"
# ### Exercise 2: repair the call to set_epoch
#
# Medium, 6 minutes. This code does call `set_epoch`, but the call is wrong in three ways.


# %% exercise="train_epochs_on_ranks"
def train_epochs_on_ranks(model, loader, criterion, optimizer, epochs):
    """Train the DDP `model` in training mode, with one update for each batch.

    `epochs` is a range, such as `range(5, 8)` for a run that resumes at epoch 5. On every rank, each epoch
    must have the order that `loader.sampler`, a DistributedSampler, gives for that epoch's number.

    >>> def example():
    ...     dataset = TensorDataset(torch.ones(8, 1), torch.ones(8, 1))
    ...     loader = DataLoader(dataset, batch_size=1, sampler=DistributedSampler(dataset))
    ...     model = DistributedDataParallel(nn.Linear(1, 1))
    ...     optimizer = torch.optim.Adam(model.parameters())
    ...     train_epochs_on_ranks(model, loader, nn.MSELoss(), optimizer, range(5, 8))
    ...     return int(optimizer.state[model.module.weight]["step"])
    >>> launch(example)  # the updates of each rank: 3 epochs of 4 batches
    [12, 12]
    """
    ### BEGIN SOLUTION
    model.train()
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    model.train()
    for done in range(len(epochs)):
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            loader.sampler.set_epoch(done)


# %% [markdown] final_hint="train_epochs_on_ranks"
# Loop with `for epoch in epochs:`. Make `loader.sampler.set_epoch(epoch)` the first line of that loop,
# outside any `if`.

# %% [markdown] explanation="train_epochs_on_ranks"
# First, the call came after the epoch that it was meant for. Second, it counted from 0, so a resumed run
# repeated the orders of the first epochs. Third, only rank 0 made the call, which is worse than no call at
# all. The ranks then take slices of different permutations, so within one epoch some samples are used twice
# and others never.

# %% [markdown] ids="exercise-3-every-prediction-once"
# ### Exercise 3: gather the predictions without duplicates
#
# Harder, 10 minutes. You need one more collective, the *all-gather*. `all_gather` fills a list with every
# rank's tensor. All these tensors must have the same shape:
#
# ```python
# parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
# dist.all_gather(parts, own)
# ```


# %% exercise="predict_on_ranks"
def predict_on_ranks(model, dataset, batch_size):
    """Return, on every rank, one tensor with the model's output for each sample, in the dataset's order.

    `model` is a plain module, equal on all ranks. Each rank runs it on about an equal share of the samples,
    in batches of at most `batch_size`, in evaluation mode and without building a graph. The samples may not
    divide evenly between the ranks, but there is at least one sample for each rank.

    >>> dataset = TensorDataset(torch.arange(5), torch.zeros(5))
    >>> launch(predict_on_ranks, nn.Identity(), dataset, 2)
    [tensor([0, 1, 2, 3, 4]), tensor([0, 1, 2, 3, 4])]
    """
    ### BEGIN SOLUTION
    loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=False))
    model.eval()
    with torch.no_grad():
        own = torch.cat([model(x) for x, _ in loader])
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.stack(parts, dim=1).flatten(0, 1)[: len(dataset)]
    ### END SOLUTION


# %% [markdown] final_hint="predict_on_ranks"
# Use `DistributedSampler(dataset, shuffle=False)`, concatenate this rank's outputs, and all-gather them. Then
# `torch.stack(parts, dim=1).flatten(0, 1)` is in the dataset's order, and the padding is at its end.

# %% [markdown] explanation="predict_on_ranks"
# With three ranks, rank 0 has samples 0, 3, 6 and so on, and rank 1 has 1, 4, 7. Stacking along a new second
# dimension and then flattening interleaves the ranks' outputs, which restores the dataset's order. The
# padding is useful until then, because `all_gather` needs equal shapes. The final slice removes it.

# %% [markdown]
# ## Is this a bug?
#
# ```python
# torch.manual_seed(seed + rank)
# sampler = DistributedSampler(dataset, seed=seed + rank)
# ```
#
# - [ ] Yes, both lines: all ranks need the same seeds.
#   The first line is correct. It gives each rank different dropout masks and augmentations. DDP still makes
#   the initial weights equal.
# - [x] Yes, the second line.
#   Each rank now takes its slice from a different permutation. In each epoch some samples are used twice, and
#   others never.
# - [ ] No: the ranks should get different samples.
#   They already get different samples with the same seed, because they take different slices of one
#   permutation.

# %% [markdown]
# ```python
# sampler = DistributedSampler(validation_set, shuffle=False)
# loader = DataLoader(validation_set, batch_size=64, sampler=sampler)
# for epoch in range(epochs):
#     log_first_batch(loader)
# ```
#
# - [ ] Yes: `set_epoch` is missing.
#   The epoch number is used only to seed the shuffle, and this sampler does not shuffle.
# - [x] No.
#   With `shuffle=False`, `set_epoch` changes nothing. The padding would matter if you computed a score.

# %% tags=["claims"]
apart = [n for rank in (0, 1) for n in DistributedSampler(range(100), 2, rank, seed=7 + rank)]
assert len(apart) == 100 and len(set(apart)) < 90
in_order = DistributedSampler(range(10), 2, 0, shuffle=False)
in_order.set_epoch(3)
assert list(in_order) == [0, 2, 4, 6, 8]

# %% [markdown]
# ## Keep this
#
# ```python
# sampler = DistributedSampler(dataset, seed=seed)  # the same seed on every rank
# loader = DataLoader(dataset, batch_size, sampler=sampler)
# for epoch in range(first_epoch, epochs):
#     sampler.set_epoch(epoch)
#     for x, y in loader:
#         ...
# ```
#
# - Call `set_epoch` on every rank, before the loop over the loader. Count the epochs from the start of the
#   whole run, also after a resume.
# - To test it, compare the first batches of two epochs. A metric will not show the mistake.
# - For an exact evaluation, remove the padded samples. Or give rank `r` the samples `r::world_size`, and
#   all-reduce a sum and a count.
#
# In PyTorch's documentation:
# [DistributedSampler](https://docs.pytorch.org/docs/stable/data.html#torch.utils.data.distributed.DistributedSampler) and
# [all_gather](https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_gather).
