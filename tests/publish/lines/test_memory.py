"""The lines about gradient checkpointing and peak memory."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from autograder.probes.memory import LiveBytes
from tests.publish.lines.scene import close, flat, gives


def _tanh_layers(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))


def _gradients(module, output):
    return flat(torch.autograd.grad(output.square().sum(), list(module.parameters())))


@gives(1, 2)
def test_activations_not_checkpointed(s):
    passes = s.seen(s.model[0])
    s.run(layer=s.model, hidden=s.inputs).hidden.sum().backward()
    return len(passes)


@gives()
def test_wrong_segment_size(s):
    layers, hidden = _tanh_layers(16), torch.randn(1000, 4)
    with LiveBytes() as plain:
        layers(hidden).sum().backward()
    with LiveBytes() as memory:
        s.run(layers=layers, hidden=hidden).hidden.sum().backward()
    return memory.peak < 0.7 * plain.peak


@gives()
def test_reentrant_checkpoint(s):
    with warnings.catch_warnings(action="ignore"):
        s.model[2](s.run(first_layer=s.model[0], images=s.inputs).hidden).sum().backward()
    return s.first_layer.weight.grad is not None


@gives()
def test_recomputed_other_blocks(s):
    layers = _tanh_layers(3)
    expected = _gradients(layers, layers(s.inputs))
    return close(_gradients(layers, s.run(layers=layers, hidden=s.inputs).hidden), expected)


@gives()
def test_recomputed_differently(s):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with torch.random.fork_rng(devices=[]):
        expected = _gradients(layer, layer(s.inputs))
    return close(_gradients(layer, s.run(layer=layer, hidden=s.inputs).hidden), expected)


def _statistics_match_one_pass(s):
    stage = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())
    plain = copy.deepcopy(stage)
    plain(s.inputs)
    return close(s.run(stage=stage, images=s.inputs).stage[0].running_mean, plain[0].running_mean)


@gives()
def test_batchnorm_updated_twice(s):
    return _statistics_match_one_pass(s)


@gives()
def test_batchnorm_update_lost(s):
    return _statistics_match_one_pass(s)


@gives()
def test_activations_miscounted(s):
    scores = torch.empty(2, 3, 5, 5)
    return s.run(layers=1, batch=2, heads=3, length=5).attention_bytes == scores.nbytes


@gives([2048], [1024, 1024])
def test_logits_not_chunked(s):
    rows = s.seen(s.model, lambda inputs, _: len(inputs))
    list(s.run(lm_head=s.model, states=torch.ones(2048, 4)).pieces)
    return rows


@gives(3, 0)
def test_chunks_saved_for_backward(s):
    head = nn.Linear(4, 1000)
    with LiveBytes() as memory:
        s.run(pieces=[s.loader[0]] * 3, loss=0, head_and_loss=lambda x, y: F.cross_entropy(head(x), y))
    return memory.now // (4 * 1000 * 4)


@gives([4000], [0])
def test_oom_exception_kept(s):
    def train_on(batch):
        activations = torch.ones(1000)
        return activations + torch.ones(1000)

    held = []
    with LiveBytes(budget=5000) as memory:
        s.run(batch=None, train_on=train_on, train_in_halves=lambda _: held.append(memory.now))
    return held


@gives([40], [32, 8])
def test_pass_too_large(s):
    rows = s.seen(s.model, lambda inputs, _: len(inputs))
    assert s.run(val_inputs=torch.ones(40, 4)).guesses.shape == (40,)
    return rows


@gives(4, 3)
def test_logits_still_referenced(s):
    with LiveBytes() as memory:
        s.run(model=nn.Linear(4, 1000), inputs=s.inputs.repeat(10, 1), targets=s.targets.repeat(10))
    return memory.peak // (100 * 1000 * 4)


@gives([False], [True])
def test_gradients_outlive_step(s):
    s.loss.backward()
    freed = []
    s.run(validate=lambda model: freed.append(model[0].weight.grad is None))
    return freed
