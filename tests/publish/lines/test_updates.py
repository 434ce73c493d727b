"""The lines about gradients, updates, schedules and which parameters learn."""

import copy
import warnings

import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from autograder.probes.loop import flat_weights
from tests.publish.lines.scene import close, error, gives


@gives()
def test_step_without_gradients(s):
    return s.run().moved()


@gives()
def test_missing_step(s):
    return s.run().moved()


@gives(1.5, 0.5)
def test_wrong_sign(s):
    weight = torch.ones((), requires_grad=True)
    weight.backward()
    return s.run(weight=weight, lr=0.5).weight.item()


@gives()
def test_missing_zero_grad(s):
    s.optimizer.param_groups[0]["lr"] = 0
    return close(s.run().gradient(), s.gradient_of(*s.loader[-1]))


def _decayed_without_a_gradient(s, **names):
    s.loss.backward()
    s.run(optimizer=torch.optim.AdamW(s.model.parameters()), **names).optimizer.step()
    return s.moved()


@gives(True, False)
def test_zeros_instead_of_none(s):
    return _decayed_without_a_gradient(s)


@gives(True, False)
def test_frozen_still_updated(s):
    return _decayed_without_a_gradient(s, model=nn.ModuleDict({"backbone": s.model}))


@gives()
def test_wrong_batches_skipped(s):
    s.run(loss=(s.loss - s.loss).sqrt())
    return flat_weights(s.model).isfinite().all()


@gives()
def test_graph_cut(s):
    return s.run(encoder=s.model[0], head=s.model[2]).encoder.weight.grad is not None


@gives(error("backward through the graph a second time"))
def test_graph_reused(s):
    s.run(encoder=s.model, class_loss=torch.sum, box_loss=torch.mean)
    return s.gradient().any()


@gives(6, 3)
def test_retain_graph_cover_up(s):
    visits = []

    def rnn(chunk, hidden):
        hidden = s.model(chunk).tanh() + hidden
        hidden.register_hook(visits.append)
        return hidden * 2, hidden

    s.run(rnn=rnn, stream=[s.loader[0]] * 3, hidden=torch.zeros(3))
    return len(visits)


@gives()
def test_gradient_through_targets(s):
    s.run(network=s.model, target_network=nn.Linear(4, 3), states=s.inputs, next_states=s.inputs)
    s.loss.backward()
    return s.target_network.weight.grad is None


@gives()
def test_unscaled_accumulation(s):
    expected = s.gradient_of(s.inputs[:8], s.targets[:8])
    return close(s.run(window=s.loader[:2]).gradient(), expected)


@gives()
def test_unweighted_micro_batches(s):
    expected = s.gradient_of(s.inputs, s.targets)
    for inputs, targets in s.loader:
        s.run(inputs=inputs, targets=targets, window=s.loader, samples_in_window=10)
    return close(s.gradient(), expected)


@gives()
def test_padding_counted(s):
    s.targets[:3] = -100
    for inputs, labels in s.loader:
        s.run(logits=s.model(inputs), labels=labels, positions_in_window=10, real_tokens_in_window=7)
    return close(s.gradient(), s.gradient_of(s.inputs, s.targets))


@gives()
def test_clip_misplaced(s):
    return close(s.run(loss=100 * s.loss).gradient().norm(), 1)


@gives(approx(1e-4), approx(1e-2))
def test_scheduler_misplaced(s):
    return s.run(epochs=10, train_on=lambda _: s.optimizer.step()).scheduler.get_last_lr()[0]


@gives(0.7, 1)
def test_wrong_scheduler_argument(s):
    with warnings.catch_warnings(action="ignore"):
        return s.run(val_loss=0.7).scheduler.last_epoch


@gives(15, 10)
def test_wrong_schedule_length(s):
    return s.run(epochs=5, accumulation_steps=2).scheduler.T_max


@gives(0, 8)
def test_untrained_parameters(s):
    return len(list(s.run(self=nn.Module()).self.parameters()))


@gives([], ["classifier.weight", "classifier.bias"])
def test_left_frozen(s):
    return [name for name, p in s.run().model.named_parameters() if p.requires_grad]


@gives(True, False)
def test_freeze_ineffective(s):
    s.run(model=nn.ModuleDict({"backbone": s.model}))
    return any(p.requires_grad for p in s.model.parameters())


@gives(2, 1)
def test_wrong_decay_group(s):
    return len(s.run(model=nn.ModuleDict({"ln_1": nn.RMSNorm(4), "fc": nn.Linear(4, 4, False)})).decayed)


@gives([0.1, 0.01], [0.1, 0])
def test_default_decay_applies(s):
    s.run(matrices=[s.model[0].weight], norms_and_biases=[s.model[0].bias])
    return [group["weight_decay"] for group in s.optimizer.param_groups]


def _passes(s, **names):
    try:
        s.run(**names)
    except AssertionError:
        return False
    return True


@gives({"learning": True, "stuck": True}, {"learning": True, "stuck": False})
def test_stuck_parameter_accepted(s):
    """LoRA's B starts at zero, so A gets its first gradient in the second update."""
    assert "three updates" in s.code
    passes = {}
    for case, learning in (("learning", "ab"), ("stuck", "b")):
        adapters = {"a": nn.Parameter(torch.randn(4, 2)), "b": nn.Parameter(torch.zeros(2, 3))}
        before = copy.deepcopy(adapters)
        optimizer = torch.optim.Adam([adapters[name] for name in learning])
        for _ in range(3):
            F.cross_entropy(s.inputs @ adapters["a"] @ adapters["b"], s.targets).backward()
            optimizer.step()
        passes[case] = _passes(s, adapters=adapters, before=before)
    return passes


@gives([True, True], [True, False])
def test_moving_base_accepted(s):
    return [_passes(s, before={"w": s.inputs}, base={"w": s.inputs + drift}) for drift in (0, 1e-5)]


@gives([True, True], [True, False])
def test_load_mismatch_ignored(s):
    model = nn.ModuleDict({"body": s.model, "classifier": nn.Linear(3, 2)})
    return [_passes(s, model=model, weights=model.body.state_dict(prefix=each)) for each in ("body.", "")]


@gives()
def test_adapters_cut_off(s):
    embedding = nn.Embedding(3, 4).requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):
        s.run(embedding=embedding, input_ids=s.targets, block=s.model)
    nn.LayerNorm(3)(s.hidden).square().sum().backward()
    return s.model[0].weight.grad is not None


@gives(["lora.weight"], ["lora.weight", "norm.weight"])
def test_trained_weights_not_saved(s):
    parts = {"base": s.model.requires_grad_(False), "lora": nn.Linear(4, 2, False), "norm": nn.RMSNorm(4)}
    return list(s.run(model=nn.ModuleDict(parts)).adapter)


@gives("['frozen', 'idle', 'zero']", "['idle']")
def test_unused_misjudged(s):
    model = nn.ParameterDict({name: torch.zeros(1) for name in ("frozen", "idle", "zero")})
    model.frozen.requires_grad_(False)
    printed = []
    s.run(model=model, batch=None, loss_of=lambda model, _: model.zero**2, print=printed.append)
    return str(*printed)


@gives()
def test_loss_never_changes(s):
    s.run(policy=s.model).loss.backward()
    s.optimizer.step()
    return not torch.equal(s.reference(s.inputs), s.policy(s.inputs))


@gives()
def test_zero_gradients(s):
    s.run(targets=torch.ones(10, 3)).loss.backward()
    return s.gradient().any()


@gives(error("modified by an inplace operation"))
def test_saved_tensor_overwritten(s):
    s.run(layer=nn.Linear(4, 4)).hidden.sum().backward()
    return s.layer.weight.grad.any()
