# %% [markdown]
# # 16. torch.compile
#
# *Graph breaks, recompilation, dynamic shapes, and when compiling makes training faster.*
#
# You wrap your model in `torch.compile`. The first step takes a minute, which you expected. Then several
# later steps are very slow too. When that stops, training is no faster than before.
#
# About 30 minutes. It builds on lesson 12, where Python had to wait for a tensor's value. One cell runs
# a real compile, and may take 90 seconds. Nothing else needs a compiler.

# %% tags=["setup"]
import functools

import torch
from torch import nn
from torch.nn import functional as F

from autograder import check, choose_device, hint, solution
from autograder.visuals import Choice, Slider, explore, load_digits
from autograder.visuals import compile as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# `torch.compile` records a function's tensor operations as a graph, and generates fast code for that graph.
#
# ```python
# @torch.compile
# def limit(x):
#     x = x - x.mean()
#     if x.max() > 0.5:
#         x = x / 2
#     return x.tanh()
# ```
#
# What happens at the `if`? Decide first, then click your answer.
#
# - [ ] It raises an error, because a graph cannot hold a Python branch.
#   A graph cannot hold this branch, but by default that is not an error. You get an error only with
#   `fullgraph=True`.
# - [ ] The branch taken in the first call is recorded, and used from then on.
#   The older `torch.jit.trace` does that, and gives wrong results. `torch.compile` behaves like the original
#   Python code.
# - [x] The graph ends there, Python decides, and a second graph begins.
#   This is a *graph break*. The result is correct, and nothing tells you that it happened.
# - [ ] Both branches are compiled into one graph.
#   That is what you get by writing `torch.where`. The compiler does not rewrite an `if` in that way.

# %% [markdown]
# ## Watch it break
#
# `torch.compile` has two stages. *Dynamo* (TorchDynamo) *traces* your Python code: it records the tensor
# operations as graphs. Then a *backend* turns each graph into fast code. A backend is only a function, so you
# can pass one that keeps the graphs and runs them as they are. It takes a fraction of a second, and shows
# exactly which graphs the real backend would get.

# %%
train, _ = load_digits(device)


class CountingBackend:
    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)

        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


def graphs_of(function, *arguments):
    torch.compiler.reset()  # forget earlier compiles, so that each demo starts afresh
    backend = CountingBackend()
    with figures.silent_logging():  # PyTorch logs a long warning for some breaks
        torch.compile(function, backend=backend)(*arguments)
    return backend.graphs


def with_python(x):
    x = x - x.mean()
    if x.max() > 0.5:
        x = x / 2
    scale = x.std().item()
    return (x / scale).tanh()


def with_tensors(x):
    x = x - x.mean()
    x = torch.where(x.max() > 0.5, x / 2, x)
    return (x / x.std()).tanh()


pieces = {function.__name__: graphs_of(function, train.x) for function in (with_python, with_tensors)}
figures.graph_pieces(pieces)

# %% [markdown]
# Both functions give the same result. The first is split into three graphs, with graph breaks at the `if` and
# at `.item()`. A backend can merge operations only within one graph. Each of these breaks also causes a host
# sync on a GPU.
#
# To find a graph break in your own code, pass `fullgraph=True`, which makes it an error. Or set the
# environment variable `TORCH_LOGS=graph_breaks`, which lists all the breaks without stopping.

# %%
torch.compiler.reset()
try:
    torch.compile(with_python, backend="eager", fullgraph=True)(train.x)
except torch._dynamo.exc.TorchDynamoException as error:
    complaint = str(error)
    print(complaint.splitlines()[0])
    print(complaint.split("from user code:")[-1].split("\n\n")[0])

# %% [markdown]
# `fullgraph=True` does not find every break of the default mode, because it also changes what Dynamo
# captures. For example, it captures `.item()`, which otherwise breaks the graph. The checks below use the
# default settings.

# %% tags=["claims"]
assert [len(graphs) for graphs in pieces.values()] == [3, 1]
assert torch.allclose(with_python(train.x), with_tensors(train.x), atol=1e-5)
assert "if x.max() > 0.5" in complaint
whole = torch.compile(lambda x: x / x.std().item(), backend="eager", fullgraph=True)
assert torch.allclose(whole(train.x), train.x / train.x.std())

# %% [markdown]
# ## Turn the knob
#
# The second problem is *recompilation*. Each graph has *guards*: conditions on the shapes, dtypes and Python
# values that it was compiled for. When a call does not meet the guards of any existing graph, Dynamo compiles
# a new one. With a real backend, each recompile takes seconds or minutes.
#
# Below, 16 batches of different sizes go through one function. `dynamic=False` fixes every size in the graph,
# which allows the most specialised code. `True` turns on *dynamic shapes*: sizes are *symbolic* (variables),
# so one graph works for many sizes. The default, `None`, starts with fixed sizes, and makes a size symbolic
# when it changes.

# %%
sizes = [62, 37, 52, 9, 45, 60, 23, 31, 14, 58, 41, 27, 62, 19, 50, 1]
settings = {"False": False, "None": None, "True": True}


def centre(x):
    return x - x.mean(dim=1, keepdim=True)


@functools.cache
def history(dynamic, multiple):
    torch.compiler.reset()
    backend = CountingBackend()
    compiled = torch.compile(centre, backend=backend, dynamic=dynamic)
    padded, graphs, ran = [], [], []
    for size in sizes:
        x = F.pad(train.x[:size], (0, 0, 0, -size % multiple))
        runs_before = backend.runs
        with figures.silent_logging():
            compiled(x)
        padded.append(len(x))
        graphs.append(len(backend.graphs))
        ran.append(backend.runs > runs_before)
    return padded, graphs, ran


explore(
    lambda dynamic, multiple: figures.recompiles(sizes, *history(settings[dynamic], multiple)),
    dynamic=Choice("dynamic", list(settings), default="False"),
    multiple=Slider("Pad rows to a multiple of", [1, 4, 8, 16, 32, 64], default=1),
)

# %% [markdown]
# With fixed sizes, every new shape causes a compile, up to the *recompile limit* of eight for one function.
# After that PyTorch logs one warning, silenced here, and runs each new shape uncompiled. So you wait for
# eight compiles, and 7 of the 16 calls still run uncompiled.
#
# The default needs three graphs: one for the first size, a symbolic one, and one for the last batch, because
# a size of 1 is always treated as a special case. `True` needs only the last two of those graphs.
#
# The other fix is padding. Padding to a multiple of 16 leaves only four shapes. The cost is that the extra
# rows are computed and then thrown away.

# %% tags=["claims"]
_, graphs, ran = history(False, 1)
assert graphs[:8] == list(range(1, 9)) and graphs[-1] == 8 and ran.count(False) == 7
assert history(None, 1)[1] == [1] + [2] * 14 + [3]
assert history(True, 1)[1] == [1] * 15 + [2]
assert history(False, 16)[1][-1] == 4 and all(history(False, 16)[2])

# %% [markdown]
# ## Why
#
# Ordinary, *eager* PyTorch runs one operation at a time. Each reads its whole input from memory and writes a
# whole result back. A compiler that sees a chain of them can merge them into a single pass over the data,
# which is called *kernel fusion*. So the gain is largest for chains of cheap, element-wise operations on
# large tensors. A large matrix product already runs in a highly optimised library, and gains little.
#
# To record the operations, Dynamo runs your Python code with *fake tensors*, which have shapes but no values.
# That explains both graph breaks and recompiles.
#
# | Your code | What Dynamo does |
# |:--|:--|
# | Needs a tensor's values: `if`, `.item()`, a boolean mask | It cannot know them, and breaks the graph. |
# | Does something that a graph cannot contain, such as `print` | It breaks the graph. |
# | Branches on a Python flag | It follows one branch, and adds a guard on the flag's value. |
# | Uses a size, or an int that is passed as an argument | It takes it as a constant at first. By default, it recompiles once when that changes, and makes it symbolic. |
# | Uses an int that is an attribute of a module, such as a counter | It takes it as a constant, and recompiles for each new value. |
#
# Graph breaks and recompiles do not change the results. One break between two large parts costs little, and
# so does a second graph for evaluation mode. Look for breaks inside a block that is repeated, and for
# recompiles that never stop. `TORCH_LOGS=recompiles` names the guard that failed.


# %% tags=["claims"]
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def compiles(function, calls, dynamic=None):
    torch.compiler.reset()
    backend = CountingBackend()
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    for arguments in calls:
        compiled(train.x, *arguments)
    return len(backend.graphs)


steps = [(step,) for step in range(6)]
assert compiles(lambda x, step: x * step, steps) == 2
assert compiles(lambda x, step: x * step, steps, dynamic=False) == 6
assert compiles(Counting(), [()] * 6) == 6
assert compiles(lambda x, flag: x.sin() if flag else x.cos(), [(True,), (False,)] * 3) == 2

# %% [markdown] ids="when-it-pays"
# ## When compiling saves time
#
# The next cell runs one real compile with the default backend, *Inductor* (TorchInductor). It generates C++
# code for a CPU and Triton code for a GPU. The function is a chain of element-wise operations, which is the
# best case for a compiler.
#
# **This cell may take 90 seconds.** It runs in a separate process with an empty cache, so you can interrupt
# or skip it. In your own work PyTorch keeps compiled code on disk, and a second start is quicker.


# %%
def activation(x):
    gate = 0.5 * (1 + torch.tanh(0.8 * (x + 0.045 * x * x * x)))
    return (x * gate - 0.1 * x.abs()).clamp(-1, 1) * 2 + 1


def measure():
    pixels = (4 * train.x - 2).flatten().repeat(1000 if device.type == "cuda" else 50)
    compiled = torch.compile(activation, dynamic=True)
    first_call = figures.seconds(compiled, pixels)

    torch.testing.assert_close(compiled(pixels), activation(pixels), rtol=1e-4, atol=1e-5)
    difference = (compiled(pixels) - activation(pixels)).abs().max().item()

    times = {}
    with torch.compiler.set_stance("fail_on_recompile"):  # or a compile might be timed as a call
        for size in (64, 1024, 16_384, 262_144, len(pixels)):
            x = pixels[:size].clone()
            times[size] = figures.typical_seconds(activation, x), figures.typical_seconds(compiled, x)
    return {"first_call": first_call, "difference": difference, "times": times}


inductor = figures.real_compile(measure)
inductor

# %% [markdown]
# If the compile ran, compare the smallest and the largest input in the left panel. With a small input, fusion
# saves very few memory reads and writes. A compiled call also has to check its guards, so it can even be
# slower than eager mode. The right panel includes the compile time. The lines cross at the *break-even
# point*. Compiling saves time only if your run makes more calls than that.
#
# The cell also compared the outputs, with a tolerance. Fused code may round differently, so the results are
# not always exactly equal. Make that comparison whenever you start to compile a model, and compare the
# gradients too. Turn dropout off for it, because compiled code may generate different random numbers.

# %% tags=["claims"]
if inductor.measured:
    assert inductor.measured["difference"] < 1e-4
else:
    assert "Inductor needs" in inductor.problem, inductor.problem
assert len(graphs_of(lambda x: x.sin()[x > 0].cos(), train.x)) == 2
assert len(graphs_of(lambda x: (x.sin(), print(end=""), x.cos()), train.x)) == 2

# %% [markdown]
# ## Exercises
#
# The checks use a counting backend, so they need no compiler and measure no time. They compile your code, so
# you do not need to call `torch.compile` yourself.
#
# ### Exercise 1: check that the compiled results match
#
# Easy, 5 minutes. The check passes you pairs of functions, some of which differ.


# %% exercise="matches_eager"
def matches_eager(eager, compiled, x):
    """Return True if the two functions agree at `x`, and False otherwise.

    Each takes one tensor and returns one. Compare their outputs, and the gradients of each output's sum
    with respect to `x`. Tensors agree if they have the same shape, and all their elements are close with
    `rtol=1e-4` and `atol=1e-5`. NaN agrees with nothing.
    `x` does not require grad. Leave it as it is.

    >>> x = torch.tensor([1.0, 2.0])
    >>> matches_eager(lambda x: x * x, lambda x: x * x.detach(), x)  # same outputs, other gradients
    False
    """
    ### BEGIN SOLUTION
    results = []
    for function in (compiled, eager):
        leaf = x.clone().requires_grad_()
        output = function(leaf)
        output.sum().backward()
        results.append((output, leaf.grad))
    return all(
        got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-4, atol=1e-5)
        for got, expected in zip(*results, strict=True)
    )
    ### END SOLUTION


# %% [markdown] final_hint="matches_eager"
# For each function, make `leaf = x.clone().requires_grad_()`, call it, call `backward()` on the output's sum,
# and keep the output and `leaf.grad`. Compare each pair's `.shape`, and then call `torch.allclose`.

# %% [markdown] explanation="matches_eager"
# Each function gets its own copy of `x`. With a shared copy, the second `backward()` would add to the first
# one's `.grad`, and you would compare a tensor with itself. The relative tolerance `rtol` allows for rounding
# in large values. The absolute tolerance `atol` does so for values near zero. In a test,
# `torch.testing.assert_close` also checks the shapes, and reports the worst element.

# %% [markdown]
# ### Exercise 2: repair the graph breaks
#
# Medium, 6 minutes. This loss limits the influence of mislabelled samples. Its values are correct, but it has
# graph breaks.


# %% exercise="capped_loss"
def capped_loss(logits, targets, cap):
    """Return the mean over the labelled rows of each row's cross-entropy, limited to at most `cap`.

    `logits` has shape (rows, classes), and `cap` is a positive float. A target of -100 means "no label".
    If no row has a label, the loss is 0. Return a tensor that can be backpropagated.
    The function must compile to one graph, which works for all batches of one shape.

    >>> logits = torch.tensor([[0.0, 50.0]] * 3)  # the loss is 50 for target 0, and 0 for target 1
    >>> capped_loss(logits, torch.tensor([0, 1, -100]), cap=3.0)
    tensor(1.5000)
    """
    ### BEGIN SOLUTION
    losses = F.cross_entropy(logits, targets, reduction="none")
    count = (targets != -100).sum()
    return losses.clamp(max=cap).sum() / count.clamp(min=1)
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    labelled = targets != -100
    count = labelled.sum().item()
    if count == 0:
        return logits.sum() * 0
    losses = F.cross_entropy(logits[labelled], targets[labelled], reduction="none")
    if losses.max() > cap:
        losses = losses.clamp(max=cap)
    return losses.sum() / count


# %% [markdown] final_hint="capped_loss"
# Compute the loss of every row, clamp it with `max=cap`, and add it up. Divide by the number of labelled
# rows, kept as a tensor and clamped with `min=1`.

# %% [markdown] explanation="capped_loss"
# Each condition in the old code saved a little work, but caused a graph break. Clamping changes nothing when
# no loss is above the cap, and unlabelled rows already have a loss of 0. Clamping the count turns 0/0 into
# 0/1, so the empty batch needs no branch either.

# %% [markdown]
# ### Exercise 3: repair the recompiles
#
# Medium, 5 minutes. This layer scales a new branch of a model up from near 0 to 1, over the first steps of
# training. It has no graph break, and its input never changes shape. But it is still recompiled at each call.


# %% exercise="fade_in"
class FadeIn(nn.Module):
    """Call number n, counted from 1, returns `x` times min(1, n / steps).

    The module must compile once, to one graph, however often it is called.

    >>> layer = FadeIn(steps=2)
    >>> [layer(torch.tensor(10.0)).item() for _ in range(3)]
    [5.0, 10.0, 10.0]
    """

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        ### BEGIN SOLUTION
        self.register_buffer("calls", torch.tensor(0))
        ### END SOLUTION
        # To repair: delete the two lines above and this one, then correct the code below.
        self.calls = 0

    def forward(self, x):
        ### BEGIN SOLUTION
        self.calls += 1
        return x * (self.calls / self.steps).clamp(max=1)
        ### END SOLUTION
        # To repair: delete the two lines above and this one, then correct the code below.
        self.calls += 1
        return x * min(1.0, self.calls / self.steps)


# %% [markdown] final_hint="fade_in"
# In `__init__`, use `self.register_buffer("calls", torch.tensor(0))`. In `forward`, add 1 to it, and limit
# `self.calls / self.steps` with `clamp(max=1)`.

# %% [markdown] explanation="fade_in"
# The int is an attribute of a module, so Dynamo took it as a constant. It added the guard `self.calls == 0`,
# which the call itself made false. The guards of a tensor check its shape, dtype and device but not its
# value, so the value can change without a recompile. As a buffer, the counter also moves with the module and
# is saved in its `state_dict`. `self.steps` can stay an int, since it never changes.

# %% [markdown] ids="exercise-4-a-few-shapes-for-all-sizes"
# ### Exercise 4: pad inputs to a few sizes (bucketing)
#
# Harder, 6 minutes. A server gets requests of any size, and its model is compiled with `dynamic=False`.
# Padding everything to the largest size would waste most of the work. So pad each input to one of a few
# sizes, which is called *bucketing*.


# %% exercise="run_in_buckets"
def run_in_buckets(model, x):
    """Return what `model(x)` would, by calling the compiled `model` once, on a padded `x`.

    `x` has shape (rows, features), with 5 to 64 rows. The model treats each row on its own.
    All sizes together must make at most 4 graphs. Give the model at most twice as many rows as `x` has.

    >>> run_in_buckets(nn.ReLU(), torch.ones(11, 3)).shape
    torch.Size([11, 3])
    """
    ### BEGIN SOLUTION
    size = next(size for size in (8, 16, 32, 64) if size >= len(x))
    padding = x.new_zeros(size - len(x), x.shape[1])
    return model(torch.cat([x, padding]))[: len(x)]
    ### END SOLUTION


# %% [markdown] final_hint="run_in_buckets"
# Take the smallest of 8, 16, 32 and 64 that is at least `len(x)`. Concatenate `x` and
# `x.new_zeros(size - len(x), x.shape[1])`, call the model, and keep the first `len(x)` rows.

# %% [markdown] explanation="run_in_buckets"
# Bucket sizes that are powers of 2 cover a wide range with few graphs, and never more than double the work.
# Evenly spaced sizes need more graphs, or waste more on small inputs. Padding is harmless here because rows
# do not affect one another. With BatchNorm in training mode, or a mean over the batch, the zeros would change
# the result.

# %% [markdown]
# ## Is this a bug?
#
# ```python
# @torch.compile
# def flatten_images(x):
#     if x.dim() == 3:
#         x = x.flatten(1)
#     return x.tanh()
# ```
#
# - [ ] Yes: the `if` breaks the graph.
#   Only a condition on a tensor's values breaks the graph. What does Dynamo know about `x` while it traces?
# - [x] No.
#   The number of dimensions is known while tracing. Dynamo follows one branch and adds a guard for that
#   choice.

# %% [markdown]
# ```python
# compiled = torch.compile(model)
# torch.save(compiled.state_dict(), "weights.pt")
# ...
# model.load_state_dict(torch.load("weights.pt"), strict=False)
# ```
#
# - [x] Yes: nothing is loaded.
#   The wrapper puts `_orig_mod.` before each key, and `strict=False` ignores keys that do not match. Save
#   `model.state_dict()`, which has the same weights, or compile in place with `model.compile()`.
# - [ ] No: the two share their parameters.
#   They do share them, but the keys in their state dicts differ. Print the keys of both.


# %% tags=["claims"]
def flatten_images(x):
    if x.dim() == 3:
        x = x.flatten(1)
    return x.tanh()


assert len(graphs_of(flatten_images, train.x.view(-1, 8, 8))) == 1
layer = nn.Linear(2, 2)
saved = torch.compile(layer, backend="eager").state_dict()
assert list(saved) == ["_orig_mod.weight", "_orig_mod.bias"]
assert layer.load_state_dict(saved, strict=False).missing_keys == ["weight", "bias"]

# %% [markdown]
# ## Keep this
#
# - Make the eager code correct first. Then compile it, and compare outputs and gradients with a tolerance.
# - Count the graphs before you measure the speed. Avoid `.item()` and `if` on tensor values, and print
#   outside the model.
# - Store a module's counters and other changing numbers in buffers. Use dynamic shapes, or pad inputs to a
#   few sizes.
# - Time the first call separately, because it includes the compile. Check that your run is long enough to win
#   that time back.
#
# In PyTorch's documentation:
# [torch.compile](https://docs.pytorch.org/docs/stable/generated/torch.compile.html) and the
# [introduction to torch.compile](https://docs.pytorch.org/tutorials/intermediate/torch_compile_tutorial.html).
