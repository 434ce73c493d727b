# %% [markdown]
# # 21. Sharding with ZeRO and FSDP2
#
# *How much memory each GPU needs, how ZeRO and FSDP divide it, and how to save a sharded checkpoint.*
#
# The model runs out of memory (OOM) on one GPU, so you give it eight. It runs out of memory on all eight, at
# the same line. You switch to FSDP (Fully Sharded Data Parallel), and the peak memory falls far less than it
# should.
#
# About 30 minutes. It builds on lesson 19 for ranks and `launch`, and on lesson 17 for optimizer state.

# %% tags=["setup"]
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from autograder import check, choose_device, hint, solution
from autograder.probes.shards import PeakBytes, state_bytes
from autograder.ranks import launch, rank_device
from autograder.visuals import Choice, Slider, explore, load_digits
from autograder.visuals import sharding as figures

device = choose_device()  # CUDA if it is there. To override: choose_device("cpu")

# %% [markdown]
# ## Predict
#
# A model has a billion float32 parameters, which is 4 GB. You train it with Adam and DDP on eight GPUs. How
# much memory does each GPU need for parameters, gradients and optimizer state? Decide first, then click your
# answer.
#
# - [ ] 0.5 GB, an eighth of the model.
#   DDP divides the batch. It does not divide the model.
# - [ ] 2 GB, an eighth of everything.
#   That is what FSDP achieves. With DDP every rank has a full copy of everything.
# - [ ] 8 GB, for the parameters and their gradients.
#   Adam also keeps two running averages for each parameter, and those are half of the total.
# - [x] 16 GB, the same as on one GPU.
#   Each parameter takes 4 bytes, its gradient 4 bytes, and Adam's two running averages 8 bytes. Every rank
#   has all of them.

# %% [markdown]
# ## Watch it break
#
# To *shard* a tensor is to give each rank one slice of it, called a *shard*. DDP shards nothing. PyTorch has
# two tools that do.
#
# - **ZeRO** (Zero Redundancy Optimizer), here the class `ZeroRedundancyOptimizer`, is used together with
#   DDP. Each rank keeps the optimizer state for only some of the parameters, and updates only those. This is
#   *stage 1* of the method, or ZeRO-1, and "ZeRO" means that stage in this lesson. Other libraries also offer
#   stage 2, which shards the gradients too, and stage 3, which also shards the parameters.
# - **FSDP2**, the function `fully_shard`, works like stage 3. It shards the parameters, frozen or not, and
#   so also the gradients and the optimizer state. Each call makes one *unit*: a group of parameters that are
#   gathered and freed together. The *device mesh* says which ranks to shard over, and the type of their
#   devices.
#
# The model is built on the CPU. DDP needs the whole model on the rank's device. For FSDP2, do not call
# `model.to(device)`, because a model that needs sharding may not fit there. `fully_shard` moves one unit at a
# time to the device, and keeps only this rank's shard of it.
#
# The last of the four setups below, FSDP2 with only one unit, is the mistake from the start of this lesson.

# %%
(train_x, train_y), _ = load_digits()
demo_device = device if torch.cuda.device_count() >= 3 else "cpu"  # the same for two ranks and for three


def new_model(width, depth, seed=0):
    torch.manual_seed(seed)  # unlike DDP, FSDP does not copy rank 0's weights
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, 10))


def set_up(model, strategy):
    if strategy in ("ddp", "zero"):
        model = DistributedDataParallel(model.to(rank_device()))
    else:
        mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
        if strategy != "fsdp, one unit":
            for block in model[1:-1]:
                fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)  # takes the parameters that are left
    settings = {"lr": 0.01, "foreach": False}  # one tensor at a time, on a GPU as on a CPU
    if strategy == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import; only the ranks need it

        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **settings)
    return model, torch.optim.Adam(model.parameters(), **settings)


def train(model, optimizer, updates, batch_size):
    losses = []
    for update in range(updates):
        rows = torch.arange(batch_size) + batch_size * (update * dist.get_world_size() + dist.get_rank())
        x, y = train_x[rows].to(rank_device()), train_y[rows].to(rank_device())
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def measure(strategy):
    with PeakBytes() as memory:
        model, optimizer = set_up(new_model(width=384, depth=6), strategy)
        train(model, optimizer, updates=2, batch_size=8)
    return *state_bytes(model, optimizer), memory.peak, memory.allocator_peak


strategies = ["ddp", "zero", "fsdp", "fsdp, one unit"]
measured = {
    ranks: {
        strategy: launch(measure, strategy, ranks=ranks, device=demo_device)[0] for strategy in strategies
    }
    for ranks in (2, 3)
}
figures.bytes_per_rank(measured)

# %% [markdown]
# These are the measured sizes of a real rank's tensors. DDP's bar is the same with two ranks and with three.
# DDP needs even more than 16 bytes per parameter, because its communication buckets hold a second copy of the
# gradients. They are part of the grey working memory. ZeRO divides the optimizer state by the number of
# ranks. FSDP2 divides the parameters, the gradients and the optimizer state.
#
# With one unit, FSDP2 stores just as little between steps, but its peak memory is much higher. To run a unit,
# it has to gather all of that unit's parameters, and here the unit is the whole model.

# %% tags=["claims"]
count = 65 * 384 + 6 * 385 * 384 + 385 * 10
assert measured[2]["ddp"][:3] == measured[3]["ddp"][:3] == (4 * count, 4 * count, 8 * count)
assert abs(measured[2]["ddp"][3] / measured[3]["ddp"][3] - 1) < 0.02 and measured[2]["ddp"][3] >= 20 * count
for ranks, found in measured.items():
    assert found["zero"][:2] == found["ddp"][:2] and abs(found["zero"][2] * ranks / (8 * count) - 1) < 0.1
    assert all(abs(found["fsdp"][part] * ranks / found["ddp"][part] - 1) < 0.02 for part in range(3))
    assert found["fsdp, one unit"][:3] == found["fsdp"][:3]
    assert found["fsdp, one unit"][3] > 1.25 * found["fsdp"][3]

# %% [markdown]
# Sharding changes where the numbers are stored, but not what is computed. There is one more common mistake,
# though. With DDP, you can build the optimizer before you wrap the model. Try that with FSDP2.


# %%
def curve(strategy, optimizer_first=False):
    model = new_model(width=64, depth=1)
    early = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer = set_up(model, strategy)
    return train(model, early if optimizer_first else optimizer, updates=16, batch_size=40)


curves = {strategy: launch(curve, strategy, device=device)[0] for strategy in ("ddp", "zero", "fsdp")}
stale = launch(curve, "fsdp", True, device=device)[0]
figures.losses(curves, stale)

# %% [markdown]
# The loss curves of the three strategies overlap. The optimizer that was built first trains nothing, and
# raises no error. `fully_shard` replaced the model's parameters with new ones, and the old ones in the
# optimizer never get a gradient.

# %% tags=["claims"]
assert all(torch.allclose(torch.tensor(c), torch.tensor(curves["ddp"]), atol=0.01) for c in curves.values())
assert curves["ddp"][-1] < 1 and min(stale) > 2.2
assert launch(curve, "ddp", True, device=device)[0][-1] < 1

# %% [markdown]
# ## Turn the knob
#
# Will your model fit? The estimate below counts parameters, gradients, optimizer state, DDP's buckets, and
# working memory as large as four blocks. First compare it with what you have just measured.

# %%
parameters = measured[2]["ddp"][0] // 4
for ranks, found in measured.items():
    for strategy in ("ddp", "zero", "fsdp"):
        estimated = figures.estimate(strategy, parameters, blocks=6, ranks=ranks)[3] / 1e6
        peak = found[strategy][3] / 1e6
        print(f"{ranks} ranks, {strategy:<5} estimated {estimated:5.1f} MB, measured {peak:5.1f} MB")

# %% tags=["claims"]
for ranks, found in measured.items():
    for strategy in ("ddp", "zero", "fsdp"):
        assert abs(figures.estimate(strategy, parameters, 6, ranks)[3] / found[strategy][3] - 1) < 0.2

# %% [markdown]
# The estimate is within 20% of each measurement. Now apply it to a large model of 32 blocks.


# %%
def draw(billions, ranks, gigabytes):
    return figures.will_it_fit(billions * 1e9, blocks=32, ranks=ranks, gigabytes=gigabytes)


explore(
    draw,
    billions=Slider("Parameters (billions)", [0.1, 0.3, 1, 3, 7, 13, 30, 70], default=7),
    ranks=Slider("Ranks", [1, 2, 4, 8, 16, 64, 256], default=8),
    gigabytes=Choice("GPU memory (GB)", [15, 24, 40, 80], default=80),
)

# %% [markdown]
# With DDP, more ranks never reduce the memory per rank. With ZeRO they reduce only the optimizer state, so
# the parameters, gradients and buckets remain. With FSDP2 and many ranks, almost only the working memory
# remains, and that depends on the size of a unit.
#
# You can trust "does not fit" more than "fits", because the estimate leaves out the activations. They grow
# with each rank's batch size, and none of these strategies shards them. Lesson 15 reduces them with gradient
# checkpointing.

# %% tags=["claims"]
few, many = ({s: figures.estimate(s, 7e9, 32, ranks)[3] for s in strategies[:3]} for ranks in (2, 256))
assert few["ddp"] == many["ddp"] and 12 * 7e9 < many["zero"] < few["zero"]
assert many["fsdp"] < 1.2 * 4 * 28e9 / 32

# %% [markdown]
# ## Why
#
# With DDP all ranks make the same update from the same state, so all copies except one are redundant. The
# other strategies remove copies, and need more communication in return.
#
# | | Sharded between the ranks | Sent in each step | Choose it when |
# |:--|:--|:--|:--|
# | DDP | Nothing | Gradients, all-reduced | Everything fits |
# | ZeRO, stage 1 | Optimizer state | Gradients, all-reduced; and each rank broadcasts the parameters that it has updated | Parameters and gradients fit, but the optimizer state does not |
# | FSDP2, like stage 3 | Parameters, gradients and optimizer state | Each unit's parameters, all-gathered for the forward pass and again for the backward pass; then its gradients | Even the parameters and gradients do not fit |
#
# Just before a unit runs, FSDP2 *all-gathers* its parameters: every rank gets the shards of all the others.
# Afterwards it frees them again, which is called *resharding*. In the backward pass it averages the unit's
# gradient over the ranks, and gives each rank only its own shard of the result. That collective is called
# *reduce-scatter*.
#
# A call of `fully_shard` takes all the parameters of its module and submodules that are not yet in a unit. So
# call it on the blocks first, and on the whole model last. A unit that is not inside another unit is a
# *root*. By default a root keeps its gathered parameters after the forward pass, because the backward pass
# normally needs them next. Without the call on the whole model, every block is a root, so all blocks end up
# gathered at the same time.
#
# ### A sharded checkpoint
#
# Between steps each parameter is a `DTensor` (distributed tensor). It reports the shape of the full tensor,
# but holds only one shard. So if only rank 0 saved, as in lesson 19, the file would hold only a part of the
# model. With `torch.distributed.checkpoint`, or `dcp`, every rank writes its own shards into one folder. Any
# number of ranks can load them. Here two ranks save the weights, and three load them.
#
# The ranks that load never hold the whole model, not even on the CPU. They build it on the `meta` device of
# lesson 04, where it takes no memory, and shard it there. `to_empty` then allocates memory for each shard,
# without initialising it. So everything has to be loaded or initialised afterwards, including the buffers.


# %%
def empty_shards(width, depth):
    with torch.device("meta"):
        model = new_model(width, depth)
    model, _ = set_up(model, "fsdp")
    return model.to_empty(device=rank_device())  # to train it, build the optimizer after this


def save_or_load(folder, saving):
    model = set_up(new_model(width=64, depth=1), "fsdp")[0] if saving else empty_shards(width=64, depth=1)
    state = model.state_dict()
    if saving:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)  # fills the tensors in `state`, and returns nothing
        model.load_state_dict(state)
    weight = model[0].weight
    print(f"a weight of shape {tuple(weight.shape)}; this rank holds {tuple(weight.to_local().shape)}")
    return weight.full_tensor().detach().cpu()  # a collective


with tempfile.TemporaryDirectory() as folder:
    saved = launch(save_or_load, folder, True, ranks=2, device=demo_device)[0]
    files = sorted(path.name for path in Path(folder).iterdir())
    print("files:", *files)
    loaded = launch(save_or_load, folder, False, ranks=3, device=demo_device)[0]
print("the same weight:", torch.equal(saved, loaded))

# %% tags=["claims"]
assert torch.equal(saved, loaded) and sum(name.endswith(".distcp") for name in files) == 2


def whole_after_forward(with_root):
    model, mesh = new_model(width=8, depth=2), init_device_mesh("cpu", (2,))
    for unit in [*model[1:-1], model] if with_root else model[1:-1]:
        fully_shard(unit, mesh=mesh)
    model(train_x[:2])
    return [not hasattr(layer.weight, "to_local") for layer in (model[0], model[1][0], model[2][0])]


def peak_while_building(on_meta):
    with PeakBytes() as memory:
        empty_shards(384, 6) if on_meta else set_up(new_model(384, 6), "fsdp")
    return memory.peak


assert launch(peak_while_building, True)[0] < 0.51 * 4 * count
assert launch(peak_while_building, False)[0] >= 4 * count
assert launch(whole_after_forward, True)[0] == [True, False, False]
assert launch(whole_after_forward, False)[0] == [True, True, True]

# %% [markdown]
# ## Exercises
#
# ### Exercise 1: compute the memory of each rank
#
# Easy, 5 minutes. When you fine-tune, some of the parameters are frozen.


# %% exercise="training_bytes"
def training_bytes(trainable, frozen, ranks, strategy):
    """Return the bytes that one rank holds, as `(parameters, gradients, optimizer_state)`.

    `trainable` and `frozen` are numbers of float32 parameters, and both are multiples of `ranks`. The
    optimizer is Adam. `strategy` is "ddp", "zero" (stage 1) or "fsdp". Leave out buckets, working memory and
    step counters.

    >>> training_bytes(trainable=1000, frozen=0, ranks=1, strategy="ddp")
    (4000, 4000, 8000)
    """
    ### BEGIN SOLUTION
    parameters, gradients, state = 4 * (trainable + frozen), 4 * trainable, 8 * trainable
    if strategy == "fsdp":
        return parameters // ranks, gradients // ranks, state // ranks
    return parameters, gradients, state // ranks if strategy == "zero" else state
    ### END SOLUTION


# %% [markdown] final_hint="training_bytes"
# One process holds `4 * (trainable + frozen)`, `4 * trainable` and `8 * trainable` bytes. Divide the last by
# `ranks` for "zero", and all three for "fsdp".

# %% [markdown] explanation="training_bytes"
# A trainable parameter costs 16 bytes, and a frozen one 4 bytes. So when most of a model is frozen, ZeRO has
# little optimizer state to shard, and only FSDP2 saves much memory.

# %% [markdown] ids="exercise-2-repair-the-set-up"
# ### Exercise 2: repair the setup
#
# Medium, 5 minutes. From here on, the check runs your code on every rank.


# %% exercise="shard_model"
def shard_model(model, mesh, make_optimizer):
    """Shard every parameter of `model` over `mesh` with FSDP2, in place, and return its optimizer.

    The model has the layers `embed` and `head`, and between them the list `blocks`. At most two blocks may be
    gathered (unsharded) at a time. `make_optimizer(parameters)` builds the optimizer. All ranks start with
    equal weights.

    >>> def example():
    ...     model = nn.Module()
    ...     model.embed = nn.Linear(4, 8)
    ...     model.blocks = nn.ModuleList([nn.Linear(8, 8)])
    ...     model.head = nn.Linear(8, 10)
    ...     shard_model(model, init_device_mesh("cpu", (2,)), torch.optim.Adam)
    ...     return tuple(model.head.weight.to_local().shape)
    >>> launch(example)
    [(5, 8), (5, 8)]
    """
    ### BEGIN SOLUTION
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return make_optimizer(model.parameters())
    ### END SOLUTION
    # To repair: delete the two lines above and this one, then correct the code below.
    optimizer = make_optimizer(model.parameters())
    fully_shard(model, mesh=mesh)
    return optimizer


# %% [markdown] final_hint="shard_model"
# Call `fully_shard(block, mesh=mesh)` for each block in `model.blocks`, then for the model itself, and only
# then build the optimizer.

# %% [markdown] explanation="shard_model"
# The blocks come first, because a call takes all the parameters that are not yet in a unit. The call on the
# whole model then takes `embed` and `head`. Without it, their gradients would not be averaged over the ranks.
# The optimizer comes last, so that it holds the sharded parameters, and its state is sharded too.

# %% [markdown] ids="exercise-3-resume-from-shards"
# ### Exercise 3: resume from a sharded checkpoint
#
# Harder, 10 minutes. To resume a run you also need the optimizer state, and here `dcp` has a pitfall. It
# loads only the entries that your dictionary already has, and a new optimizer has no state yet. Two functions
# solve that:
#
# - `get_state_dict(model, optimizer)` returns a pair: the model's state and the optimizer's. It creates
#   the optimizer's entries if they are missing.
# - `set_state_dict(model, optimizer, model_state_dict=..., optim_state_dict=...)` loads such a pair into
#   the model and the optimizer.
#
# The dictionary that you give to `dcp` may be nested.


# %% exercise="sharded_checkpoint"
def save_sharded(folder, model, optimizer):
    """Save an FSDP2 model and its optimizer into `folder`, without gathering their shards."""
    ### BEGIN SOLUTION
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
    ### END SOLUTION


def load_sharded(folder, model, optimizer):
    """Load into a new FSDP2 model and optimizer, so that the next update matches the uninterrupted run.

    The number of ranks may differ from the number that saved. A scheduler may have changed the learning rate.

    >>> def example(save_or_load, folder, lr):
    ...     mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    ...     model = fully_shard(nn.Linear(6, 6), mesh=mesh)
    ...     optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    ...     save_or_load(folder, model, optimizer)
    ...     return optimizer.param_groups[0]["lr"]
    >>> folder = Path(tempfile.mkdtemp())
    >>> launch(example, save_sharded, folder, 0.003, ranks=2)
    [0.003, 0.003]
    >>> launch(example, load_sharded, folder, 0.01, ranks=3)
    [0.003, 0.003, 0.003]
    """
    ### BEGIN SOLUTION
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    ### END SOLUTION


# %% [markdown] final_hint="sharded_checkpoint"
# In both functions, put the two results of `get_state_dict(model, optimizer)` into one dictionary. Give it to
# `dcp.save` or `dcp.load`, with `checkpoint_id=folder`, on every rank. After loading, give its two entries to
# `set_state_dict`.

# %% [markdown] explanation="sharded_checkpoint"
# The dictionary tells `dcp.load` which shards this rank needs, so the number of ranks may change. Tensors are
# filled in place. Plain values such as the learning rate change only in the dictionary, and `set_state_dict`
# copies them into the optimizer. You still need to save the other state from lesson 18, such as the scheduler
# and the RNG states.

# %% [markdown]
# ## Is this a bug?
#
# The model is sharded with FSDP2.
#
# ```python
# if dist.get_rank() == 0:
#     torch.save(model.state_dict(), "model.pt")
# ```
#
# - [ ] No: the file has every key, with the right shapes.
#   It does, and that is why it looks correct. But a DTensor reports the shape of the full tensor, although it
#   holds only one shard.
# - [x] Yes: the file holds only rank 0's shards.
#   The other ranks' shards are not saved anywhere, and are lost when the job ends.
# - [ ] Yes: it hangs, because only one rank calls `state_dict()`.
#   FSDP2's `state_dict()` calls no collective, so it does not hang. Calling `full_tensor()` under that `if`
#   would hang.

# %% [markdown]
# ```python
# for block in model.blocks:
#     fully_shard(block, mesh=mesh)
# fully_shard(model, mesh=mesh)
# print(sum(p.numel() for p in model.parameters()))  # the same number as before
# ```
#
# - [ ] Yes: nothing was sharded.
#   Like `shape`, `numel()` describes the full tensor, not this rank's shard.
# - [x] No.
#   To see what this rank holds, count `p.to_local().numel()`.


# %% tags=["claims"]
def rank_zero_saves(path):
    model, _ = set_up(new_model(width=64, depth=1), "fsdp")
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), path)
        weight = torch.load(path)["0.weight"]
        return weight.numel(), weight.to_local().numel(), model[0].weight.numel()
    return None


with tempfile.TemporaryDirectory() as folder:
    assert launch(rank_zero_saves, Path(folder) / "model.pt")[0] == (4096, 2048, 4096)

# %% [markdown]
# ## Keep this
#
# - With float32 and Adam, a trainable parameter costs 16 bytes, not counting activations. DDP shards none
#   of it.
# - Use DDP if everything fits. Use ZeRO stage 1 if only the optimizer state does not fit. Otherwise use
#   FSDP2.
# - Call `fully_shard` on each block, then on the model, and then build the optimizer.
# - Do not move the whole model to the GPU first. Shard it from the CPU, or from `meta` if it is too large
#   for the CPU's memory.
# - Save and load on every rank, with `dcp`, `get_state_dict` and `set_state_dict`.
#
# In PyTorch's documentation:
# [fully_shard](https://docs.pytorch.org/docs/stable/distributed.fsdp.fully_shard.html),
# [ZeroRedundancyOptimizer](https://docs.pytorch.org/docs/stable/distributed.optim.html) and
# [distributed checkpoints](https://docs.pytorch.org/docs/stable/distributed.checkpoint.html).
