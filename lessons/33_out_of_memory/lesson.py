# %% [markdown]
# # 33. Out of memory
#
# *What uses GPU memory in a training step, and which fix helps for each cause of "CUDA out of memory".*
#
# Your model's weights fill a tenth of the GPU, and training still stops with "CUDA out of memory", an *OOM*
# error. You turn on gradient checkpointing, and it stops at the same line. You catch the error and halve the
# batch, and that fails too.
#
# About 40 minutes. It builds on lessons 05, 08, 15 and 27.

# %% tags=["setup"]
import time
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autograder import check, choose_device, hint, solution
from autograder.visuals import Choice, explore
from autograder.visuals import out_of_memory as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# You train with AdamW, and all batches have the same shape. The first step just fits in memory. What does the
# second step need? Decide first, then click your answer.
#
# - [ ] The same, since it does the same work.
#   The work is the same, but the first step creates tensors that stay in memory.
# - [x] More.
#   AdamW creates its optimizer state in the first `step()`, after the activations have been freed. The second
#   step needs memory for both at once.
# - [ ] Less, since PyTorch reuses the memory that it has cached.
#   PyTorch's caching allocator only saves calls to the driver. The tensors that must exist at the same time
#   still need as much memory.

# %% [markdown]
# ## Watch it break
#
# Here is a small GPT. Its two switches are remedies that you will try later. Memory does not depend on what the
# tokens say, so they are random.


# %%
@dataclass(frozen=True)
class Shape:
    width: int = 128
    depth: int = 2
    heads: int = 4
    vocabulary: int = 4096
    batch_size: int = 2
    length: int = 256


class Block(nn.Module):
    def __init__(self, width, heads, fused):
        super().__init__()
        self.heads = heads
        self.fused = fused
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, q, k, v):
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        future = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
        return (q @ k.mT / q.shape[3] ** 0.5 + future).softmax(dim=-1) @ v  # (batch, heads, length, length)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, shape, fused=False, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.zeros(shape.length, shape.width))
        self.blocks = nn.ModuleList(Block(shape.width, shape.heads, fused) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def hidden(self, ids):
        x = self.tokens(ids) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.norm(x)

    def forward(self, ids):
        return self.head(self.hidden(ids))


def set_up(shape, **switches):
    model = GPT(shape, **switches).to(device)
    ids, targets = torch.randint(shape.vocabulary, (2, shape.batch_size, shape.length), device=device)
    return model, torch.optim.AdamW(model.parameters()), ids, targets


def whole_loss(model, ids, targets):
    return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())


# %% [markdown]
# `Timeline` counts the bytes of all live tensors, on any device. Given a limit, it raises the error that a GPU of
# that size would. The weights take 6 MB, and the limit is 50 MB.

# %%
LIMIT = 50_000_000


def two_steps(memory):
    with memory:
        model, optimizer, ids, targets = set_up(Shape())
        for step in (1, 2):
            memory.start(f"forward {step}")
            loss = whole_loss(model, ids, targets)
            memory.start(f"backward {step}")
            loss.backward()
            memory.start(f"step {step}")
            optimizer.step()
            optimizer.zero_grad()
    return memory


limited = figures.Timeline(LIMIT)
try:
    two_steps(limited)
except torch.OutOfMemoryError as error:
    print(f"OutOfMemoryError in {limited.phases[-1][0]}: {error}")

unlimited = two_steps(figures.Timeline())
figures.timeline(unlimited, LIMIT)

# %% [markdown]
# Memory climbs through the forward pass, as each layer saves its activations. It jumps at the logits, and
# peaks just after `backward()` starts. The second step needs the same memory as the first, plus AdamW's
# state.
#
# ### A memory budget
#
# You can estimate the peak memory before you rent the GPU. In float32, each value takes 4 bytes.


# %%
def budget(shape):
    with torch.device("meta"):  # shapes without memory, so this works for a model of any size
        parameters = sum(p.numel() for p in GPT(shape).parameters())
    tokens = shape.batch_size * shape.length
    return {
        "weights": 4 * parameters,
        "gradients": 4 * parameters,
        "AdamW's state": 8 * parameters,  # two running averages
        "activations": 4 * tokens * shape.depth * 16 * shape.width,  # a block saves 16 vectors per token
        "attention weights": 4 * tokens * shape.depth * shape.heads * shape.length,
        "logits": 3 * 4 * tokens * shape.vocabulary,  # the log-probabilities, and two gradients of that size
    }


gpt2 = Shape(width=768, depth=12, heads=12, vocabulary=50257, batch_size=8, length=1024)
print(f"{'':18}{'this model':>13}{'GPT-2 sized':>13}")
for (part, small), large in zip(budget(Shape()).items(), budget(gpt2).values(), strict=True):
    print(f"{part:18}{small / 1e6:10.1f} MB{large / 1e9:10.1f} GB")
print(f"{'sum':18}{sum(budget(Shape()).values()) / 1e6:10.1f} MB{sum(budget(gpt2).values()) / 1e9:10.1f} GB")
print(f"{'measured peak':18}{unlimited.peak / 1e6:10.1f} MB")

# %% [markdown]
# The sum is a little above the peak, because the gradients do not exist yet when `backward()` starts. At GPT-2's
# size, with 8 rows of 1,024 tokens, the weights are less than 5% of the total.

# %% tags=["claims"]
parts = budget(Shape())
assert limited.phases[-1][0] == "backward 2" and round(parts["weights"] / 1e6) == 6
highest = {name: max(levels) for name, levels in unlimited.spans()}
assert highest["backward 2"] == unlimited.peak
assert abs((highest["backward 2"] - highest["backward 1"]) / parts["AdamW's state"] - 1) < 0.02
assert abs((sum(parts.values()) - parts["gradients"]) / unlimited.peak - 1) < 0.03
assert budget(gpt2)["weights"] < 0.05 * sum(budget(gpt2).values())

# %% [markdown]
# ## Turn the knob
#
# Each remedy shrinks one or two parts of the budget. Choose a situation, and guess the best remedy before you look.


# %%
def loss_in_chunks(model, ids, targets):
    def one_chunk(hidden, targets):
        return F.cross_entropy(model.head(hidden), targets)

    chunks = zip(model.hidden(ids).flatten(0, 1).chunk(8), targets.flatten().chunk(8), strict=True)
    return sum(checkpoint(one_chunk, *chunk, use_reentrant=False) for chunk in chunks) / 8  # equal chunks


@cache
def peak(shape, micro_batches=1, loss=whole_loss, frozen=False, **switches):
    with figures.Timeline() as memory:
        model, optimizer, ids, targets = set_up(shape, **switches)
        for p in model.parameters():
            p.requires_grad_(p.ndim < 2 or not frozen)
            p.grad = torch.zeros_like(p) if p.requires_grad else None
        optimizer.step()  # makes AdamW's state, so that what follows is like a second step
        optimizer.zero_grad()
        for x, y in zip(ids.chunk(micro_batches), targets.chunk(micro_batches), strict=True):
            (loss(model, x, y) / micro_batches).backward()
    return memory.peak


REMEDIES = {
    "no remedy": {},
    "two micro-batches": {"micro_batches": 2},
    "checkpointed blocks": {"checkpointed": True},
    "fused attention": {"fused": True},
    "chunked loss": {"loss": loss_in_chunks},
    "frozen matrices": {"frozen": True},
}
SITUATIONS = {
    "a large vocabulary": Shape(width=32, vocabulary=8192, length=128),
    "long sequences": Shape(width=32, vocabulary=256, length=512),
    "many layers": Shape(width=32, depth=8, vocabulary=256, batch_size=32, length=16),
    "large weights": Shape(width=256, vocabulary=256, length=16),
}


def compare(situation):
    shape = SITUATIONS[situation]
    return budget(shape), {name: peak(shape, **settings) for name, settings in REMEDIES.items()}


explore(
    lambda situation: figures.remedies(*compare(situation)),
    situation=Choice("The run has", list(SITUATIONS), default="a large vocabulary"),
)

# %% [markdown]
# Each situation has a different best remedy. With a large vocabulary, gradient checkpointing of the blocks
# saves almost nothing, because the logits are outside the blocks. With large weights, micro-batches do not
# help at all.
#
# With long sequences the peak is above the budget: one block's backward pass makes two more tensors of the
# size of its attention weights. Use the budget to find the largest part. To know the peak, measure it.

# %% tags=["claims"]
winners = ["chunked loss", "fused attention", "checkpointed blocks", "frozen matrices"]
measured = {situation: compare(situation)[1] for situation in SITUATIONS}
has_fused_kernel = device.type == "cpu" or torch.version.cuda is not None  # a simulated device has none
for peaks, winner in zip(measured.values(), winners, strict=True):
    assert min(peaks, key=peaks.get) == winner or (winner == "fused attention" and not has_fused_kernel)
assert (
    measured["a large vocabulary"]["checkpointed blocks"] > 0.9 * measured["a large vocabulary"]["no remedy"]
)
assert measured["large weights"]["two micro-batches"] > 0.99 * measured["large weights"]["no remedy"]
assert measured["long sequences"]["no remedy"] > sum(budget(SITUATIONS["long sequences"]).values())

# %% [markdown]
# ## Why
#
# The line that raises the OOM error is just the last one that asked for memory, and often not the cause. Find
# the largest part of the budget, and choose the remedy for that part:
#
# | The largest part | Grows with | Remedy | Its cost |
# |:--|:--|:--|:--|
# | Logits | tokens × vocabulary | Chunked cross-entropy | The head runs twice |
# | Attention weights | batch × length² | `scaled_dot_product_attention`, whose fused kernels, such as FlashAttention, never store them | You cannot inspect the attention weights |
# | Activations | tokens × width × depth | Gradient checkpointing (lesson 15), mixed precision (13) | A second forward pass; less precision |
# | Any of those three | the batch size | Gradient accumulation with micro-batches (05) | Smaller, less efficient kernels |
# | Gradients and optimizer state | trainable parameters | Freezing and LoRA (30), sharding (21) | Less can be learned; communication |
#
# If no fused kernel supports your device, dtype or mask, `scaled_dot_product_attention` silently falls back
# to a version that stores the attention weights.
#
# **A variable keeps its tensor in memory.** Cross-entropy does not need the logits for its backward pass. But
# if you have assigned them to a variable, they stay in memory, as a fourth tensor of that size.
#
# **An exception keeps tensors in memory too.** Its traceback refers to the local variables of every function
# that it passed through, and so to the activations of the failed pass. A retry inside the `except` block has
# less free memory than the first attempt had.

# %%
with figures.Timeline() as unnamed:
    model, _, ids, targets = set_up(Shape())
    F.cross_entropy(model(ids).flatten(0, 1), targets.flatten()).backward()
with figures.Timeline() as named:
    model, _, ids, targets = set_up(Shape())
    logits = model(ids)
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
print(f"The peak is {unnamed.peak / 1e6:.1f} MB, and {named.peak / 1e6:.1f} MB with a variable `logits`.")

with figures.Timeline(budget=25_000_000) as memory:
    try:
        whole_loss(model, ids, targets)
    except torch.OutOfMemoryError:
        inside = memory.now
    print(
        f"The failed pass holds {inside / 1e6:.1f} MB inside `except`, and {memory.now / 1e6:.1f} MB after it."
    )

# %% tags=["claims"]
assert abs((named.peak - unnamed.peak) / logits.nbytes - 1) < 0.01
assert inside > 10e6 and memory.now == 0

# %% [markdown]
# In a notebook, the last uncaught exception is kept too, in `sys.last_value`. After an out-of-memory error, restart the
# kernel before you measure anything.
#
# ### On a GPU
#
# PyTorch's *caching allocator* takes memory from the driver in large blocks, and keeps them. *Allocated*
# memory is in live tensors. *Reserved* memory includes the cached blocks, and is most of what `nvidia-smi`
# shows. If the error reports a lot of memory that is "reserved but unallocated", the free memory is in pieces
# that are too small. This is fragmentation, and `PYTORCH_ALLOC_CONF=expandable_segments:True` often helps.
#
# The largest batch size that fits is not always the best. Measure the *throughput*, in tokens per second, and
# stop increasing the batch size when the throughput stops rising. On a GPU this cell uses a larger model, and
# prints the allocator's own peak.

# %%
on_gpu = device.type == "cuda"
timed = Shape(width=256, depth=4, vocabulary=8192) if on_gpu else Shape(width=64, length=64)
for batch_size in (1, 4, 16):
    model, optimizer, ids, targets = set_up(replace(timed, batch_size=batch_size), fused=True)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(2):  # the first step warms up, and the second is timed
        started = time.perf_counter()
        whole_loss(model, ids, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize(device)
    speed = ids.numel() / (time.perf_counter() - started)
    allocated = f", peak {torch.cuda.max_memory_allocated(device) / 1e6:,.0f} MB" if on_gpu else ""
    print(f"batch size {batch_size:2}: {speed:9,.0f} tokens per second{allocated}")

# %% [markdown]
# For your own program, a *memory snapshot* gives a timeline like the one above, with the line that made each tensor.
# It needs a GPU. Drop the file on [pytorch.org/memory_viz](https://pytorch.org/memory_viz).
#
# ```python
# torch.cuda.memory._record_memory_history(max_entries=100_000)
# try:
#     train(steps=3)
# finally:  # so that an out-of-memory error leaves a snapshot too
#     torch.cuda.memory._dump_snapshot("snapshot.pickle")
#     torch.cuda.memory._record_memory_history(enabled=None)
# ```

# %% [markdown]
# ## Exercises
#
# Tensors are on the model's device. The checks count bytes and events, so they work without a GPU.
#
# ### Exercise 1: a budget for any model
#
# Easy, 5 minutes.


# %% exercise="memory_budget"
def memory_budget(model, batch_size, length, heads, depth, vocabulary):
    """Return a dict of five sizes in bytes, as Python numbers, for training this transformer with AdamW.

    - "weights": the parameters. They may be tied, frozen, or of different dtypes.
    - "gradients": one tensor for each trainable parameter, of its shape and dtype.
    - "optimizer": two such tensors for each trainable parameter.
    - "attention": the attention weights of all `depth` blocks, in float32, without a fused kernel.
    - "logits": three float32 tensors of the logits' shape.

    >>> memory_budget(nn.Linear(4, 2), batch_size=1, length=10, heads=2, depth=3, vocabulary=50)
    {'weights': 40, 'gradients': 40, 'optimizer': 80, 'attention': 2400, 'logits': 6000}
    """
    ### BEGIN SOLUTION
    trainable = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    return {
        "weights": sum(p.nbytes for p in model.parameters()),
        "gradients": trainable,
        "optimizer": 2 * trainable,
        "attention": 4 * depth * batch_size * heads * length * length,
        "logits": 3 * 4 * batch_size * length * vocabulary,
    }
    ### END SOLUTION


# %% [markdown] final_hint="memory_budget"
# Add up `p.nbytes` over `model.parameters()`: once for all of them, and once for those that require grad. The last two
# entries are products of the arguments, times 4 bytes.

# %% [markdown] explanation="memory_budget"
# `parameters()` gives a tied weight once. Freezing removes three quarters of a parameter's cost, and leaves the
# attention weights and the logits as they were. That is why a LoRA run can still run out of memory.

# %% [markdown]
# ### Exercise 2: chunked cross-entropy
#
# Medium, 7 minutes. The demo's version was correct only for equal chunks without padding.


# %% exercise="chunked_loss"
def chunked_loss(hidden, weight, targets, chunk_size):
    """Return `F.cross_entropy(hidden @ weight.T, targets)`, computed for `chunk_size` tokens at a time.

    `hidden` is (tokens, width), `weight` is (vocabulary, width), and `targets` is (tokens,). A target of -100
    does not count, and all the targets of a chunk may be -100. The last chunk may be short. Do not change the
    inputs.

    The caller runs the backward pass, and both `hidden` and `weight` need their gradients. In both passes,
    your tensors may take at most 8 times the memory of one chunk's logits, however many chunks there are.

    >>> chunked_loss(torch.zeros(5, 3), torch.zeros(10, 3), torch.tensor([1, 2, -100, 3, 4]), 2)  # ln(10)
    tensor(2.3026)
    """

    ### BEGIN SOLUTION
    def summed(hidden, targets):
        return F.cross_entropy(hidden @ weight.T, targets, reduction="sum")

    total = torch.zeros((), device=hidden.device)
    for chunk in zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True):
        total += checkpoint(summed, *chunk, use_reentrant=False)
    return total / (targets != -100).sum()
    ### END SOLUTION


# %% [markdown] final_hint="chunked_loss"
# Write a function that gives one chunk's summed loss. Call it through `checkpoint(..., use_reentrant=False)` for each
# pair from `hidden.split(chunk_size)` and `targets.split(chunk_size)`. Divide the total by `(targets != -100).sum()`.

# %% [markdown] explanation="chunked_loss"
# Without the checkpoint, autograd would keep each chunk's log-probabilities, which together are as large as
# the whole logits. With sums, a short chunk gets the correct weight. A chunk without targets adds 0, where
# its mean would be NaN.

# %% [markdown] ids="exercise-3-recover-from-the-error"
# ### Exercise 3: recover from an OOM error
#
# Medium, 8 minutes.


# %% exercise="backward_that_fits"
def backward_that_fits(model, x, y, criterion):
    """Put the gradient of `criterion(model(x), y)` into `.grad`, and return the micro-batch size that fits.

    Start with the whole batch. After a `torch.OutOfMemoryError`, in the forward or the backward pass, start
    again with micro-batches of `size // 2` rows. The last one may be short. A failed attempt's memory must be
    free before the next one starts: a backward pass that stops halfway leaves activations in the loss's
    graph. If one row does not fit, raise the `torch.OutOfMemoryError`. Never catch any other error.

    `criterion` returns a mean over the rows. Every `.grad` is None at the start.

    >>> def criterion(outputs, y):
    ...     if len(y) > 7:  # only 7 rows fit
    ...         raise torch.OutOfMemoryError
    ...     return F.mse_loss(outputs, y)
    >>> backward_that_fits(nn.Linear(3, 1), torch.ones(20, 3), torch.ones(20, 1), criterion)  # 20, 10, 5
    5
    """
    ### BEGIN SOLUTION
    size = len(x)
    while True:
        model.zero_grad()
        try:
            for inputs, targets in zip(x.split(size), y.split(size), strict=True):
                (criterion(model(inputs), targets) * len(inputs) / len(x)).backward()
            return size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        size //= 2
    ### END SOLUTION


# %% [markdown] final_hint="backward_that_fits"
# In a `while True` loop, clear the gradients, and then try all the micro-batches and return the size. In
# `except torch.OutOfMemoryError`, only `raise` if the size is 1. Halve the size, and let the loop repeat.

# %% [markdown] explanation="backward_that_fits"
# The next attempt starts after the `except` block has ended, so the exception and the tensors that it
# referred to are freed. A backward pass that failed halfway has already filled some gradients, so each
# attempt clears them. Under DDP, do not retry on one rank alone: the others would wait in their all-reduce.

# %% [markdown]
# ### Exercise 4: repair a loop that needs too much memory
#
# Harder, 12 minutes. This function trains correctly, on a large enough GPU. Make it do what its docstring says.


# %% exercise="train_within_memory"
def train_within_memory(model, batches, held_out, optimizer, rows):
    """Train a language model, evaluate it, and return `(losses, accuracy)`.

    Each `(ids, targets)` in `batches` makes one update in training mode, on its mean cross-entropy. `losses` lists
    those means as floats. Then `accuracy` is the float fraction of correct predictions among all tokens of the pair
    `held_out`, in evaluation mode. `model(ids)` gives the logits. The targets are already shifted, and none is -100.

    - The model gets at most `rows` rows at once, and only one pass's graph is alive at a time.
    - A pass's logits are freed before its backward pass, and before the next forward pass.
    - During evaluation there is no graph, and no gradient is in memory.

    >>> model = nn.Embedding.from_pretrained(torch.zeros(4, 4), freeze=False)  # the first loss is ln(4)
    >>> batch = torch.tensor([[0, 1], [2, 3], [0, 2]]), torch.tensor([[1, 2], [3, 0], [1, 3]])
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> losses, accuracy = train_within_memory(model, [batch, batch], batch, optimizer, rows=2)
    >>> [round(loss, 2) for loss in losses], accuracy
    ([1.39, 1.19], 1.0)
    """
    ### BEGIN SOLUTION
    model.train()
    losses = []
    for ids, targets in batches:
        total = torch.zeros((), device=ids.device)
        for x, y in zip(ids.split(rows), targets.split(rows), strict=True):
            loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten()) * len(x) / len(ids)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())

    model.eval()
    ids, targets = held_out
    with torch.no_grad():
        predictions = torch.cat([model(x).argmax(dim=-1) for x in ids.split(rows)])
    return losses, (predictions == targets).float().mean().item()
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    losses = []

    def update(ids, targets):
        optimizer.zero_grad(set_to_none=False)
        total = 0.0
        # Micro-batches, to save memory.
        for start in range(0, len(ids), rows):
            x = ids[start : start + rows]
            y = targets[start : start + rows]
            logits = model(x)
            loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())
            total = total + loss * len(x) / len(ids)
        total.backward(retain_graph=True)
        optimizer.step()
        return total

    def evaluate(ids, targets):
        outputs = []
        # Evaluation has no backward pass, so it can take more rows.
        for x in ids.split(2 * rows):
            logits = model(x)
            outputs.append(logits.detach())
        predictions = torch.cat(outputs).argmax(dim=-1)
        right = (predictions == targets).sum().item()
        return right / targets.numel()

    model.train()
    for ids, targets in batches:
        losses.append(update(ids, targets))

    model.eval()
    accuracy = evaluate(*held_out)
    return losses, accuracy


# %% [markdown] final_hint="train_within_memory"
# Call `backward()` on each micro-batch's weighted loss, without `retain_graph`, and add up detached values.
# Do not assign the logits to a variable. Call `optimizer.zero_grad()` after each step. Evaluate `rows` rows
# at a time under `torch.no_grad()`, and keep only each pass's `argmax`.

# %% [markdown] explanation="train_within_memory"
# There was only one backward pass, for the summed loss. So every micro-batch's graph stayed in memory, and
# the micro-batches saved nothing. With `retain_graph=True`, the list of losses then kept those graphs
# permanently. The variable `logits` added one more large tensor at the peak, and the gradients stayed in
# memory during evaluation. The evaluation built a graph, used twice as many rows, and collected all the
# logits, although it needed only their `argmax`.

# %% [markdown]
# ## Is this a bug?
#
# ```python
# for ids, targets in loader:
#     train_step(ids, targets)
#     torch.cuda.empty_cache()  # to avoid running out of memory
# ```
#
# - [x] Yes: it costs time, and frees no tensor.
#   It returns cached, unused blocks to the driver, and the next step has to ask for them again. PyTorch already does
#   that by itself before it raises the error. It is useful when another process needs the memory.
# - [ ] No.
#   The number in `nvidia-smi` falls, but that is reserved memory. The peak of allocated memory stays the same.

# %% [markdown]
# ```python
# with torch.no_grad():
#     predictions = [model(ids).argmax(dim=-1) for ids in loader]
# ```
#
# - [ ] Yes: each entry keeps its logits alive.
#   A slice such as `logits[:, -1]` would, since it is a view. `argmax` makes a new, small tensor.
# - [x] No.
#   Each batch's logits are freed at once, and 8 bytes for each token remain.

# %% tags=["claims"]
with figures.Timeline() as memory, torch.no_grad():
    predictions = model(ids[:1]).argmax(dim=-1)
assert memory.now == 8 * predictions.numel()

# %% [markdown]
# ## Keep this
#
# - Estimate the memory first: 16 bytes for each trainable float32 parameter, then activations, attention
#   and logits.
# - Choose the remedy for the largest part, and measure it with `torch.cuda.max_memory_allocated()`.
# - Try two steps and an evaluation on your longest batch before a long run.
# - Do not keep logits, graphs or gradients longer than you need them.
# - Retry after the `except` block, with cleared gradients, and with no variable that holds the failed loss.
#
# Reports of these mistakes: [a peak in cross-entropy](https://github.com/pytorch/torchtitan/pull/996),
# [a batch that fits with SGD and not with Adam](https://github.com/pytorch/pytorch/issues/9439),
# [a higher second step](https://github.com/pytorch/pytorch/issues/18643),
# [a retry inside `except`](https://github.com/pytorch/pytorch/issues/18853) and
# [logits collected in evaluation](https://github.com/huggingface/transformers/issues/15466).
#
# In PyTorch's documentation:
# [Understanding CUDA memory usage](https://docs.pytorch.org/docs/stable/torch_cuda_memory.html) and
# [memory management](https://docs.pytorch.org/docs/stable/notes/cuda.html#memory-management).
