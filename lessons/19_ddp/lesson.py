# %% [markdown]
# # 19. DistributedDataParallel
#
# *Multi-GPU training with DDP: all-reduce, `no_sync`, metrics across ranks, and how to avoid a deadlock.*
#
# You move a training run from one GPU to eight. It raises no error, each step is fast, and the loss falls.
# But the saved model is no better than one trained on an eighth of the data. In fact it *was* trained on an
# eighth of the data, because the gradients were never synchronized between the GPUs.
#
# About 30 minutes. It builds on lessons 05 and 09. You need no GPU: the processes here are real, and run
# on the CPU unless each can have a GPU of its own.

# %% tags=["setup"]
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autograder import check, choose_device, hint, solution
from autograder.probes.collectives import watch_collectives
from autograder.probes.loop import flat_gradient, flat_weights
from autograder.ranks import RanksDisagree, launch, rank_device
from autograder.visuals import Choice, Slider, batches, explore, load_digits
from autograder.visuals import ddp as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Ranks
#
# A distributed job is the same program started several times. Each process is called a *rank*. Ranks are
# numbered from 0, and the number of ranks is the *world size*. They share no memory. They exchange tensors
# through *collective operations*, or *collectives*: calls that every rank makes together. An *all-reduce*
# (`all_reduce`) gives every rank the sum of all ranks' tensors. A *broadcast* copies one rank's tensor to all
# the others.
#
# This course's `launch` runs a function on two ranks, and returns their results. Each rank gets a copy of the
# notebook variables that the function uses. The first launch takes some seconds, while the processes start.


# %%
def add_up():
    value = torch.tensor(dist.get_rank() + 1.0, device=rank_device())
    print(f"one of {dist.get_world_size()} ranks, on {value.device}, holding {value.item()}")
    dist.all_reduce(value)  # in place
    return value.item()


launch(add_up, device=device)

# %% tags=["claims"]
assert launch(add_up, device=device) == [3, 3]

# %% [markdown]
# ## Predict
#
# `DistributedDataParallel`, or DDP, wraps a model, and keeps the original model as `.module`. Two ranks run
# the code below. From its own batch alone, rank 0 would get a gradient of 2, and rank 1 a gradient of 4.
#
# ```python
# model = DistributedDataParallel(model)
# criterion(model.module(x), y).backward()
# ```
#
# What is in `.grad` afterwards? Decide first, then click your answer.
#
# - [ ] 3 on both ranks.
#   That is what `model(x)` gives. The wrapper's forward pass prepares the averaging of the gradients, and
#   here it did not run.
# - [ ] 6 on both ranks.
#   A plain `all_reduce` gives the sum. DDP gives the mean, and only if you call the wrapper.
# - [x] 2 on rank 0, and 4 on rank 1.
#   The call bypasses the DDP wrapper, so no gradients are exchanged. From here on, each rank trains its own
#   separate model.
# - [ ] Nothing, because DDP raises an error.
#   DDP does not see this forward pass, so it cannot raise an error.


# %% tags=["claims"]
def predicted(bypass):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    (model.module if bypass else model)(torch.tensor([2.0 + 2 * dist.get_rank()])).backward()
    return model.module.weight.grad.item()


assert launch(predicted, True) == [2, 4] and launch(predicted, False) == [3, 3]

# %% [markdown]
# ## Watch it break
#
# Each batch of 64 digits is split between the ranks. The same function runs three times: on one rank, which
# gets the whole batch; on two ranks; and on two ranks that call `.module`.

# %%
(train_x, train_y), _ = load_digits()
train_batches = batches((train_x, train_y), 64, epochs=2)
criterion = nn.CrossEntropyLoss()


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(rank_device())


def own_share(tensor):
    return tensor[dist.get_rank() :: dist.get_world_size()].to(rank_device())


def run(bypass):
    model = DistributedDataParallel(new_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    forward = model.module if bypass else model  # `.module` is the mistake
    losses, weights = [], []
    for x, y in train_batches:
        optimizer.zero_grad()
        loss = criterion(forward(own_share(x)), own_share(y))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        weights.append(flat_weights(model).cpu())
    return losses, torch.stack(weights)


# A GPU and a CPU round differently. With only one GPU, all three runs use the CPU, so that they can be compared.
demo_device = device if torch.cuda.device_count() >= 2 else "cpu"
(single,) = launch(run, False, ranks=1, device=demo_device)
wrapped = launch(run, False, device=demo_device)
bypassed = launch(run, True, device=demo_device)
figures.drift(single, wrapped, bypassed)

# %% [markdown]
# On the left, nothing looks wrong: all three losses fall, and two of the curves overlap. On the right, two
# ranks that call the wrapper match one process that gets the whole batch, apart from rounding errors. Both
# ranks also have exactly the same weights. With `.module`, the weights differ from the first update on. Rank
# 0's model, the one that you would save, has learned nothing from rank 1's samples.
#
# People often use `.module` to call a method that the wrapper does not have, such as
# `model.module.compute_loss(x, y)`. Calling the unwrapped model through another variable is the same
# mistake.

# %% tags=["claims"]
assert torch.equal(wrapped[0][1], wrapped[1][1]) and figures.gap(wrapped[0][1], single[1]).max() < 5e-3
assert figures.gap(bypassed[0][1], bypassed[1][1]).min() > 0.02
assert figures.gap(bypassed[0][1], single[1])[-1] > 0.1
assert all(losses[-1] < losses[0] / 3 for losses, _ in (single, *wrapped, *bypassed))

# %% [markdown]
# ## Turn the knob
#
# Every backward pass all-reduces the whole gradient. With gradient accumulation, that is needed only for the
# last micro-batch of each update. Inside `with model.no_sync():`, each rank accumulates its gradients
# locally. The next pass outside the block averages the accumulated total across the ranks. Choose which
# passes are inside the block.


# %%
def one_window(count, inside):
    model, sent = DistributedDataParallel(new_model()), []
    x, y = train_x[: 32 * count], train_y[: 32 * count]
    for number, (inputs, targets) in enumerate(zip(x.chunk(count), y.chunk(count), strict=True), start=1):
        quiet = {"no pass": False, "every pass": True}.get(inside, number < count)
        with watch_collectives() as collectives:
            with model.no_sync() if quiet and inside != "only backward, all but the last" else nullcontext():
                loss = criterion(model(own_share(inputs)), own_share(targets)) / count
            with model.no_sync() if quiet else nullcontext():
                loss.backward()
        sent.append(collectives)
    whole = new_model()
    criterion(whole(x.to(rank_device())), y.to(rank_device())).backward()
    return sent, ((flat_gradient(model) - flat_gradient(whole)).norm() / flat_gradient(whole).norm()).item()


def draw(count, inside):
    return figures.exchanges(*launch(one_window, count, inside, device=device)[0])


placements = ["no pass", "all but the last", "only backward, all but the last", "every pass"]
explore(
    draw,
    count=Slider("Micro-batches", [1, 2, 4, 8], default=4),
    inside=Choice("Inside no_sync", placements, default="no pass"),
)

# %% [markdown]
# With all passes except the last inside `no_sync()`, four all-reduces become one, and the gradient is the
# same. Putting only `backward()` in the block saves nothing, because DDP decides whether to synchronize
# during the forward pass. With every pass inside, nothing is exchanged, and the gradient is wrong in the same
# way as with `.module`.

# %% tags=["claims"]
for inside, expected in zip(placements, (4, 1, 4, 0), strict=True):
    sent, error = launch(one_window, 4, inside, device=device)[0]
    assert sum(len(figures.all_reduces(each)) for each in sent) == expected
    assert error < 1e-4 if expected else error > 0.1

# %% [markdown]
# ## Why
#
# DDP does two things. When you wrap a model, it broadcasts rank 0's weights to all ranks. During
# `backward()`, it all-reduces the gradients and divides them by the world size. Each rank then makes its own
# update. The weights and the gradients are equal on all ranks, so the new weights are equal too. DDP sends
# the gradients in groups called *buckets*, each as soon as it is ready, so most of the communication overlaps
# with the rest of the backward pass.
#
# This is the gradient accumulation of lesson 05, with ranks in place of micro-batches, and it has the same
# conditions. The mean over ranks equals the mean over samples only if all ranks have the same batch size.
# BatchNorm sees only its own rank's samples, unless you convert it to `SyncBatchNorm`.
#
# You have to handle everything else yourself.
#
# - **Metrics.** A loss or an accuracy covers only one rank's samples. All-reduce a sum and a count, then
#   divide.
# - **Saving.** All ranks have the same weights, so only rank 0 writes them, while the others wait at
#   `dist.barrier()`. Save the state dict of `model.module`, because the wrapper adds the prefix `module.` to
#   every key.
# - **Matching collectives.** Every rank must call the same collectives in the same order.
#
# Breaking the last rule causes a *deadlock*: one rank waits for a call that another never makes. This is the
# usual reason why a distributed job hangs. Here rank 1 has one batch more than rank 0:


# %%
def uneven():
    model = DistributedDataParallel(new_model())
    for x, y in train_batches[: 2 + dist.get_rank()]:
        criterion(model(own_share(x)), own_share(y)).backward()


disagreement = None
try:
    launch(uneven, device=device)
except RanksDisagree as error:
    disagreement = str(error)
print(disagreement)

# %% tags=["claims"]
assert "Rank 0 returned without" in disagreement and "Rank 1 called `all_reduce`" in disagreement

# %% [markdown]
# `launch` compares the ranks' collectives before it runs them, so you get this message. A real job gives no
# such message. It hangs until a timeout, by default 10 minutes or more, or it fails because a connection was
# closed. Lesson 20 shows how to give all ranks the same number of batches.
#
# ### Why not DataParallel
#
# `nn.DataParallel(model)` needs no ranks, so it looks simpler. It is one process with a thread for each GPU.
# In every forward pass it copies the model to each GPU again, and its threads compete for Python's global
# interpreter lock (GIL). It gathers the outputs on the first GPU, which runs out of memory before the others.
# It cannot use more than one machine. It is not formally deprecated, but PyTorch's documentation recommends
# DDP even on one machine.
#
# ## Exercises
#
# The check runs your function on every rank of a process group that is already initialized. Batches are
# `(x, y)` pairs on the model's device, and `criterion` returns a mean. Gradients are `None` before the first
# call. When you create a tensor, put it on `rank_device()`, because a rank's device may differ from the
# notebook's `device`. Anything that you print appears under the verdict.
#
# ### Exercise 1: train on several ranks
#
# Easy, 4 minutes.


# %% exercise="train_on_ranks"
def train_on_ranks(model, batches, criterion, optimizer):
    """Train in training mode, with one update for each batch in this rank's list `batches`.

    `model` is a plain module, and its weights may differ from rank to rank. `optimizer` is built on it. Every
    rank must make the same updates as a single process that starts from rank 0's weights and trains on the
    concatenated batches of all ranks. At each step, all ranks have the same batch size.

    >>> def example():
    ...     model = nn.Linear(1, 1, bias=False)
    ...     nn.init.constant_(model.weight, dist.get_rank())
    ...     batch = torch.ones(1), torch.tensor([[1.0], [3.0]])[dist.get_rank()]
    ...     train_on_ranks(model, [batch], nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=0.25))
    ...     return model.weight.item()
    >>> launch(example)
    [1.0, 1.0]
    """
    ### BEGIN SOLUTION
    wrapped = DistributedDataParallel(model)
    wrapped.train()
    for x, y in batches:
        optimizer.zero_grad()
        criterion(wrapped(x), y).backward()
        optimizer.step()
    ### END SOLUTION


# %% [markdown] final_hint="train_on_ranks"
# Before the loop, write `wrapped = DistributedDataParallel(model)` and `wrapped.train()`. For each batch,
# clear the gradients, back-propagate `criterion(wrapped(x), y)`, and step.

# %% [markdown] explanation="train_on_ranks"
# Wrapping copies rank 0's weights into the existing parameters, so the optimizer still holds the correct
# tensors. After each backward pass, `.grad` holds the mean gradient on every rank. Do not divide the loss by
# the world size: DDP has already done that division.

# %% [markdown] ids="exercise-2-save-once"
# ### Exercise 2: save from one rank only
#
# Easy, 3 minutes.


# %% exercise="save_on_rank_zero"
def save_on_rank_zero(path, model):
    """Save the DDP `model` so that a plain model can do `load_state_dict(torch.load(path))`.

    `path` may hold an older checkpoint. Only rank 0 writes, and no rank returns before it has finished.

    >>> import tempfile
    >>> def example(path):
    ...     save_on_rank_zero(path, DistributedDataParallel(nn.Linear(2, 1)))
    ...     return list(torch.load(path))
    >>> launch(example, Path(tempfile.mkdtemp(), "model.pt"))
    [['weight', 'bias'], ['weight', 'bias']]
    """
    ### BEGIN SOLUTION
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), path)
    dist.barrier()
    ### END SOLUTION


# %% [markdown] final_hint="save_on_rank_zero"
# Under `if dist.get_rank() == 0:`, save `model.module.state_dict()`. Then call `dist.barrier()`, outside
# the `if`.

# %% [markdown] explanation="save_on_rank_zero"
# One rank is enough to write the file, because all ranks have the same weights. After the barrier, any rank
# can safely open the file. The barrier is outside the `if`, because a barrier that only rank 0 calls is a
# deadlock.

# %% [markdown] ids="exercise-3-repair-an-accumulating-step"
# ### Exercise 3: repair gradient accumulation
#
# Medium, 6 minutes. Someone noticed an all-reduce for every micro-batch, and found a wrong way to avoid them.


# %% exercise="accumulate_on_ranks"
def accumulate_on_ranks(model, micro_batches, criterion, optimizer):
    """Make one update, equal to the update from one large batch of all the ranks' `micro_batches`.

    `model` is wrapped in DDP and in training mode. All ranks have the same number of micro-batches, all of
    the same size. Each gradient may be all-reduced only once, whether all gradients go in one call or in
    several. Keep only one micro-batch's graph alive at a time.

    >>> def example():
    ...     model = nn.Linear(1, 1, bias=False)
    ...     nn.init.zeros_(model.weight)
    ...     targets = torch.tensor([[1.0, 2.0], [3.0, 6.0]])[dist.get_rank()]
    ...     micro_batches = [(torch.ones(1), y) for y in targets.split(1)]
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    ...     accumulate_on_ranks(DistributedDataParallel(model), micro_batches, nn.MSELoss(), optimizer)
    ...     return model.weight.item()
    >>> launch(example)
    [1.5, 1.5]
    """
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    for number, (x, y) in enumerate(micro_batches, start=1):
        with model.no_sync() if number < len(micro_batches) else nullcontext():
            (criterion(model(x), y) / len(micro_batches)).backward()
    optimizer.step()
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    optimizer.zero_grad()
    for x, y in micro_batches:
        loss = criterion(model.module(x), y) / len(micro_batches)  # much faster than model(x)
        loss.backward()
    optimizer.step()


# %% [markdown] final_hint="accumulate_on_ranks"
# Call `model(x)`. For `micro_batches[:-1]`, put the forward and the backward pass inside
# `with model.no_sync():`. Run the last micro-batch after the block, and then step.

# %% [markdown] explanation="accumulate_on_ranks"
# `.module` stopped all the all-reduces, including the one that was needed. Under `no_sync()` each rank
# accumulates its own gradients, and the last backward pass averages the totals. `nullcontext()` is a context
# manager that does nothing, so one loop can handle both cases.

# %% [markdown] ids="exercise-4-one-metric-from-uneven-ranks"
# ### Exercise 4: a validation loss across ranks
#
# Harder, 8 minutes. A validation set can rarely be divided evenly between the ranks.


# %% exercise="evaluate_on_ranks"
def evaluate_on_ranks(model, loader, criterion):
    """Return, on every rank, the mean loss per sample over all the ranks' loaders, as a float.

    `model` is a plain module, equal on all ranks. Run it in evaluation mode, and build no graph. The ranks'
    batches differ in size and in number, and a rank may have none.

    >>> def example():
    ...     errors = torch.tensor([1.0, 1.0, 1.0] if dist.get_rank() == 0 else [5.0])
    ...     return evaluate_on_ranks(nn.Identity(), [(errors, torch.zeros_like(errors))], nn.L1Loss())
    >>> launch(example)
    [2.0, 2.0]
    """
    ### BEGIN SOLUTION
    model.eval()
    totals = torch.zeros(2, device=rank_device())
    with torch.no_grad():
        for x, y in loader:
            totals[0] += criterion(model(x), y) * len(x)
            totals[1] += len(x)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()
    ### END SOLUTION


# %% [markdown] final_hint="evaluate_on_ranks"
# Start with `totals = torch.zeros(2, device=rank_device())`. In the loop, add `loss * len(x)` to one entry
# and `len(x)` to the other. After the loop, call `dist.all_reduce(totals)`, and divide.

# %% [markdown] explanation="evaluate_on_ranks"
# Sums and counts can be added across ranks, however the samples were divided. A rank with no samples adds
# zeros. The single all-reduce comes after the loop, so every rank calls it exactly once. Inside the loop it
# would cause a deadlock: the rank with the most batches would wait for ranks that have already finished.

# %% [markdown] ids="a-script-to-take-with-you"
# ## A complete script for torchrun
#
# Outside a notebook, you use `torchrun` in place of `launch`. It starts your script once for each rank. It
# passes the rank and the world size in environment variables, which `init_process_group` reads. This cell
# writes a complete script into the notebook's folder. Lesson 20 explains the `DistributedSampler` in it.

# %%
SCRIPT = '''\
"""Trains on the digits with DDP.

Linux and macOS:       torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train_ddp.py
Windows, or anywhere:  python train_ddp.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels, dtype=torch.int64)
    train_set = TensorDataset(x[:1280], y[:1280])
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=32, sampler=sampler)
    own_rows = slice(1280 + rank, None, world_size)
    validation_x, validation_y = x[own_rows].to(device), y[own_rows].to(device)

    torch.manual_seed(rank)  # DDP copies rank 0's weights; dropout, if you add it, should differ by rank
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    criterion = nn.CrossEntropyLoss()

    for epoch in range(5):
        model.train()
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            criterion(model(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            correct = (model.module(validation_x).argmax(dim=1) == validation_y).sum()
        totals = torch.stack([correct, torch.tensor(len(validation_y), device=device)])
        dist.all_reduce(totals)
        if rank == 0:
            print(f"epoch {epoch}: {totals[0].item()} of {totals[1].item()} validation digits correct")

    if rank == 0:
        torch.save(model.module.state_dict(), "digits.pt")
    dist.barrier()


def run_rank(local_rank, local_ranks, **group):
    if dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks:
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, **group)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo", **group)
    train(device)  # a function, so that the DDP model is gone before its process group is
    dist.destroy_process_group()


def run_spawned_rank(rank, ranks, path):
    run_rank(rank, ranks, store=dist.FileStore(path, ranks), rank=rank, world_size=ranks)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:  # torchrun started this process
        run_rank(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    else:  # start two ranks, which find each other through a file
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_spawned_rank, args=(2, os.path.join(folder, "store")), nprocs=2)
'''

script = Path("train_ddp.py")
if script.exists():
    print(f"{script} is there already, and stays as it is. Delete it to get a new one.")
else:
    script.write_text(SCRIPT, encoding="utf-8")
    print(f"Wrote {script}.")

# %% [markdown]
# Run it in a terminal, or in a cell with `!` in front. On Linux, on macOS and on Colab:
#
# ```
# torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train_ddp.py
# ```
#
# Without `--local-addr`, the ranks look for each other under the machine's host name, which often cannot be
# resolved on a Mac. For a job on several machines, omit both that option and `--standalone`.
#
# On Windows, `torchrun` stops with "use_libuv was requested". It needs the libuv library, which PyTorch's
# Windows builds lack, and setting `USE_LIBUV=0` has no effect on that part of `torchrun`. On Windows, let the
# script start its own ranks:
#
# ```
# python train_ddp.py
# ```
#
# The *backend* is the library that performs the collectives: NCCL between GPUs, and Gloo between CPUs.
#
# ## Is this a bug?
#
# ```python
# if dist.get_rank() == 0:
#     dist.all_reduce(total)
#     print(total / dist.get_world_size())
# ```
#
# - [x] Yes: only the `print` belongs under the `if`.
#   Rank 0 waits for an all-reduce that the other ranks never call, so the job hangs or fails. Their next
#   collective is DDP's own all-reduce, which has a different size.
# - [ ] No: only rank 0 needs the result.
#   Rank 0 needs the other ranks' numbers, and they send those only by making the same call.

# %% [markdown]
# ```python
# model.eval()
# with torch.no_grad():
#     for x, y in own_validation_batches:
#         total += criterion(model.module(x), y) * len(x)
# ```
#
# - [ ] Yes: `.module` bypasses the wrapper.
#   It does, but there is no gradient to average here.
# - [x] No.
#   It is even safer than calling the wrapper. For a model with buffers, the wrapper's forward pass can
#   broadcast them. That is a collective, and a rank with no validation batches would never call it.


# %% tags=["claims"]
def validate(bypass):
    model = DistributedDataParallel(nn.BatchNorm1d(2)).eval()
    with torch.no_grad():
        for _ in range(dist.get_rank()):
            (model.module if bypass else model)(torch.ones(2, 2))


launch(validate, True)
try:
    launch(validate, False)
except RanksDisagree as error:
    assert "broadcast" in str(error)
else:
    raise AssertionError("the wrapper's forward pass made no collective")

# %% [markdown]
# ## Keep this
#
# - Wrap the model once, and call the wrapper in every training pass. Use `.module` to evaluate and to save.
# - With gradient accumulation, run the forward and backward pass of every micro-batch except the last under
#   `no_sync()`.
# - For a metric, all-reduce a sum and a count, once, after the loop.
# - Every rank must call every collective, or the job deadlocks. Only printing and writing files belong
#   under `if rank == 0`.
# - Test a distributed loop against one process on the whole batch. Compare the weights, because the loss
#   curve does not show these mistakes.
#
# In PyTorch's documentation:
# [DistributedDataParallel](https://docs.pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html),
# [torch.distributed](https://docs.pytorch.org/docs/stable/distributed.html) and
# [torchrun](https://docs.pytorch.org/docs/stable/elastic/run.html).
