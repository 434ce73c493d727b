"""The lines about saving, loading and resuming."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from autograder.probes.loop import flat_weights
from tests.publish.lines.scene import close, error, flat, gives


def _halved(model, prefix=""):
    return {key: value / 2 for key, value in model.state_dict(prefix=prefix).items()}


def _loaded_halved(s):
    return close(flat_weights(s.model), s.start / 2)


def _keys_in_the_file(s):
    s.run()
    return list(torch.load("last.pt"))


@gives(["net"], ["net", "adam"])
def test_checkpoint_without_optimizer(s):
    return _keys_in_the_file(s)


@gives(["net"], ["net", "adam"])
def test_state_outside_checkpoint(s):
    return _keys_in_the_file(s)


@gives()
def test_weights_not_restored(s):
    return _loaded_halved(s.run(saved={"net": _halved(s.model)}))


@gives()
def test_state_names_mismatched(s):
    return _loaded_halved(s.run(weights=_halved(s.model, "_orig_mod.")))


@gives()
def test_pretrained_not_loaded(s):
    return _loaded_halved(s.run(weights=_halved(s.model, "module.")))


@gives()
def test_buffers_not_restored(s):
    s.run(model=nn.BatchNorm1d(4))
    return "running_mean" in torch.load("weights.pt")


def _warm_up(step):
    return (step + 1) / 8


def _saved_after_three_steps(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=8)
    scheduler = LambdaLR(optimizer, _warm_up)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    return {"adam": optimizer.state_dict(), "schedule": scheduler.state_dict()}


@gives(1, 4)
def test_optimizer_settings_lost(s):
    s.run(saved=_saved_after_three_steps(s.model), warm_up=_warm_up)
    return s.optimizer.param_groups[0]["lr"]


@gives(4, 1e-5)
def test_new_learning_rate_ignored(s):
    return s.run(saved=_saved_after_three_steps(s.model)).optimizer.param_groups[0]["lr"]


@gives(0, 3)
def test_checkpoint_without_scheduler(s):
    s.run(saved=_saved_after_three_steps(s.model), scheduler=LambdaLR(s.optimizer, _warm_up))
    return s.scheduler.last_epoch


@gives()
def test_optimizer_holds_old_parameters(s):
    return s.run(saved={"net": _halved(s.model)}).optimizer.param_groups[0]["params"][0] is s.model[0].weight


@gives()
def test_tie_broken(s):
    model = nn.ModuleDict({"embedding": nn.Embedding(3, 4), "output": nn.Linear(4, 3)})
    return s.run(model=model, weights=_halved(model)).model.output.weight is model.embedding.weight


@gives()
def test_state_dict_aliased(s):
    s.run(score=1, best_score=0).loss.backward()
    s.optimizer.step()
    return close(flat(s.best_weights.values()), s.start)


@gives(1, 3)
def test_best_weights_not_loaded(s):
    scores = iter([2, 3, 1])

    def train_and_validate(model):
        return nn.init.constant_(model[0].bias, next(scores))[0].item()

    return s.run(epochs=3, best_score=0, train_and_validate=train_and_validate).model[0].bias[0]


@gives(error("Weights only load failed"), [1, 1])
def test_checkpoint_needs_pickle(s):
    return s.run(numpy_mean=np.ones(2)).saved["mean"]


@gives(3, 2)
def test_wrong_resume_position(s):
    epochs = []
    s.run(saved={"last_finished_epoch": 2}, epochs=5, train_one_epoch=epochs.append)
    return len(epochs)


@gives()
def test_save_not_atomic(s):
    s.run(everything=[1])
    whole = Path("last.pt").read_bytes()
    with pytest.raises(Exception, match="pickle"):
        s.run(everything=(each for each in [2]))
    return Path("last.pt").read_bytes() == whole


@gives(error("ByteTensor"))
def test_random_state_moved(s):
    torch.save({"rng": torch.get_rng_state()}, "last.pt")
    expected = torch.rand(1)
    s.run("meta")
    return torch.rand(1) == expected


@gives()
def test_checkpoint_without_random_state(s):
    saved = {"rng": torch.get_rng_state(), "cuda_rng": [], "python_rng": random.getstate()}
    expected = torch.rand(1), random.random()
    s.run(saved=saved, seed=0)
    return (torch.rand(1), random.random()) == expected


@gives()
def test_shuffle_not_restored(s):
    loader = s.DataLoader(range(20), None, shuffle=True, generator=torch.Generator())
    saved = {"shuffle_at_the_epochs_start": loader.generator.get_state(), "batches_done": 1}
    stream = iter(loader)
    next(stream)
    saved["shuffle_at_the_save"] = loader.generator.get_state()
    return list(stream) == list(s.run(loader=loader, saved=saved).remaining)


@gives()
def test_random_draws_shifted(s):
    loader = s.DataLoader(range(4), collate_fn=lambda _: torch.rand(1))
    stream = iter(loader)
    next(stream)
    saved = {"rng": torch.get_rng_state(), "batches_done": 1}
    return list(stream) == list(s.run(loader=loader, saved=saved).stream)


@gives()
def test_order_has_state(s):
    s.run(train_set=range(20), args=SimpleNamespace(seed=0), epoch=3)
    return s.shuffled.tolist() == s.run().shuffled.tolist()
