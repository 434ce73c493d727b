# %% [markdown]
# # 34. Capstone: a training script to keep
#
# *One script that trains a small GPT, and gives the same model however it is split or restarted.*
#
# Your job runs on a cluster that stops it every few hours. It saves the model and the optimizer, resumes
# without a loss spike, and reaches a lower training loss than the run that was never stopped. But the model
# that it produces is worse.
#
# About 40 minutes. It builds on lessons 05, 12, 13, 18, 19 and 24. You write three stages of a training script,
# repair the loop that joins them, and leave with a `train.py` made from your own answers. You need no GPU.

# %% tags=["setup"]
import argparse
import json
import math
import os
import sys
import tempfile
import zlib
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autograder import check, choose_device, hint, solution
from autograder.study.script import write_script, write_unless_there
from autograder.visuals import Slider, explore, load_text
from autograder.visuals import capstone as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## The model and the data
#
# These two cells are the start of your script. The model is a GPT: a stack of causal transformer blocks that
# predicts the next token. A token is one byte, so any text in any language works without a tokenizer.

# %% given="gpt"
VOCABULARY = 256  # a token is a byte


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each is (batch, heads, time, width of a head)
        # Padding is on the right, so the causal mask already hides it from every real token.
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Maps tokens of shape (batch, time) to logits of shape (batch, time, VOCABULARY)."""

    def __init__(self, context, width, depth, heads, dropout):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)  # the default of 1 would dominate the blocks' outputs

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


# %% [markdown]
# Each paragraph is cut into *rows* of equal length. Its last row is filled up with padding, so rows hold
# different numbers of tokens, as the examples of any fine-tuning set do.

# %% given="rows"
IGNORE = -100  # marks padding; F.cross_entropy skips this target by default


def to_rows(text, context):
    """Cut each paragraph into rows of `context + 1` bytes, padded with IGNORE. Blank lines end paragraphs."""
    rows = []
    for paragraph in filter(str.strip, text.split("\n\n")):
        tokens = torch.tensor(list(f"\n{paragraph}\n\n".encode()), dtype=torch.int16)
        padding = -(len(tokens) - 1) % context
        rows.append(F.pad(tokens, (0, padding), value=IGNORE).unfold(0, context + 1, context))
    return torch.cat(rows) if rows else torch.empty(0, context + 1, dtype=torch.int16)


def to_batches(rows, size, device):
    """Return a list of `(x, y)` on `device`, each of at most `size` rows. `y` is the token after `x`."""
    rows = rows.to(device, non_blocking=True).long()
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    return [(part[:, :-1].clamp(min=0), part[:, 1:].contiguous()) for part in parts]


# %% [markdown]
# The text is Lewis Carroll's two Alice books, as transcribed by Project Gutenberg's volunteers. The last tenth is
# *held out*: the model is scored on it, and never trained on it.

# %%
alice = load_text().replace("\n", "\n\n")
short_rows = to_rows(alice, context=32)
cut = len(short_rows) * 9 // 10
((x, y),) = to_batches(to_rows("Off with her head!", context=24), size=1, device="cpu")
print(f"{len(alice):,} characters make {len(short_rows):,} rows of 32 tokens. A row of 24:")
print("x:", *x[0].tolist())
print("y:", *y[0].tolist())

# %% tags=["claims"]
assert bytes(y[y != IGNORE].tolist()) == b"Off with her head!\n\n" and torch.equal(x[0, 1:21], y[0, :20])

# %% [markdown]
# ## Predict
#
# Many training scripts have this shape. This one is stopped every 20 steps, just after a checkpoint, and started
# again.
#
# ```python
# torch.manual_seed(0)
# model, optimizer, done = build_or_resume()
# for step in range(done, 400):
#     rows = train_rows[torch.randint(len(train_rows), (16,))]
#     ...
# ```
#
# How does it end, compared with a run that was never stopped? Decide first, then click your answer.
#
# - [ ] The same, bit for bit.
#   The weights and the optimizer are restored. But the random number generator, which picks the rows, is
#   reset to its seed.
# - [ ] With slightly different weights, and about the same losses.
#   That would be true with a new seed at each start. Here every start produces the same random numbers.
# - [x] With a lower training loss, and a higher held-out loss.
#   Every start draws the same 20 batches. The model memorises those, and never sees the rest of the text.
# - [ ] With both losses higher, after a spike at each restart.
#   A loss spike comes from lost optimizer state. This run restores that state.
#
# ## Watch it break


# %%
def small_gpt():
    return GPT(context=32, width=48, depth=1, heads=4, dropout=0.0).to(device)


def mean_loss(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


def restarted_every(interval):
    (held_out,) = to_batches(short_rows[cut::4], cut, device)
    history = figures.History()
    saved = None
    for done in range(0, 400, interval):  # each round stands for a new process
        torch.manual_seed(0)  # the mistake: the order of the data depends on when the process started
        model = small_gpt()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        for step in range(done, done + interval):
            chosen = torch.randint(cut, (16,))
            (batch,) = to_batches(short_rows[chosen], 16, device)
            optimizer.zero_grad()
            loss = mean_loss(model, *batch)
            loss.backward()
            optimizer.step()
            history.add_step(loss.detach(), chosen)
            if (step + 1) % 20 == 0:
                with torch.no_grad():
                    history.add_held_out(mean_loss(model, *held_out))
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return history


unbroken = restarted_every(400)
restarted = restarted_every(20)
figures.restarts(unbroken, restarted)

# %% [markdown]
# On the left, the restarted run looks like the better one. In the middle, its held-out loss stops falling and
# starts to rise: the model overfits. The right panel shows the cause: after step 20 it never sees a new row.
# A real job is stopped less often, and repeats thousands of batches instead of 20, so the damage is smaller
# and harder to find.

# %% tags=["claims"]
assert restarted.training[-1] < unbroken.training[-1] - 0.3
assert restarted.held_out[-1] > unbroken.held_out[-1] + 0.3
assert restarted.held_out[-1] > min(restarted.held_out) + 0.2
assert restarted.rows_seen[19] == restarted.rows_seen[-1] < unbroken.rows_seen[-1] / 10

# %% [markdown]
# ## Turn the knob
#
# A restart should not change a run, and neither should the hardware. Here one batch of 32 rows is divided
# between the ranks, and each rank's share is cut into micro-batches. DDP takes the plain mean of the ranks'
# gradients, so one process can work out what it would give. Three ways to scale the losses are compared with
# the whole batch.

# %%
torch.manual_seed(0)
probed = small_gpt()
one_batch = to_rows(alice, context=32)[torch.randperm(cut)[:32]]


def gradient_of(x, y):
    probed.zero_grad()
    mean_loss(probed, x, y).backward()
    return figures.flat_gradient(probed)


def split_up(ranks, micro_batch_size):
    shares = [to_batches(one_batch[rank::ranks], micro_batch_size, device) for rank in range(ranks)]
    tokens = torch.tensor([[(y != IGNORE).sum().item() for _, y in share] for share in shares])
    gradients = torch.stack([gradient_of(*batch) for share in shares for batch in share]).cpu()
    weights = {
        "each micro-batch equally": torch.ones(tokens.shape) / tokens.numel(),
        "by tokens, within a rank": tokens / tokens.sum(dim=1, keepdim=True) / ranks,
        "by tokens, over all ranks": tokens / tokens.sum(),
    }
    whole = gradient_of(*to_batches(one_batch, 32, device)[0]).cpu()
    return tokens, {name: figures.error(each.flatten() @ gradients, whole) for name, each in weights.items()}


explore(
    lambda **split: figures.token_weights(*split_up(**split)),
    ranks=Slider("Ranks", [1, 2, 4, 8, 16], default=8),
    micro_batch_size=Slider("Rows in a micro-batch", [1, 2, 4, 8], default=2),
)

# %% [markdown]
# Weighting by the tokens within a rank, as in lesson 05, is exact on one rank and wrong on several. With one
# micro-batch on each rank, it is no better than giving all micro-batches the same weight. Only the token
# count over all ranks gives the same gradient for every split.

# %% tags=["claims"]
alike, within, overall = split_up(8, 2)[1].values()
assert alike > 0.03 and within > 0.02 and overall < 1e-4
alike, within, overall = split_up(1, 2)[1].values()
assert alike > 0.03 and within < 1e-4 and overall < 1e-4
alike, within, overall = split_up(8, 4)[1].values()
assert abs(alike - within) < 1e-4 and overall < 1e-4

# %% [markdown]
# ## Why
#
# With both mistakes, the result depends on something that is not a setting of the run: when the process
# started, or how many GPUs it had. A script that you can trust keeps the following promises, and you can test
# each of them.
#
# | Promise | How your script keeps it | Lessons |
# |:--|:--|:--|
# | The gradient is that of one large batch | Sum the tokens' losses, and divide by the tokens of all micro-batches on all ranks | 05, 19 |
# | A resumed run is the same, bit for bit | Save the model, the optimizer, the scheduler and the step. Compute everything else from the step. | 17, 18 |
# | Two ranks match one process | Choose the whole batch first, and then divide it between the ranks | 19, 20 |
# | The GPU does not wait for Python | Read a tensor's value only for a report | 12 |
# | It learns | Watch the loss on held-out text, in evaluation mode | 06, 09 |
#
# Lesson 18 saved each generator's state. There is a shorter way when your own loop draws the numbers: compute a
# seed from the run's seed and the step. Then there is no state to save, not even one for each rank.
#
# The promises have two limits. Ranks draw their own dropout masks, so two ranks match one only without
# dropout, and apart from rounding errors. And some GPU kernels are *nondeterministic*: they add numbers in no
# fixed order. So identical results on a GPU need `torch.use_deterministic_algorithms(True)`, which your
# script offers as `--deterministic`.
#
# ## Exercises
#
# Exercises 1 to 3 are the stages, each graded alone. Exercise 4 calls your stages, and is graded as a whole run.
# The checks start real ranks, so the first of those takes some seconds.
#
# Your answers go into `train.py`, with any helpers and imports that you add. That file cannot import this
# course's package, so take the device from a tensor or from the model, and not from the notebook's `device`.
# You may use these four functions, which work with and without ranks:


# %% given="tools"
def rank_and_world_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_ranks(tensor):
    """Return the sum of all ranks' tensors, without a graph. Every rank has to make this call."""
    total = tensor.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


def seed_from(*numbers):
    """Mix integers into one seed. With a plain sum, seed 1 at step 0 would repeat seed 0 at step 1."""
    return zlib.crc32(repr(numbers).encode())


def save_atomically(state, path):
    """Save `state` so that a process that is killed while it saves leaves the previous file intact."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


# %% [markdown] ids="exercise-1-the-rows-of-a-step"
# ### Exercise 1: choose the data rows for each step
#
# Medium, 6 minutes. This function takes the place of a sampler, and has no state to lose.


# %% exercise="rows_for_step"
def rows_for_step(count, batch_size, seed, step, rank, world_size):
    """Return the indices of this rank's rows for a step, as a list or a 1-D CPU tensor. Steps count from 0.

    An epoch has `count // batch_size` steps, and uses no row twice. It shuffles all `count` rows, and the
    rows that are left over at its end are not used in that epoch. Changing only the epoch, or only the seed,
    changes the shuffle. A step has the same `batch_size` rows for any `world_size`, and each rank gets an
    equal share of them. `batch_size` is a multiple of `world_size`. The result depends only on the arguments,
    and the global random number generators are not changed.

    >>> whole = rows_for_step(10, 4, seed=0, step=0, rank=0, world_size=1)
    >>> first, second = (rows_for_step(10, 4, seed=0, step=0, rank=rank, world_size=2) for rank in (0, 1))
    >>> len(whole), len(first), sorted([*first, *second]) == sorted(whole)
    (4, 2, True)
    """
    ### BEGIN SOLUTION
    epoch, position = divmod(step, count // batch_size)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed_from(seed, epoch)))
    batch = order[position * batch_size : (position + 1) * batch_size]
    return batch[rank::world_size]
    ### END SOLUTION


# %% [markdown] final_hint="rows_for_step"
# `divmod(step, count // batch_size)` gives the epoch and the position in it. Shuffle with `torch.randperm` and
# `generator=torch.Generator().manual_seed(seed_from(seed, epoch))`. Slice the step's batch out of that order, and
# return `batch[rank::world_size]`.

# %% [markdown] explanation="rows_for_step"
# Every rank computes the same shuffle, because the rank is not in its seed, and takes its share only at the
# end. A resumed run needs nothing but the step, even on a different number of GPUs. Shuffling again at each
# step costs little until there are millions of rows. Then keep the current epoch's order in a cache.

# %% [markdown]
# ### Exercise 2: one update
#
# Harder, 12 minutes. Each micro-batch is an `(x, y)` from `to_batches`, on the model's device, with at least
# one target that is not `IGNORE`. The check's models have their own vocabulary sizes, and may be in training
# or evaluation mode.


# %% exercise="update_on_tokens"
def update_on_tokens(model, micro_batches, optimizer, scheduler, max_norm, bf16):
    """Make one update in training mode, from the mean cross-entropy of all targets that are not IGNORE.

    The mean covers all `micro_batches` of all ranks. Its gradient is clipped to `max_norm`, and the scheduler
    steps once for each update. If `bf16` is true, use bfloat16 autocast, with the loss in float32. Only one
    micro-batch's graph is alive at a time, and the host (the CPU) never reads a tensor's value. With several
    ranks, `model` is wrapped in DDP, and all ranks have the same number of micro-batches. The gradients are
    then all-reduced only once.

    Return the mean on every rank, as a tensor without a graph.

    >>> model = nn.Embedding.from_pretrained(torch.zeros(256, 256), freeze=False)  # all logits are 0
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    >>> micro_batches = to_batches(to_rows("Off with her head!", context=8), 2, "cpu")
    >>> update_on_tokens(model, micro_batches, optimizer, scheduler, max_norm=1.0, bf16=False)  # ln(256)
    tensor(5.5452)
    """
    ### BEGIN SOLUTION
    _, world_size = rank_and_world_size()
    tokens = sum_over_ranks(sum((y != IGNORE).sum() for _, y in micro_batches))
    model.train()
    optimizer.zero_grad()
    mean = 0
    for number, (x, y) in enumerate(micro_batches, start=1):
        with model.no_sync() if world_size > 1 and number < len(micro_batches) else nullcontext():
            with torch.autocast(x.device.type, dtype=torch.bfloat16, enabled=bf16):
                share = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / tokens
            (share * world_size).backward()  # DDP divides by the world size, and `tokens` already has
        mean += share.detach()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    scheduler.step()
    return sum_over_ranks(mean)
    ### END SOLUTION


# %% [markdown] final_hint="update_on_tokens"
# Before the loop, count `(y != IGNORE).sum()` over the micro-batches, and pass that tensor to `sum_over_ranks`.
# For each micro-batch, divide the cross-entropy with `reduction="sum"` by the count, under autocast. Outside
# autocast, back-propagate that share times the world size. With ranks, all but the last micro-batch run under
# `model.no_sync()`. Then clip, step, step the scheduler, and return the detached shares, summed over the ranks.

# %% [markdown] explanation="update_on_tokens"
# The shares of all ranks add up to the mean loss. So the ranks' gradients have to be added, but DDP averages
# them. Multiplying by `world_size` turns that average into the sum. The token count stays a tensor, so the
# CPU never waits for the GPU. Clipping comes after the last backward pass, when every rank has the same
# complete gradient, so all ranks clip by the same factor.

# %% [markdown]
# ### Exercise 3: the held-out loss
#
# Easy, 5 minutes. The batches have the same form as in exercise 2.


# %% exercise="held_out_loss"
def held_out_loss(model, batches):
    """Return the mean cross-entropy of all ranks' targets that are not IGNORE, as a float on every rank.

    `model` is a plain module. Run it in evaluation mode and in float32, and build no graph. The ranks' lists
    of batches differ in length, and one may be empty. Do not read a tensor's value in each batch.

    >>> model = nn.Embedding.from_pretrained(torch.zeros(256, 256))  # all logits are 0, so the loss is ln(256)
    >>> round(held_out_loss(model, to_batches(to_rows("Off with her head!", context=8), 2, "cpu")), 3)
    5.545
    """
    ### BEGIN SOLUTION
    model.eval()
    totals = torch.zeros(2, device=next(model.parameters()).device)
    with torch.no_grad():
        for x, y in batches:
            totals[0] += F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
            totals[1] += (y != IGNORE).sum()
    loss, tokens = sum_over_ranks(totals).tolist()
    return loss / tokens
    ### END SOLUTION


# %% [markdown] final_hint="held_out_loss"
# Start with `torch.zeros(2, device=next(model.parameters()).device)`. Under `model.eval()` and `torch.no_grad()`,
# add each batch's cross-entropy with `reduction="sum"` to one entry, and `(y != IGNORE).sum()` to the other. After
# the loop, call `sum_over_ranks` once, and divide.

# %% [markdown] explanation="held_out_loss"
# Sums and counts add up however the rows were divided, so the result does not change with the batch size or the
# number of ranks. The model is left in evaluation mode, which is safe because each update sets its own mode.

# %% [markdown]
# ### Exercise 4: the whole run
#
# Harder, 14 minutes. A colleague wrote this loop around your three stages. It trains, and its loss falls.
# Make it keep every promise of its docstring. The rows come from `to_rows`, and `config` has these
# attributes:
#
# | Attribute | Is |
# |:--|:--|
# | `steps`, `report_every` | The number of updates in the whole run, and between two reports |
# | `batch_size`, `micro_batch_size` | The rows in one update over all ranks, and the maximum in one forward pass |
# | `seed`, `max_norm`, `bf16` | The settings for your stages |
# | `checkpoint` | A `Path`, in a folder that exists |
#
# The check runs tiny models. It stops a run between two checkpoints, and starts it again as a new process
# would: with a new model, optimizer and scheduler, and with the global generators given the same seed on all
# ranks. It compares two ranks with one process. Finally, it trains for 60 steps on the Alice books, where the
# held-out loss has to fall below 3.0. An untrained model scores about 5, and the frequencies of the letters
# alone give 3.16.


# %% exercise="fit_gpt"
def fit_gpt(model, optimizer, scheduler, train_rows, held_out_rows, config, report):
    """Train the plain `model` until `config.steps` updates are done, and return its held-out loss.

    After every `config.report_every` updates, and after the last update, only rank 0 replaces
    `config.checkpoint` atomically, and calls `report(updates done, that update's loss, held-out loss)` with
    an int and two floats. In the other steps the host reads no tensor's value.

    If the checkpoint exists, the run resumes from it, and ends with the same weights, bit for bit, as a run
    that never stopped. A run that was already finished makes no update, and still returns its held-out loss.
    Each step and each rank has its own dropout masks. Without dropout, several ranks match one process.

    >>> import tempfile, types
    >>> config = types.SimpleNamespace(
    ...     steps=5, report_every=2, batch_size=2, micro_batch_size=1, seed=0, max_norm=1.0, bf16=False
    ... )
    >>> config.checkpoint = Path(tempfile.mkdtemp(), "checkpoint.pt")
    >>> model = nn.Embedding(256, 256)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    >>> rows = to_rows("Off with her head!", context=8)
    >>> score = fit_gpt(model, optimizer, scheduler, rows, rows, config, lambda done, *losses: print(done))
    2
    4
    5
    """
    ### BEGIN SOLUTION
    rank, world_size = rank_and_world_size()
    device = next(model.parameters()).device
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    done = 0
    if config.checkpoint.exists():
        saved = torch.load(config.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["done"]

    wrapped = DistributedDataParallel(model) if world_size > 1 else model
    held_out = to_batches(held_out_rows[rank::world_size], config.micro_batch_size, device)
    for step in range(done, config.steps):
        torch.manual_seed(seed_from(config.seed, step, rank))  # for dropout, so it has no state to save
        chosen = rows_for_step(len(train_rows), config.batch_size, config.seed, step, rank, world_size)
        micro_batches = to_batches(train_rows[chosen], config.micro_batch_size, device)
        loss = update_on_tokens(wrapped, micro_batches, optimizer, scheduler, config.max_norm, config.bf16)
        done = step + 1
        if done % config.report_every == 0 or done == config.steps:
            score = held_out_loss(model, held_out)  # every rank takes part
            if rank == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                save_atomically({**state, "done": done}, config.checkpoint)
                report(done, loss.item(), score)
    return held_out_loss(model, held_out)
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    rank, world_size = rank_and_world_size()
    device = next(model.parameters()).device
    torch.manual_seed(seed_from(config.seed, rank))

    start = 0
    if config.checkpoint.exists():
        saved = torch.load(config.checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]

    wrapped = DistributedDataParallel(model) if world_size > 1 else model
    held_out = to_batches(held_out_rows[rank::world_size], config.micro_batch_size, device)

    for step in range(start, config.steps):
        chosen = rows_for_step(len(train_rows), config.batch_size, config.seed, step, rank, world_size)
        micro_batches = to_batches(train_rows[chosen], config.micro_batch_size, device)
        loss = update_on_tokens(wrapped, micro_batches, optimizer, scheduler, config.max_norm, config.bf16)
        last_loss = loss.item()

        if rank == 0 and (step + 1) % config.report_every == 0:
            score = held_out_loss(model, held_out)
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "step": step,
            }
            torch.save(state, config.checkpoint)
            report(step + 1, last_loss, score)

    return held_out_loss(model, held_out)


# %% [markdown] final_hint="fit_gpt"
# Save and load the scheduler too, and save `step + 1`, the number of updates done. Seed inside the loop, from the
# seed, the step and the rank. Call `.item()` only for a report, and report after the last update too. Call
# `held_out_loss` on every rank, and keep only saving and reporting under `if rank == 0`. Use `save_atomically`.

# %% [markdown] explanation="fit_gpt"
# Most scripts are tested in one process that is never stopped, and there these mistakes do not show. A
# restart repeated one update, began the warmup again, and reused the dropout masks of the first steps. On two
# ranks there was a deadlock: rank 0 waited in `held_out_loss` for a rank that had continued training. The
# last updates were never saved, a kill during a save destroyed the only checkpoint, and `.item()` made every
# step wait for the GPU.

# %% [markdown]
# ## Your train.py
#
# What is left is the same in most projects: the settings, the optimizer and its schedule, sampling, and starting
# the ranks. Read it once, since it will be yours.


# %%
@dataclass(frozen=True)
class Config:
    """Each field is also an option, as in --batch-size 64."""

    text: Path
    out: Path = Path("run")  # the folder for the checkpoint and the log
    context: int = 64
    width: int = 96
    depth: int = 2
    heads: int = 4
    dropout: float = 0.05
    steps: int = 1000
    batch_size: int = 32  # rows in one update, over all ranks
    micro_batch_size: int = 16  # rows in one forward pass: lower it if memory runs out
    lr: float = 6e-3
    weight_decay: float = 0.1
    max_norm: float = 1.0
    seed: int = 0
    report_every: int = 100
    prompt: str = ""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    bf16: bool = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    deterministic: bool = False  # equal bits on a GPU too, at some cost in speed
    ranks: int = 1  # processes to start without torchrun

    @property
    def checkpoint(self):
        return self.out / "checkpoint.pt"


def parse_config(arguments):
    parser = argparse.ArgumentParser(description="Train a small GPT on a text file.")
    parser.add_argument("text", type=Path, help="a UTF-8 file, with blank lines between its paragraphs")
    for field in fields(Config)[1:]:
        kind = {"action": argparse.BooleanOptionalAction} if field.type is bool else {"type": field.type}
        option = f"--{field.name.replace('_', '-')}"
        parser.add_argument(option, default=field.default, help="default: %(default)s", **kind)
    config = Config(**vars(parser.parse_args(arguments)))
    for field in fields(Config):
        if field.type is int and field.name != "seed" and getattr(config, field.name) < 1:
            parser.error(f"--{field.name.replace('_', '-')} must be at least 1")
    if not config.text.is_file():
        parser.error(f"there is no file {config.text}")
    if config.width % config.heads:
        parser.error("--width must be a multiple of --heads")
    if config.batch_size % int(os.environ.get("WORLD_SIZE", config.ranks)):
        parser.error("--batch-size must be a multiple of the number of ranks")
    return config


def make_optimizer(model, config):
    """AdamW with no weight decay on biases and norms; a linear warmup, then cosine decay to 10%."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=config.lr, betas=(0.9, 0.95))
    warm_up = max(1, config.steps // 20)

    def factor(step):
        if step < warm_up:
            return (step + 1) / warm_up
        return 0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / max(1, config.steps - warm_up))

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


@torch.no_grad()
def sample(model, prompt, length=400, temperature=0.6):
    """Continue `prompt`, as the start of a paragraph."""
    model.eval()
    written = f"\n{prompt}".encode()
    for _ in range(length):
        start = written.rfind(b"\n\n") + 1  # in training, no row reaches back into another paragraph
        tokens = torch.tensor([list(written[start:][-model.context :])], device=model.head.weight.device)
        probabilities = (model(tokens)[0, -1] / temperature).softmax(dim=-1)
        written += bytes(torch.multinomial(probabilities, 1).tolist())
    return written.decode(errors="replace").strip()


def claim_folder(config, text, rank):
    """Refuse to resume a checkpoint that belongs to another text or other settings."""
    free = {"out", "micro_batch_size", "report_every", "prompt", "device", "bf16", "deterministic", "ranks"}
    settings = {name: value for name, value in asdict(config).items() if name not in free}
    settings["text"] = f"CRC {zlib.crc32(text.encode()):08x}"
    path = config.out / "settings.json"
    if config.checkpoint.exists() and path.exists():
        before = json.loads(path.read_text(encoding="utf-8"))
        if changed := [
            f"{name} {before.get(name)}" for name in settings if before.get(name) != settings[name]
        ]:
            raise SystemExit(f"{config.out} holds a run with {', '.join(changed)}. Choose another --out.")
    elif rank == 0:
        config.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def train(config, device):
    rank, world_size = rank_and_world_size()
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    text = config.text.read_text(encoding="utf-8-sig", errors="replace")
    rows = to_rows(text, config.context)
    cut = len(rows) * 9 // 10  # one block is held out: random rows would have their neighbours in training
    if cut < config.batch_size:
        raise SystemExit(
            f"{config.text} gives {cut} rows to train on. Use more text, or a lower --batch-size."
        )
    claim_folder(config, text, rank)

    torch.manual_seed(config.seed)
    model = GPT(config.context, config.width, config.depth, config.heads, config.dropout).to(device)
    optimizer, scheduler = make_optimizer(model, config)

    def report(step, loss, held_out):
        print(f"step {step:>6}   training loss {loss:.4f}   held-out loss {held_out:.4f}", flush=True)
        with (config.out / "log.jsonl").open("a", encoding="utf-8") as log:
            print(json.dumps({"step": step, "loss": loss, "held_out": held_out}), file=log)

    if rank == 0:
        size = sum(p.numel() for p in model.parameters())
        start = f"resuming {config.checkpoint}" if config.checkpoint.exists() else "starting afresh"
        print(f"{size:,} parameters, {cut:,} rows, {world_size} x {device.type}, {start}", flush=True)
    score = fit_gpt(model, optimizer, scheduler, rows[:cut], rows[cut:], config, report)
    if rank == 0:
        torch.manual_seed(config.seed)
        written = sample(model, config.prompt)
        (config.out / "sample.txt").write_text(written, encoding="utf-8")
        printable = written.encode(sys.stdout.encoding, errors="replace").decode(sys.stdout.encoding)
        print(f"final held-out loss {score:.4f}\n\n{printable}")


def train_on_rank(local_rank, config, store_path=None):
    """The ranks find each other through torchrun, or else through the file at `store_path`."""
    group = {}
    if store_path:
        store = dist.FileStore(store_path, config.ranks)
        group = {"store": store, "rank": local_rank, "world_size": config.ranks}
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", config.ranks))
    if config.device == "cuda" and dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks:
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device, **group)
    else:
        if config.device != "cpu":  # too few GPUs, or no NCCL
            config = replace(config, bf16=False)
        device = torch.device("cpu")
        dist.init_process_group("gloo", **group)
    train(config, device)  # a function, so that the DDP model is gone before its process group is
    dist.barrier()
    dist.destroy_process_group()


def main(arguments=None):
    config = parse_config(arguments)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # torchrun started this process
        train_on_rank(int(os.environ["LOCAL_RANK"]), config)
    elif config.ranks > 1:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train_on_rank, (config, f"{folder}/store"), nprocs=config.ranks)
    else:
        train(config, torch.device(config.device))


# %% [markdown]
# The next cell gathers `main`, and everything that it uses, from the cells that you have run. It checks your
# four answers once more as they appear in that file, and writes `train.py` and `alice.txt` beside the
# notebook. It never replaces a file.

# %%
ABOUT = """Trains a small GPT on a text file. Run the same command again to resume.

One process:             python train.py alice.txt
Two, Linux and macOS:    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py alice.txt
Two, on any system:      python train.py alice.txt --ranks 2
All the options:         python train.py --help
"""
ready = write_script("train.py", ABOUT, globals(), lesson="34")
if ready:
    write_unless_there("alice.txt", alice)

# %% [markdown]
# Now train, for a fraction of the default 1,000 steps. Interrupt the cell and run it again: it resumes from
# its last report.

# %%
if ready:
    steps = 500 if device.type == "cuda" else 150
    options = f"--steps {steps} --report-every 50 --out run_{steps}_steps --device {device}"
    main(["alice.txt", *options.split(), *(["--no-bf16"] if device.type == "cpu" else [])])

# %% tags=["claims"]
assert ready and Config.steps == 1000
log = [json.loads(line) for line in Path(f"run_{steps}_steps/log.jsonl").read_text().splitlines()]
assert log[-1]["step"] == steps and log[-1]["held_out"] < min(2.4, log[0]["held_out"])

# %% [markdown]
# After so few steps the model's output has the layout of the text, and its short words. The full run takes
# about two minutes on a CPU, and most of what it writes are English words. Start it in a terminal, or in a
# cell with `!` in front:
#
# ```
# python train.py alice.txt
# ```
#
# For two ranks, on Linux and macOS:
#
# ```
# torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py alice.txt --out two_ranks
# ```
#
# On Windows, where `torchrun` does not start, as lesson 19 explains:
#
# ```
# python train.py alice.txt --ranks 2 --out two_ranks
# ```
#
# Each rank takes a GPU if there is one for each, and otherwise all use the CPU. A GPU with native bfloat16 gets
# autocast. An older one, such as a T4, trains in float32: float16 would need the scaler of lesson 14. With a GPU
# and some megabytes of your own text, try `--width 384 --depth 6 --context 256 --lr 0.001`.
#
# For your next project, replace `GPT`, `to_rows` and `sample`, and keep the rest. After each change, ask the doctor:
#
# ```
# torch-patterns doctor train.py alice.txt --steps 60 --report-every 20 --out checkup
# ```
#
# ## Is this a bug?
#
# ```python
# tokens = sum_over_ranks(own_tokens)
# (summed_loss / tokens * world_size).backward()
# ```
#
# - [ ] Yes: the gradient is `world_size` times too large.
#   It would be, if DDP added the ranks' gradients. It takes their mean.
# - [x] No.
#   Dividing by the tokens of all ranks has already made a mean, and DDP then divides by the world size again.
#   The factor `world_size` undoes that.

# %% [markdown]
# ```python
# if rank == 0:
#     torch.save({"rng": torch.get_rng_state(), **state}, path)
# ...
# torch.set_rng_state(torch.load(path)["rng"])  # on every rank
# ```
#
# - [x] Yes: after the restart, all ranks have the generator of rank 0.
#   They now use the same dropout masks, so the run differs from the uninterrupted one. Save an RNG state for
#   each rank, or set a seed at each step.
# - [ ] No: the ranks are copies of one another.
#   Their weights and their optimizers are. Their random generators should differ.
#
# ## Keep this
#
# - Compute the data order and the dropout seed from the step. Then they have no state that a restart could
#   lose.
# - Divide summed losses by the tokens of the whole batch, over all ranks, and multiply by the world size.
# - Every rank evaluates. Only rank 0 saves and reports, and only then does the host read a value.
# - Before a long run, test a tiny one: stop and resume it, and compare two ranks with one, on the weights.
#
# Others made these mistakes in [nanoGPT, which repeats its batches after a
# resume](https://github.com/karpathy/nanoGPT/issues/467), and in Transformers, which counted tokens [for each
# micro-batch](https://github.com/huggingface/transformers/pull/34191) and then [for each
# rank](https://github.com/huggingface/transformers/issues/34242).
#
# In PyTorch's documentation: [reproducibility](https://docs.pytorch.org/docs/stable/notes/randomness.html),
# [DistributedDataParallel](https://docs.pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html)
# and [torchrun](https://docs.pytorch.org/docs/stable/elastic/run.html).
