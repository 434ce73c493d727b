"""Runs the wrong and the correct lines of a mistake's page, among the names that they use."""

import contextlib
import copy
import importlib
import itertools
import math
import os
import random
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info, random_split

from autograder.probes.loop import flat_weights
from autograder.publish.site.mistake_pages import all_lines
from autograder.ranks import launch

IMPORTED = {"torch": torch, "nn": nn, "F": F, "dist": dist, "np": np} | {
    each.__name__: each
    for each in (
        *(copy, itertools, math, os, random, checkpoint, get_worker_info, random_split),
        *(DataLoader, Dataset, DistributedDataParallel, DistributedSampler),
    )
}


class Scene:
    """The fragment's global names are the attributes. It starts with a small classifier and its data."""

    def __init__(self, code):
        torch.manual_seed(0)
        vars(self).update(IMPORTED)
        self.code = code
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.start = flat_weights(self.model)
        self.inputs = torch.randn(10, 4)
        self.targets = torch.arange(10) % 3
        self.loader = list(zip(self.inputs.split(4), self.targets.split(4), strict=True))
        self.loss_fn = F.cross_entropy
        self.loss = F.cross_entropy(self.model(self.inputs), self.targets)

    def run(self, cuda="cuda", /, **names):
        """`cuda` is the device that stands in where the lines say "cuda"."""
        vars(self).update(names)
        exec(self.code.replace('"cuda"', f'"{cuda}"'), vars(self))
        return self

    def moved(self):
        return not torch.equal(flat_weights(self.model), self.start)

    def gradient(self):
        return flat(parameter.grad for parameter in self.model.parameters())

    def gradient_of(self, inputs, targets):
        loss = F.cross_entropy(self.model(inputs), targets)
        return flat(torch.autograd.grad(loss, list(self.model.parameters())))

    def seen(self, module, what=lambda inputs, output: output):
        """A list that gains an item each time the module runs."""
        items = []
        module.register_forward_hook(lambda _, inputs, output: items.append(what(inputs[0], output)))
        return items


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def close(first, second):
    return torch.allclose(torch.as_tensor(first).double(), torch.as_tensor(second).double(), atol=1e-5)


def _observe(module, name, sign):
    code = all_lines()[name.removeprefix("test_").replace("_", "-")].code(sign)
    return getattr(importlib.import_module(module), name).observe(Scene(code))


def gives(wrong=False, right=True, ranks=0):
    """Makes a test of a function that is named for a mistake, runs a `Scene` and returns what it saw.

    A compiled pattern as `wrong` is the error that the wrong lines raise. With `ranks`, rank 0 reports.
    """

    def decorate(observe):
        def side(sign):
            arguments = (observe.__module__, observe.__name__, sign)
            return launch(_observe, *arguments, ranks=ranks)[0] if ranks else _observe(*arguments)

        def test(tmp_path):
            with contextlib.chdir(tmp_path), torch.random.fork_rng(devices=[]):
                assert side("+") == right
                if isinstance(wrong, re.Pattern):
                    with pytest.raises(Exception, match=wrong):
                        side("-")
                else:
                    assert side("-") == wrong

        test.observe = observe
        return test

    return decorate


error = re.compile
