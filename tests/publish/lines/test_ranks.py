"""The lines about several processes. Those that communicate run on two real ranks."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autograder.probes.collectives import watch_collectives
from autograder.probes.shards import is_sharded, state_bytes
from tests.publish.lines.scene import close, error, gives

pytestmark = pytest.mark.usefixtures("no_ranks_left")


def _of_each_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def _mine(tensor):
    return tensor[dist.get_rank() :: 2]


@gives(["cpu"], ["meta"])
def test_cpu_tensor_in_collective(s):
    sent = []
    s.run(count=1, device="meta", dist=SimpleNamespace(all_reduce=lambda each: sent.append(each.device.type)))
    return sent


@gives(ranks=2)
def test_gradients_not_averaged(s):
    expected = s.gradient_of(s.inputs, s.targets)
    return close(s.run(inputs=_mine(s.inputs), targets=_mine(s.targets)).gradient(), expected)


@gives(ranks=2)
def test_averaged_twice(s):
    expected = s.gradient_of(s.inputs, s.targets)
    s.run(ddp=DistributedDataParallel(s.model), inputs=_mine(s.inputs), targets=_mine(s.targets))
    return close(s.gradient(), expected)


@gives(ranks=2)
def test_tokens_counted_per_rank(s):
    s.targets[:6:2] = -100
    expected = s.gradient_of(s.inputs, s.targets)
    ddp = DistributedDataParallel(s.model)
    summed_loss = s.loss_fn(ddp(_mine(s.inputs)), _mine(s.targets), reduction="sum")
    s.run(labels=_mine(s.targets), summed_loss=summed_loss).loss.backward()
    return close(s.gradient(), expected)


@gives(error("all_reduce"), 2, ranks=2)
def test_collective_mismatch(s):
    return s.run(correct=torch.tensor(1), print=id).correct.item()


@gives(0, 0.25, ranks=2)
def test_result_not_combined(s):
    return s.run(correct=dist.get_rank(), count=2, device="cpu").accuracy.item()


@gives(2, 1.5, ranks=2)
def test_mean_of_rank_means(s):
    return s.run(loss_sum=torch.tensor(3.0), count=torch.tensor([3, 1][dist.get_rank()])).mean.item()


@gives(3, 1, ranks=2)
def test_all_reduce_every_micro_batch(s):
    ddp = DistributedDataParallel(s.model)
    with watch_collectives() as seen:
        s.run(ddp=ddp, window=s.loader, loss_of=lambda ddp, part: s.loss_fn(ddp(part[0]), part[1]))
    return sum(each.name == "all_reduce" for each in seen)


@gives([1, 1], [1, 0], ranks=2)
def test_every_rank_saves(s):
    saves = []
    s.run(everything=None, torch=SimpleNamespace(save=lambda _, path: saves.append(path)))
    return _of_each_rank(len(saves))


@gives("module.0.weight", "0.weight", ranks=2)
def test_wrapper_saved(s):
    ddp = DistributedDataParallel(s.model)
    if dist.get_rank() == 0:
        s.run(ddp=ddp)
        return next(iter(torch.load("weights.pt")))
    return None


def _orders(s, **names):
    sampler = s.DistributedSampler(range(20), num_replicas=2, rank=0)
    batches = []
    s.run(sampler=sampler, loader=sampler, train_on=batches.append, **names)
    return batches


@gives(True, False)
def test_missing_set_epoch(s):
    batches = _orders(s, epochs=2)
    return batches[:10] == batches[10:]


@gives(1, 4)
def test_wrong_sampler_epoch(s):
    _orders(s, epochs=5, first_epoch=3)
    return s.sampler.epoch


def _samples_of_all(indices):
    return sorted(index for share in _of_each_rank(list(map(int, indices))) for index in share)


@gives(ranks=2)
def test_data_not_split(s):
    return _samples_of_all(*s.run(train_set=range(20)).loader) == list(range(20))


@gives(ranks=2)
def test_ranks_shuffle_apart(s):
    s.run(train_set=range(20), args=SimpleNamespace(seed=0))
    return _samples_of_all(s.sampler) == list(range(20))


@gives(True, False, ranks=2)
def test_sampler_seed_ignored(s):
    first, second = (s.run(train_set=range(20), args=SimpleNamespace(seed=seed)).sampler for seed in (1, 2))
    return list(first) == list(second)


@gives([0, 0, 1, 2], [0, 1, 2], ranks=2)
def test_sampler_padding_kept(s):
    return _samples_of_all(*s.run(val_set=range(3)).val_loader)


@gives([0, 2, 4, 1, 3], [0, 1, 2, 3, 4], ranks=2)
def test_gathered_out_of_order(s):
    mine = torch.tensor(list(s.DistributedSampler(range(5), shuffle=False)))
    return s.run(mine=mine, pieces=[mine.clone(), mine.clone()], val_set=range(5)).predictions.tolist()


@gives(64, 256, ranks=2)
def test_batch_depends_on_ranks(s):
    return sum(_of_each_rank(s.run().per_gpu))


@gives(ranks=2)
def test_dropout_not_resumed(s):
    draws = []
    s.run(
        args=SimpleNamespace(seed=0),
        steps=3,
        batch_for=lambda _: torch.rand(1),
        train_on=draws.append,
        first_step=0,
    )
    s.run(first_step=2)
    return bool(draws[2] == draws[3])


def _bytes_after_an_update(model, inputs):
    optimizer = torch.optim.Adam(model.parameters())
    model(inputs).sum().backward()
    optimizer.step()
    return sum(state_bytes(model, optimizer))


@gives()
def test_state_miscounted(s):
    return s.run(parameter_count=len(s.start)).needed == _bytes_after_an_update(s.model, s.inputs)


def _fully_shard(module):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=init_device_mesh("cpu", (2,)))


@gives([False, True], [True, True], ranks=2)
def test_wrong_parts_sharded(s):
    s.run(parameter_count=32, gpus=2)
    ddp, fsdp = (wrap(nn.Linear(4, 8, False)) for wrap in (DistributedDataParallel, _fully_shard))
    return [
        s.with_ddp == _bytes_after_an_update(ddp, s.inputs),
        s.with_fsdp == _bytes_after_an_update(fsdp, s.inputs),
    ]


@gives(ranks=2)
def test_optimizer_before_sharding(s):
    return s.run(fully_shard=_fully_shard).optimizer.param_groups[0]["params"][0] is s.model[0].weight


@gives([False], [True], ranks=2)
def test_whole_model_gathered(s):
    model = nn.Sequential()
    model.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    second_is_sharded = s.seen(model.layers[0], lambda *_: is_sharded(model.layers[1].weight))
    s.run(model=model, fully_shard=_fully_shard).model(s.inputs)
    return second_is_sharded


@gives(ranks=2)
def test_one_shard_saved(s):
    whole = s.model[0].weight.detach().clone()
    s.run(model=_fully_shard(s.model))
    dist.barrier()
    if Path("weights.pt").exists():
        return torch.load("weights.pt")["0.weight"].to_local().shape == whole.shape
    loaded = {"0.weight": torch.zeros_like(whole)}
    s.dcp.load(loaded, checkpoint_id="weights")
    return loaded["0.weight"].equal(whole)
