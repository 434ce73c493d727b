# %% [markdown]
# # 32. Reading error messages
#
# *Errors that appear far from their cause, and the quick fixes that only hide them.*
#
# Your run stops with `CUDA error: device-side assert triggered`, at a line that cannot be wrong. Or
# `backward()` says that a variable "has been modified by an inplace operation", but not where. A forum offers
# a one-line change that makes the message go away. With that change the model trains, but it is a little
# worse than it should be.
#
# About 35 minutes. It builds on lessons 03, 04 and 19.

# %% tags=["setup"]
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autograder import check, choose_device, hint, solution
from autograder.ranks import launch
from autograder.visuals import Choice, explore, load_digits
from autograder.visuals import error_messages as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# On a GPU, this step fails at its last line, with `CUDA error: device-side assert triggered`.
#
# ```python
# logits = model(input_ids)
# loss = F.cross_entropy(logits, labels)
# print(loss.item())
# ```
#
# Where is the bug? Decide first, then click your answer.
#
# - [ ] In `loss.item()`, where the traceback ends.
#   That line waits for the GPU, and so it is the first to learn that an earlier kernel failed.
# - [x] In any earlier operation on the GPU.
#   CUDA runs *asynchronously*: Python only puts the kernels (GPU operations) in a queue, and continues. A
#   kernel's failure is reported by some later call.
# - [ ] In the GPU or its driver.
#   A kernel has checked its input and found it invalid. The usual reason is an index that is out of range.

# %% [markdown]
# ## Watch it break
#
# ### Device-side assert
#
# After this error the process cannot use the GPU again, so in a notebook you must restart the notebook's
# kernel. Then run the same batch **on the CPU**, which stops at the correct line with a clearer message.
# These three mistakes are the usual causes. The cell runs them on the CPU, even if you have a GPU.


# %%
def error_of(work):
    try:
        work()
    except (IndexError, RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


embed, position = nn.Embedding(1000, 8), nn.Embedding(512, 8)
index_errors = {
    "a padding token added to the tokenizer only": error_of(lambda: embed(torch.tensor([17, 1000]))),
    "a text longer than the position table": error_of(lambda: position(torch.arange(600))),
    "ten classes, numbered from 1": error_of(
        lambda: F.cross_entropy(torch.zeros(2, 10), torch.tensor([1, 10]))
    ),
}
for cause, message in index_errors.items():
    print(f"{cause:<45} {message}")

# %% [markdown]
# If the model is too large for the CPU, set the environment variable `CUDA_LAUNCH_BLOCKING=1` before Python
# starts. Each kernel then finishes before the next line runs, so the traceback points at the correct line.
# Also read the lines that the kernel printed *above* the traceback. `srcIndex < srcSelectDimSize` means an
# embedding or another lookup, and `t >= 0 && t < n_classes` means a label. A notebook may send those lines to
# its server's log.
#
# A tempting fix is to force the index into range. Here the digits 0 to 9 come with the labels 1 to 10.

# %%
train, val = load_digits(device)
labels = train.y + 1


def accuracy_by_digit(targets, first_label):
    torch.manual_seed(0)
    model = nn.Linear(64, 10).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(train.x), targets).backward()
        optimizer.step()
    predicted = model(val.x).argmax(dim=1) - first_label
    return [(predicted[val.y == digit] == digit).float().mean().item() for digit in range(10)]


clamped = accuracy_by_digit(labels.clamp(max=9), first_label=1)  # the mistake
shifted = accuracy_by_digit(labels - 1, first_label=0)
figures.accuracy_by_digit(clamped, shifted)

# %% [markdown]
# `clamp` has merged the digit 9 with the digit 8, so the model can never predict a 9. The error was the only
# sign of the bug. Before you change anything, find the value that the message is about, and ask how it got
# there.

# %% tags=["claims"]
new_token, too_long, from_one = index_errors.values()
assert "index out of range" in new_token and "index out of range" in too_long and "Target 10" in from_one
assert clamped[9] == 0 and min(clamped[:9]) > 0.7 and min(shifted) > 0.8

# %% [markdown]
# ### Modified by an inplace operation
#
# This residual connection works under `no_grad`, and fails in training.

# %%
layer, x = nn.Linear(64, 64).to(device), train.x[:32]
hidden = layer(x).relu()
hidden += x  # the mistake
in_place = error_of(hidden.sum().backward)
print(in_place)

# %% [markdown]
# The traceback ends at `backward()`, but the message describes the tensor:
#
# | The message says | It means |
# |:--|:--|
# | `[32, 64]` | The tensor's shape. A batch dimension suggests an activation. A weight's shape, perhaps transposed, suggests an optimizer step that came too early. |
# | `output 0 of Relu`, or `ReluBackward0` | The operation that made the tensor. This is not the operation that changed it. |
# | `version 1; expected version 0` | It was changed in place once after it was saved. |
#
# So start at the ReLU and read *forwards*, looking for `+=`, `x[...] =`, `inplace=True` or a method that ends in `_`.
# In a large model, `torch.autograd.set_detect_anomaly(True)` shows the line that saved the tensor.

# %% tags=["claims"]
assert all(part in in_place for part in ("[32, 64]", "output 0 of Relu", "version 1; expected version 0"))

# %% [markdown]
# ## Turn the knob
#
# Not every in-place operation is an error. Choose an operation, and a way to add 1 to its output.

# %%
OPERATIONS = {
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "exp": torch.exp,
    "sin": torch.sin,
    "gelu": F.gelu,
}
grid = torch.linspace(-3, 3, 200)


def gradient_of(operation, addition):
    x = grid.clone().requires_grad_()
    y = OPERATIONS[operation](x)
    if addition == "y = y + 1":
        y = y + 1
    elif addition == "y += 1":
        y += 1
    else:
        y.data += 1
    try:
        y.sum().backward()
    except RuntimeError as error:
        return str(error)
    return x.grad


explore(
    lambda operation, addition: figures.gradients(
        grid, gradient_of(operation, "y = y + 1"), gradient_of(operation, addition)
    ),
    operation=Choice("Operation", list(OPERATIONS), default="sigmoid"),
    addition=Choice("Addition", ["y = y + 1", "y += 1", "y.data += 1"], default="y.data += 1"),
)

# %% [markdown]
# `sigmoid`, `relu` and `exp` compute their derivative from their *output*, so they save it, and `y += 1`
# raises. `sin` and `gelu` save their *input*, so you can safely change their output. `.data` hides the change
# from autograd's *version counter*, which detects in-place changes. The error goes away, and the backward
# pass reads the changed values. For `sigmoid`, the gradient then has the wrong sign everywhere.

# %% tags=["claims"]
for name in OPERATIONS:
    saves_output = name in ("sigmoid", "relu", "exp")
    assert isinstance(gradient_of(name, "y += 1"), str) == saves_output
    assert torch.allclose(gradient_of(name, "y.data += 1"), gradient_of(name, "y = y + 1")) != saves_output
assert (gradient_of("sigmoid", "y.data += 1") < 0).all()

# %% [markdown]
# ## Why
#
# A traceback shows where PyTorch *noticed* a problem, which can be long after the line that caused it. There
# are three reasons. The GPU runs asynchronously, behind Python. The backward pass runs after the forward
# pass. And DDP checks an iteration only when the next one begins.
#
# ### Expected to have finished reduction
#
# DDP averages gradients in buckets, and sends a bucket when all its gradients are ready. If a parameter gets
# no gradient, its bucket is never sent. This model has a `pooler` that the loss does not depend on, as a BERT
# model has when you train it on tokens. It runs on two ranks, on the CPU.


# %%
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.pooler = nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x)


def two_iterations(freeze=False, find_unused_parameters=False):
    encoder = Encoder()
    encoder.pooler.requires_grad_(not freeze)
    model = DistributedDataParallel(encoder, find_unused_parameters=find_unused_parameters)
    return [error_of(lambda: model(torch.randn(8, 4)).sum().backward()) for _ in range(2)]


def three_settings():
    return {
        "pooler frozen": two_iterations(freeze=True),
        "find_unused_parameters=True": two_iterations(find_unused_parameters=True),
        "as it is": two_iterations(),
    }


outcomes, _ = launch(three_settings)
for setting, (first, second) in outcomes.items():
    print(f"{setting}\n  iteration 1: {first}\n  iteration 2: {second}")

# %% [markdown]
# The iteration that causes the problem succeeds, and the next forward pass raises the error. Near its end,
# the message lists the parameters by their index among those that require grad. With
# `TORCH_DISTRIBUTED_DEBUG=DETAIL` in the environment, it names them. You can also find them in one process,
# with no DDP: their `.grad` is None after `backward()`.
#
# | The parameter is used by | Do this |
# |:--|:--|
# | No batch, and it should be | Repair the model. This layer was never being trained. |
# | No batch, by design | Remove it, or freeze it before you wrap the model. |
# | Some batches, such as an expert or the head for one task | Pass `find_unused_parameters=True`. It searches the graph in every iteration. |
#
# The error message recommends `find_unused_parameters=True` in all three cases. In the first case, that hides
# a bug.

# %% tags=["claims"]
assert outcomes["pooler frozen"] == outcomes["find_unused_parameters=True"] == ["no error"] * 2
first, second = outcomes["as it is"]
assert first == "no error" and "finished reduction" in second and "rank 0: 2 3" in second
assert "find_unused_parameters=True" in second and "TORCH_DISTRIBUTED_DEBUG" in second

# %% [markdown] ids="errors-that-point-at-the-right-line"
# ### Errors that point at the correct line
#
# For these, go up the traceback to the last line of your own code. Print the `shape`, `dtype` and `device` of each
# tensor on that line. The `meta` device stands in for a GPU here.

# %%
linear = nn.Linear(64, 10)
direct_errors = {
    "A mask made without device=": error_of(lambda: torch.ones(3, device="meta") * torch.ones(3)),
    "Images not flattened": error_of(lambda: linear(torch.ones(32, 8, 8))),
    "float64 data from NumPy": error_of(lambda: linear(torch.ones(32, 64, dtype=torch.float64))),
    "Logits of shape (B, T, V)": error_of(
        lambda: F.cross_entropy(torch.ones(2, 5, 9), torch.ones(2, 5).long())
    ),
}
for cause, message in direct_errors.items():
    print(f"{cause:<28} {message}")

# %% [markdown]
# On a GPU, the first message is `Expected all tensors to be on the same device`. Fix it at the line that
# *creates* the CPU tensor: look for `torch.arange` or `torch.zeros` without `device=`, a `.to(device)` whose
# result is not assigned, or a tensor that is not registered as a buffer (lesson 04). In the second message,
# `mat1` is your input with its leading dimensions merged, and `mat2` is the transposed weight.

# %% tags=["claims"]
devices, shapes, dtypes, classes = direct_errors.values()
assert "device" in devices and "256x8 and 64x10" in shapes and "dtype" in dtypes and "target size" in classes

# %% [markdown]
# ## Exercises
#
# ### Exercise 1: test a batch
#
# Easy, 5 minutes. Test each batch while it is still on the CPU, for example in your `collate_fn`. There it costs
# little, and you can say what is wrong.


# %% exercise="batch_problems"
def batch_problems(input_ids, labels, vocab_size, num_classes, max_length):
    """Return the set of all the reasons for which this batch would cause a device-side assert.

    Both tensors hold integers, and have the shape (batch, length). Do not change them.

    "input_ids"  An id is not valid for nn.Embedding(vocab_size, width).
    "labels"     A label is not valid for F.cross_entropy with `num_classes` classes. -100 is valid, even everywhere.
    "length"     The positions, counted from 0, do not fit nn.Embedding(max_length, width).

    >>> batch_problems(torch.tensor([[3, 50]]), torch.tensor([[-100, 1]]), 50, num_classes=2, max_length=8)
    {'input_ids'}
    """
    ### BEGIN SOLUTION
    counted = labels[labels != -100]
    problems = set()
    if ((input_ids < 0) | (input_ids >= vocab_size)).any():
        problems.add("input_ids")
    if ((counted < 0) | (counted >= num_classes)).any():
        problems.add("labels")
    if input_ids.shape[1] > max_length:
        problems.add("length")
    return problems
    ### END SOLUTION


# %% [markdown] final_hint="batch_problems"
# An index is bad if it is below 0, or at least the table's size. Apply that to `input_ids`, and to
# `labels[labels != -100]`. The length is bad if `input_ids.shape[1]` is greater than `max_length`.

# %% [markdown] explanation="batch_problems"
# -100 is special only to the loss. In `input_ids` it is an error, which happens when the labels and the ids
# share one tensor (lesson 28). Take `vocab_size` from the model's embedding, and not from the tokenizer: the
# bug is usually that the two differ. In `transformers`, `model.resize_token_embeddings(len(tokenizer))`
# repairs that.

# %% [markdown]
# ### Exercise 2: what is DDP waiting for?
#
# Medium, 7 minutes. The result tells you which row of the table above applies to each parameter.


# %% exercise="unused_parameters"
def unused_parameters(model, batches, compute_loss):
    """Return (never, sometimes): two sets of names from `model.named_parameters()`.

    `batches` is a list, and `compute_loss(model, batch)` gives a batch's loss. `never` has the parameters that get a
    gradient from no batch. `sometimes` has those that get one from some batches, and not from all.
    A gradient of zeros counts as a gradient. Frozen parameters belong in neither set.
    `.grad` may hold old values, which you may overwrite.

    >>> model = nn.ModuleDict({"body": nn.Linear(4, 4), "pooler": nn.Linear(4, 4, bias=False)})
    >>> unused_parameters(model, [torch.ones(4)], lambda model, batch: model.body(batch).sum())
    ({'pooler.weight'}, set())
    """
    ### BEGIN SOLUTION
    unused = []
    for batch in batches:
        model.zero_grad()
        compute_loss(model, batch).backward()
        unused.append({name for name, p in model.named_parameters() if p.requires_grad and p.grad is None})
    never = set.intersection(*unused)
    return never, set.union(*unused) - never
    ### END SOLUTION


# %% [markdown] final_hint="unused_parameters"
# For each batch, call `model.zero_grad()`, run the backward pass, and collect the names of the parameters that require
# grad and whose `.grad` is None. `never` is the intersection of those sets. `sometimes` is the rest of their union.

# %% [markdown] explanation="unused_parameters"
# `zero_grad()` sets each `.grad` to None, so afterwards None means that this batch did not reach the
# parameter. Run this on the plain model, in training mode, with batches of every kind. This error can appear
# hours into a run, because it may need a rare batch, such as an image with no objects for a detector.

# %% [markdown] ids="exercise-3-one-error-after-another"
# ### Exercise 3: repair a function with several errors
#
# Harder, 12 minutes. This function gives each word of a sentence a tag. Each error hides the next one. Make it do what
# its docstring says, on any device. To read the tracebacks yourself, call it with this model, which is on the CPU.

# %%
tagger = nn.ModuleDict(
    {
        "embed": nn.Embedding(20, 8),
        "position": nn.Embedding(4, 8),
        "mix": nn.Linear(8, 8),
        "gate": nn.Linear(8, 8),
        "head": nn.Linear(8, 3),
    }
)


# %% exercise="tagging_loss"
def tagging_loss(model, sentences, tags):
    """Return the mean cross-entropy over the batch's tokens, as a tensor that is ready for `backward()`.

    `sentences` is a list of lists of token ids. `tags` has a tag for each token. The tags are numbered from 1, and
    tag 1 belongs to the head's first output. Of a sentence that is too long for `model.position`, only the start
    that fits is used. A token's logits are computed like this, with its position counted from 0:

        h = embed(token) + position(its position)
        h = h + relu(mix(h))
        logits = head(h * sigmoid(gate(h)))

    >>> model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("mix", "gate", "head")})
    >>> model.update({"embed": nn.Embedding(20, 3), "position": nn.Embedding(4, 3)})
    >>> both = tagging_loss(model, [[5, 0, 7, 2, 9], [4]], [[1, 3, 2, 2, 1], [3]])
    >>> first = tagging_loss(model, [[5, 0, 7, 2]], [[1, 3, 2, 2]])
    >>> second = tagging_loss(model, [[4]], [[3]])
    >>> torch.allclose(both, (4 * first + second) / 5)  # a mean over 4 + 1 tokens
    True
    """
    ### BEGIN SOLUTION
    device = model.head.weight.device
    limit = model.position.num_embeddings
    id_rows = [torch.tensor(sentence[:limit]) for sentence in sentences]
    label_rows = [torch.tensor(row[:limit]) - 1 for row in tags]
    input_ids = nn.utils.rnn.pad_sequence(id_rows, batch_first=True).to(device)
    labels = nn.utils.rnn.pad_sequence(label_rows, batch_first=True, padding_value=-100).to(device)

    positions = torch.arange(input_ids.shape[1], device=device)
    hidden = model.embed(input_ids) + model.position(positions)
    hidden = hidden + model.mix(hidden).relu()
    logits = model.head(hidden * model.gate(hidden).sigmoid())
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    device = model.head.weight.device
    longest = max(len(sentence) for sentence in sentences)

    # Pad the batch. The loss ignores -100.
    shape = (len(sentences), longest)
    input_ids = torch.full(shape, -100)
    labels = torch.full(shape, -100)
    for row, sentence in enumerate(sentences):
        length = len(sentence)
        input_ids[row, :length] = torch.tensor(sentence)
        labels[row, :length] = torch.tensor(tags[row])
    input_ids = input_ids.to(device)
    labels.to(device)

    # Embed the tokens and their positions.
    positions = torch.arange(longest)
    embedded = model.embed(input_ids)
    embedded += model.position(positions)

    # A residual block. Working in place saves memory.
    hidden = model.mix(embedded)
    hidden = F.relu(hidden, inplace=True)
    hidden += embedded

    # A gate, which can switch features off.
    gate = model.gate(hidden).sigmoid()
    hidden *= gate

    logits = model.head(hidden)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


# %% [markdown] final_hint="tagging_loss"
# Subtract 1 from the tags. Pad `input_ids` with 0. Cut each sentence and its tags to `model.position.num_embeddings`.
# Write the residual sum and the gate's product without `+=` and `*=`. Keep the result of `labels.to(device)`, and make
# `positions` on the device.

# %% [markdown] explanation="tagging_loss"
# Three indices were out of range: the last tag, the padding's id, and the positions of a long sentence. On a
# GPU, all three give the same device-side assert. `hidden += embedded` overwrote the output that the ReLU had
# saved, and `hidden *= gate` overwrote the input that `model.gate` had saved. The other two in-place
# operations were harmless, since nothing had saved their tensors yet. `labels` and `positions` stayed on the
# CPU.

# %% [markdown]
# ## Is this a bug?
#
# ```python
# score = discriminator(generator(noise))
# d_loss, g_loss = F.softplus(score).mean(), F.softplus(-score).mean()
# d_loss.backward(retain_graph=True)
# d_optimizer.step()
# g_loss.backward()
# ```
#
# - [ ] No: it has no in-place operation.
#   `step()` is one. It changes the discriminator's weights, which the graph has saved.
# - [x] Yes: the last line raises the in-place error.
#   Train the discriminator on `fake.detach()`. After its step, run it again on `fake` for the generator's loss.

# %% [markdown]
# ```python
# out = self.norm(self.conv(x))      # BatchNorm
# out += x
# out = F.relu(out, inplace=True)
# ```
#
# - [ ] Yes: `out` is changed in place twice.
#   That matters only for a tensor that an operation has already saved.
# - [x] No.
#   BatchNorm saves its input, and addition saves nothing. The ReLU saves `out` after both changes.

# %% tags=["claims"]
generator, discriminator = nn.Linear(2, 2), nn.Linear(2, 1)
score = discriminator(generator(torch.randn(4, 2)))
F.softplus(score).mean().backward(retain_graph=True)
torch.optim.SGD(discriminator.parameters()).step()
assert "inplace operation" in error_of(F.softplus(-score).mean().backward)
image = torch.randn(2, 3, 4, 4)
out = nn.BatchNorm2d(3)(nn.Conv2d(3, 3, 1)(image))
out += image
assert error_of(F.relu(out, inplace=True).sum().backward) == "no error"

# %% [markdown]
# ## Keep this
#
# | The message | The cause is | First step |
# |:--|:--|:--|
# | `device-side assert triggered` | In an earlier kernel | Restart the process, and run the batch on the CPU |
# | `modified by an inplace operation` | After the operation that it names | Read forwards from there, up to `backward()` |
# | `Expected to have finished reduction` | In the previous iteration | List the parameters whose `.grad` is None |
# | `Expected all tensors to be on the same device` | Where the CPU tensor was made | Print each operand's device |
#
# Do not trust a fix that you cannot explain, such as `clamp`, `.data`, `retain_graph=True` or
# `find_unused_parameters=True`.
#
# In PyTorch's documentation:
# [asynchronous execution](https://docs.pytorch.org/docs/stable/notes/cuda.html#asynchronous-execution) and
# [in-place operations](https://docs.pytorch.org/docs/stable/notes/autograd.html#in-place-operations-with-autograd).
# The same errors in public reports: [a larger tokenizer](https://github.com/huggingface/transformers/issues/1848),
# [long inputs](https://github.com/NVIDIA/garak/issues/199),
# [writing into a ReLU's output](https://github.com/AggMan96/RK-Net/issues/9),
# [a GAN's optimizer step](https://github.com/pytorch/pytorch/issues/39141) and
# [DDP's unfinished reduction](https://github.com/pytorch/pytorch/issues/43259).
