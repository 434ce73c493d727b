"""Correct training code that a careless rule would take for a mistake."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

from tests.corpus import (
    accuracy,
    batches,
    correct,
    data,
    loader,
    loss_of,
    net,
    train,
    update,
    with_sgd,
)


def adversarial_pair(fakes_without_grad, critic_steps):
    generator, g_optimizer = with_sgd(net(nn.BatchNorm1d(8), outputs=6))
    critic, c_optimizer = with_sgd(net(nn.Dropout(), outputs=1))
    for number, (x, _) in enumerate(batches(6)):
        with torch.set_grad_enabled(not fakes_without_grad):
            fake = generator(torch.randn_like(x))
        for parameter in critic.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()
        F.softplus(-critic(x)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        c_optimizer.step()
        if number % critic_steps == 0:
            fake = generator(torch.randn_like(x)) if fakes_without_grad else fake
            update(g_optimizer, F.softplus(-critic.eval()(fake)).mean())
            critic.train()
    with torch.no_grad():
        generator(torch.randn(4, 6)).mean().item()


@correct("eval-in-train-mode")
def gan():
    adversarial_pair(False, 1)


@correct("eval-in-train-mode")
def gan_with_several_critic_steps():
    adversarial_pair(True, 5)


@correct()
def gradient_penalty():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, y in batches():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        update(optimizer, loss_of(model, x, y) + slope.square().mean())


@correct()
def divides_the_gradients_after_accumulating():
    model, optimizer = with_sgd(net())
    for number, (x, y) in enumerate(batches(), 1):
        loss_of(model, x, y).backward()
        if number % 4 == 0:
            for parameter in model.parameters():
                parameter.grad /= 4
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@correct("eval-in-train-mode")
def mean_teacher():
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8), nn.Dropout()))
    teacher = swa_utils.AveragedModel(model)
    for x, y in batches():
        with torch.no_grad():
            target = teacher(x)
        update(optimizer, loss_of(model, x, y) + F.mse_loss(model(x), target))
        teacher.update_parameters(model)
    swa_utils.update_bn(loader(), teacher)
    accuracy(teacher.eval(), loader())


@correct("untrained-parameters")
def distillation_from_an_unfrozen_teacher():
    (model, optimizer), teacher = with_sgd(net()), net(nn.Dropout()).eval()
    for x, _ in batches():
        update(optimizer, F.cross_entropy(model(x) / 2, (teacher(x) / 2).softmax(1)))


@correct()
def pseudo_labels():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, _ in batches():
        with torch.no_grad():
            labels = model(x).argmax(1)
        update(optimizer, loss_of(model, x + 0.1, labels))


@correct()
def frozen_batchnorm():
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    model[1].eval()
    train(model, optimizer)


@correct()
def frozen_backbone_in_eval():
    backbone, (head, optimizer) = net(nn.Dropout(), outputs=6).eval().requires_grad_(False), with_sgd(net())
    train(lambda x: head(backbone(x)), optimizer)


@correct("untrained-parameters")
def only_the_head_is_optimized():
    model = net()
    train(model, SGD(model[-1].parameters(), 0.1))


@correct()
def adversarial_training():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, y in batches():
        loss_of(model.eval(), x.requires_grad_(), y).backward()
        update(optimizer, loss_of(model.train(), x.detach() + 0.1 * x.grad.sign(), y))
    for x, y in batches():
        loss_of(model.eval(), x.requires_grad_(), y).backward()


@correct("untrained-parameters")
def optimizes_the_input():
    model, (x, y) = net(nn.Dropout()).eval(), data()
    optimizer = Adam([x.requires_grad_()])
    for _ in range(10):
        update(optimizer, loss_of(model, x, y))


@correct("eval-in-train-mode")
def monte_carlo_dropout():
    (model, optimizer), (x, _) = with_sgd(net(nn.Dropout())), data()
    train(model, optimizer)
    with torch.no_grad():
        torch.stack([model(x) for _ in range(5)]).std(0).mean().item()
        model.eval()[1].train()
        accuracy(model, loader())


@correct()
def refreshes_batchnorm():
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    train(model, optimizer)
    with torch.no_grad():
        for x, _ in loader():
            model(x)
    model[1].running_mean.sum().item()


@correct()
def tries_the_model_first():
    model, optimizer = with_sgd(net(nn.Dropout()))
    loss_of(model, *data()).item()
    train(model, optimizer)


@correct()
def truncated_backpropagation():
    cell, head = nn.GRUCell(6, 8), nn.Linear(8, 3)
    optimizer, state = Adam([*cell.parameters(), *head.parameters()]), torch.zeros(12, 8)
    for x, y in batches():
        state, losses = state.detach(), []
        for _ in range(10):
            state = cell(x, state)
            losses.append(loss_of(head, state, y))
        update(optimizer, sum(losses))


@correct()
def unused_and_alternating_heads():
    heads = nn.ModuleList([net(), net(), net()])
    optimizers = [SGD(head.parameters(), 0.1) for head in heads[:2]]
    for number, (x, y) in enumerate(batches()):
        heads.zero_grad()
        loss_of(heads[number % 2], x, y).backward()
        for optimizer in optimizers:
            optimizer.step()


@correct()
def fine_tunes_with_a_fresh_optimizer():
    model, optimizer = with_sgd(net())
    train(model, optimizer)
    model[-1] = nn.Linear(8, 3)
    train(model, Adam(model[-1].parameters()))
    train(model, Adam(model.parameters()))


@correct()
def hinge_loss_that_vanishes():
    model, optimizer = with_sgd(net())
    for x, _ in batches():
        update(optimizer, (model(x) - 100).relu().mean())


@correct()
def sharpness_aware():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        nudges = [0.01 * parameter.grad for parameter in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), nudges)
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), nudges)
        optimizer.step()


@correct()
def assigns_the_gradients():
    model, optimizer = with_sgd(net(nn.Dropout()))
    parameters = list(model.parameters())
    for x, y in batches():
        for p, gradient in zip(
            parameters, torch.autograd.grad(loss_of(model, x, y), parameters), strict=True
        ):
            p.grad = gradient
        clip_grad_norm_(parameters, 1.0)
        optimizer.step()


@correct()
def checkpointed_segments():
    for reentrant in (False, True):
        model, optimizer = with_sgd(net(nn.Dropout()))
        for x, y in batches():
            update(
                optimizer, F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y)
            )


@correct()
def pairwise_and_contrastive_losses():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        z = model(x)
        scores, same = z[:, :1], (y[:, None] == y).float()
        pairwise = (scores - scores.T).square().mean() + ((z @ z.T).logsumexp(1) * same).mean()
        update(optimizer, pairwise + F.mse_loss(z, torch.zeros(()).expand_as(z)))


@correct()
def keeps_the_first_best_and_last_loss():
    model, optimizer = with_sgd(net())
    kept = {}
    for number, (x, y) in enumerate(batches()):
        kept[min(number, 2)] = loss_of(model, x, y)
        update(optimizer, kept[min(number, 2)])


@correct()
def scales_float16_by_hand():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, x, y)
        (loss * 128).backward()
        for parameter in model.parameters():
            parameter.grad /= 128
        optimizer.step()


@correct()
def warm_up_then_cosine_and_plateau():
    model, optimizer = with_sgd(net())
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=8),
        lr_scheduler.CosineAnnealingLR(optimizer, 24),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [8])
    for x, y in batches(4):
        update(optimizer, loss_of(model, x, y))
        scheduler.step()
    model, optimizer = with_sgd(net())
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(4):
        train(model, optimizer)
        plateau.step(1.0)


@correct()
def fast_forwards_and_stops_early():
    model, optimizer = with_sgd(net())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 100)
    scheduler.step()
    for _ in range(3):
        train(model, optimizer)
        scheduler.step()


@correct()
def full_batch_decay():
    (model, optimizer), (x, y) = with_sgd(net()), data()
    scheduler = lr_scheduler.StepLR(optimizer, 3)
    for _ in range(30):
        update(optimizer, loss_of(model, x, y))
        scheduler.step()


@correct()
def plots_a_schedule():
    _, optimizer = with_sgd(net())
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    for _ in range(20):
        optimizer.step()
        scheduler.step()


@correct()
def scripted_and_traced():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, x):
            return self.layer(F.dropout(x, 0.1, self.training))

    for model in (torch.jit.script(Net()), torch.fx.symbolic_trace(Net())):
        train(*with_sgd(model))


@correct("eval-in-train-mode")
def resets_and_refills_batchnorm():
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    train(model, optimizer)
    model[1].reset_running_stats()
    accuracy(model, loader())


@correct()
def refreshes_batchnorm_into_a_throwaway_name():
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    for _ in range(3):
        train(model, optimizer)
        with torch.no_grad():
            for x, _ in loader():
                _ = model(x)
        model[1].running_mean.sum().item()


@correct("eval-in-train-mode")
def monte_carlo_dropout_in_one_batch():
    (model, optimizer), (x, _) = with_sgd(net(nn.Dropout())), data()
    train(model, optimizer)
    with torch.no_grad():
        model(x.repeat(5, 1)).view(5, -1, 3).std(0).mean().item()


@correct("train-in-eval-mode")
def linear_probe_in_eval_mode():
    model = net(nn.Dropout()).eval()
    model[0].requires_grad_(False)
    train(model, SGD(model[-1].parameters(), 0.1))


@correct("scheduler-misplaced")
def cosine_that_turns_each_epoch():
    model, optimizer = with_sgd(net())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, len(loader()))
    for x, y in batches(4):
        update(optimizer, loss_of(model, x, y))
        scheduler.step()


@correct()
def logs_the_norm_after_the_step():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        update(optimizer, loss_of(model, x, y))
        clip_grad_norm_(model.parameters(), 1e4)


@correct()
def quantile_and_ranking_losses():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        z = model(x)
        distance = (x[:, None, :3] - z[:, :, None]).abs()
        quantile = torch.where(distance < 1, 0.5 * distance**2, distance - 0.5).mean()
        p, above = (z[:, :1] - z[:, 0]).sigmoid(), (y[:, None] > y).float()
        update(optimizer, quantile - (above * p.log() + (1 - above) * (1 - p).log()).mean())


@correct("eval-in-train-mode")
def monte_carlo_dropout_on_jittered_inputs():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for _ in range(3):
        train(model, optimizer)
        with torch.no_grad():
            for x, _ in loader(shuffle=True):
                torch.stack([model(x + 0.01 * torch.randn_like(x)) for _ in range(5)]).std(0).mean().item()


@correct("eval-in-train-mode")
def acts_with_dropout_on():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for _ in range(4):
        with torch.no_grad():
            for _ in range(10):
                model(torch.randn(1, 6)).argmax().item()
        train(model, optimizer)


@correct("eval-in-train-mode")
def logs_the_last_training_batch_again():
    model, optimizer = with_sgd(net(nn.Dropout()))
    for _ in range(3):
        for x, y in loader():
            update(optimizer, loss_of(model, x, y))
        with torch.no_grad():
            loss_of(model, x, y).item()


@correct("loss-broadcast")
def energy_distance():
    model, optimizer = with_sgd(net(outputs=1))
    for x, _ in batches():
        drawn = model(x)
        update(optimizer, 2 * (drawn - x[:, 0]).abs().mean() - (drawn - drawn.T).abs().mean())


@correct()
def sigmoid_gate_on_fixed_logits():
    model, optimizer = with_sgd(net())
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x).sigmoid() * x[:, :3] + x[:, 3:], y))


@correct("scheduler-misplaced")
def trial_run_ends_inside_its_warm_up():
    model, optimizer = with_sgd(net())
    scheduler = lr_scheduler.LinearLR(optimizer, 0.01, total_iters=100)
    for _ in range(3):
        train(model, optimizer)
        scheduler.step()


@correct()
def weights_each_pair():
    model, optimizer = with_sgd(net(outputs=1))
    for x, y in batches():
        update(optimizer, ((model(x) - x[:, 0]).square() * (y[:, None] == y)).mean())
