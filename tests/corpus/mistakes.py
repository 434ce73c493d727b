"""Mistakes in their usual forms, each with its repair."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.corpus import (
    accuracy,
    batches,
    data,
    faulty,
    loader,
    loss_of,
    net,
    train,
    update,
    with_sgd,
)


@faulty("missing-zero-grad")
def never_clears(wrong):
    model, optimizer = with_sgd(net())
    for x, y in batches():
        if not wrong:
            optimizer.zero_grad()
        loss_of(model, x, y).backward()  # here
        optimizer.step()


@faulty("missing-zero-grad")
def clears_once_an_epoch(wrong):
    model, optimizer = with_sgd(net())
    for _ in range(2):
        optimizer.zero_grad()
        for x, y in loader():
            loss_of(model, x, y).backward()
            optimizer.step()
            if not wrong:
                model.zero_grad(set_to_none=False)


@faulty("missing-zero-grad")
def clears_one_of_two_optimizers(wrong):
    (body, first), (head, second) = with_sgd(net(outputs=6)), with_sgd(net())
    for x, y in batches():
        first.zero_grad()
        (first if wrong else second).zero_grad()
        loss_of(head, body(x), y).backward()
        first.step()
        second.step()


@faulty("missing-zero-grad")
def closure_does_not_clear(wrong):
    model, (x, y) = net(), data()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        if not wrong:
            optimizer.zero_grad()
        loss = loss_of(model, x, y)
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)


@faulty("missing-zero-grad")
def hand_written_update_does_not_clear(wrong):
    weight = torch.zeros(6, 3, requires_grad=True)
    for x, y in batches():
        F.cross_entropy(x @ weight, y).backward()
        weight.data -= 0.1 * weight.grad
        if not wrong:
            weight.grad.data.zero_()


@faulty("step-without-gradients")
def clears_between_backward_and_step(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, y in batches():
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        if wrong:
            optimizer.zero_grad()
        optimizer.step()  # here


@faulty("step-without-gradients")
def zeroes_between_backward_and_step(wrong):
    model, optimizer = with_sgd(net())
    for x, y in batches(6):
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        if wrong:
            optimizer.zero_grad(set_to_none=False)
        optimizer.step()


@faulty("step-without-gradients")
def steps_before_backward(wrong):
    model, optimizer = with_sgd(net())
    for x, y in batches():
        optimizer.zero_grad()
        calls = [loss_of(model, x, y).backward, optimizer.step]
        for call in calls[::-1] if wrong else calls:
            call()


@faulty("step-without-gradients", notes=("sync-every-step",))
def never_calls_backward(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, y in batches():
        optimizer.zero_grad()
        loss = loss_of(model, x, y)
        if not wrong:
            loss.backward()
        optimizer.step()
        loss.item()


@faulty("step-without-gradients")
def rewraps_the_loss(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    for x, y in batches():
        loss = loss_of(model, x, y)
        update(optimizer, loss.detach().requires_grad_() if wrong else loss)


@faulty("eval-in-train-mode")
def validates_without_eval(wrong):
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    validation = loader(36)
    for _ in range(3):
        train(model.train(), optimizer)
        accuracy(model.train(wrong), validation)


@faulty("eval-in-train-mode")
def tests_once_in_training_mode(wrong):
    (model, optimizer), (x, y) = with_sgd(net(nn.Dropout())), data()
    train(model, optimizer)
    if not wrong:
        model.eval()
    with torch.inference_mode():
        float(F.cross_entropy(model(x), y))  # here


@faulty("eval-in-train-mode", notes=("sync-every-step",))
def full_batch_validation(wrong):
    (model, optimizer), training, (x, y) = with_sgd(net(nn.Dropout())), data(), data()
    for _ in range(10):
        update(optimizer, loss_of(model.train(), *training))
        model.train(wrong)
        with torch.no_grad():
            f"{loss_of(model, x, y):.3f}"


@faulty("eval-in-train-mode")
def reloads_and_forgets_eval(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    train(model, optimizer)
    restored = net(nn.Dropout()).train(wrong)
    restored.load_state_dict(model.state_dict())
    accuracy(restored, loader())


@faulty("eval-in-train-mode")
def calls_forward_directly(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    train(model.forward, optimizer)
    accuracy(model.train(wrong).forward, loader())


@faulty("eval-in-train-mode", "note")
def functional_dropout_ignores_the_mode(wrong):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.2, training=wrong or self.training))

    model, optimizer = with_sgd(Net(6, 3))
    train(model, optimizer)
    accuracy(model.eval(), loader())


@faulty("train-in-eval-mode")
def stays_in_eval_after_validation(wrong):
    model, optimizer = with_sgd(net(nn.BatchNorm1d(8)))
    for _ in range(3):
        train(model if wrong else model.train(), optimizer)
        accuracy(model.eval(), loader())


@faulty("train-in-eval-mode")
def never_leaves_eval(wrong):
    model, optimizer = with_sgd(net(nn.Dropout()))
    accuracy(model.eval(), loader())
    train(model.train(not wrong), optimizer)


@faulty("graph-retained")
def sums_the_losses(wrong):
    model, optimizer = with_sgd(net())
    total = 0
    for x, y in batches():
        loss = loss_of(model, x, y)
        update(optimizer, loss)
        total += loss if wrong else loss.detach()  # here


@faulty("graph-retained")
def lists_the_losses(wrong):
    model, optimizer = with_sgd(net())
    history = {"loss": []}
    for x, y in batches():
        loss = loss_of(model, x, y)
        update(optimizer, loss)
        history["loss"].append(loss if wrong else loss.detach())  # here


@faulty("graph-retained")
def keeps_outputs_without_no_grad(wrong):
    model, optimizer = with_sgd(net())
    train(model, optimizer)
    model.eval()
    with torch.set_grad_enabled(wrong):
        torch.cat([model(x) for x, _ in loader()])  # here


@faulty("graph-retained", "note")
def evaluates_with_autograd_on(wrong):
    model, optimizer = with_sgd(net())
    train(model, optimizer)
    with torch.set_grad_enabled(wrong):
        sum(loss_of(model.eval(), x, y).item() for x, y in loader())


@faulty("missing-set-epoch")
def same_order_each_epoch(wrong):
    (model, optimizer), samples = with_sgd(net()), TensorDataset(*data())
    sampler, unshuffled = DistributedSampler(samples, 2, 0), DistributedSampler(samples, 2, 0)
    for epoch in range(3):
        sampler.set_epoch(0 if wrong else epoch)
        for x, y in DataLoader(samples, 12, sampler=sampler):  # here
            update(optimizer, loss_of(model, x, y))
        accuracy(model, DataLoader(samples, 12, sampler=unshuffled))


@faulty("sync-every-step", "note")
def reads_each_loss(wrong):
    model, optimizer = with_sgd(net())
    for number, (x, y) in enumerate(batches()):
        loss = loss_of(model, x, y)
        update(optimizer, loss)
        if wrong or number % 5 == 0:
            loss.item()  # here


def half_precision(scaled, unscales=True, init_scale=2.0**10):
    model, optimizer = with_sgd(net())
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, init_scale=init_scale)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 16)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, x, y)
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


@faulty("fp16-without-scaler")
def float16_unscaled(wrong):
    half_precision(scaled=not wrong, init_scale=2.0**24)  # the twin's first steps are skipped


@faulty("clip-misplaced")
def clips_scaled_gradients(wrong):
    half_precision(scaled=True, unscales=not wrong)


def clipping_at(position, clip=clip_grad_norm_):
    model, optimizer = with_sgd(net())
    for x, y in batches():
        calls = [optimizer.zero_grad, loss_of(model, x, y).backward, optimizer.step]
        calls.insert(position, lambda: clip(model.parameters(), 0.1))
        for call in calls:
            call()


@faulty("clip-misplaced")
def clips_before_backward(wrong):
    clipping_at(1 if wrong else 2)


@faulty("clip-misplaced")
def clips_after_the_step(wrong):
    clipping_at(3 if wrong else 2)


@faulty("clip-misplaced")
def clips_values_after_the_step(wrong):
    clipping_at(3 if wrong else 2, nn.utils.clip_grad_value_)


def accumulating(divisor=4, clips_each=False, schedules_each=False):
    model, optimizer = with_sgd(net())
    scheduler = lr_scheduler.LinearLR(optimizer, 1, 0.5, total_iters=6)
    for number, (x, y) in enumerate(batches(3), 1):
        (loss_of(model, x, y) / divisor).backward()
        last = number % 4 == 0
        if last or clips_each:
            clip_grad_norm_(model.parameters(), 1.0)
        if last:
            optimizer.step()
            optimizer.zero_grad()
        if last or schedules_each:
            scheduler.step()


@faulty("clip-misplaced")
def clips_each_micro_batch(wrong):
    accumulating(clips_each=wrong)


@faulty("unscaled-accumulation", "note")
def adds_up_means(wrong):
    accumulating(divisor=1 if wrong else 4)


@faulty("scheduler-misplaced")
def schedules_each_micro_batch(wrong):
    accumulating(schedules_each=wrong)


@faulty("checkpoint-without-optimizer", "note")
def resumes_the_model_alone(wrong):
    model, file = net(), io.BytesIO()
    optimizer = Adam(model.parameters())
    train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    saved, model = torch.load(io.BytesIO(file.getvalue())), net()
    optimizer = Adam(model.parameters())
    model.load_state_dict(saved["model"])  # here
    if not wrong:
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer)


class Stack(nn.Module):
    def __init__(self, container=nn.ModuleList, rebuilds=False):
        super().__init__()
        self.layers, self.rebuilds = container([nn.Linear(6, 6), nn.Linear(6, 6)]), rebuilds
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        for layer in [nn.Linear(6, 6)] if self.rebuilds else self.layers:
            x = layer(x).relu()
        return self.head(x)


@faulty("untrained-parameters")
def layers_in_a_plain_list(wrong):
    train(*with_sgd(Stack(list if wrong else nn.ModuleList)))


@faulty("untrained-parameters")
def layer_built_in_forward(wrong):
    train(*with_sgd(Stack(rebuilds=wrong)))


@faulty("untrained-parameters")
def head_replaced_after_the_optimizer(wrong):
    model, optimizer = with_sgd(net(outputs=5))
    model[-1] = nn.Linear(8, 3)
    train(model, optimizer if wrong else with_sgd(model)[1])


@faulty("untrained-parameters")
def optimizer_of_another_model(wrong):
    model, optimizer = with_sgd(net())
    train(copy.deepcopy(model) if wrong else model, optimizer)


@faulty("untrained-parameters")
def decoder_left_out(wrong):
    encoder, decoder = net(outputs=6), net()
    optimizer = SGD([*encoder.parameters(), *([] if wrong else decoder.parameters())], 0.1)  # here
    train(lambda x: decoder(encoder(x)), optimizer)


@faulty("untrained-parameters")
def unfrozen_but_never_added(wrong):
    model = net()
    model[0].requires_grad_(False)
    optimizer = SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    train(model, optimizer, 2)
    model.requires_grad_()
    if not wrong:
        optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, 2)


@faulty("untrained-parameters")
def second_optimizer_never_steps(wrong):
    (body, first), (head, second) = with_sgd(net(outputs=6)), with_sgd(net())
    for x, y in batches():
        second.zero_grad()
        update(first, loss_of(head, body(x), y))
        if not wrong:
            second.step()


@faulty("untrained-parameters", "note")
def features_detached(wrong):
    model, optimizer = with_sgd(net())
    model[1].register_forward_hook(lambda layer, x, features: features.detach() if wrong else features)
    train(model, optimizer)


@faulty("softmax-before-cross-entropy")
def model_ends_in_softmax(wrong):
    model, optimizer = with_sgd(net().append(nn.Softmax(1) if wrong else nn.LogSoftmax(1)))
    for x, y in batches():
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(model(x), y)  # here
        update(optimizer, loss)


@faulty("softmax-before-cross-entropy")
def probabilities_into_nll(wrong):
    model, optimizer = with_sgd(net())
    for x, y in batches():
        probabilities = model(x).softmax(-1).view(-1, 3)
        update(optimizer, F.nll_loss(probabilities if wrong else probabilities.log(), y))


@faulty("softmax-before-cross-entropy")
def sigmoid_twice(wrong):
    model, optimizer = with_sgd(net(outputs=1).append(nn.Sigmoid()))
    criterion = nn.BCEWithLogitsLoss() if wrong else nn.BCELoss()
    for x, y in batches():
        update(optimizer, criterion(model(x).squeeze(1), (y == 0).float()))


def regression(criterion, wrong):
    model, optimizer = with_sgd(net(outputs=1))
    for x, _ in batches():
        update(optimizer, criterion(model(x) if wrong else model(x).squeeze(1), x.sum(1)))


@faulty("loss-broadcast")
def column_against_row(wrong):
    regression(F.mse_loss, wrong)


@faulty("loss-broadcast")
def column_against_row_in_l1(wrong):
    regression(nn.L1Loss(), wrong)


@faulty("loss-broadcast")
def row_against_column_in_huber(wrong):
    regression(lambda out, y: F.huber_loss(out, y[:, None] if wrong else y), False)


@faulty("loss-broadcast")
def column_against_row_by_hand(wrong):
    regression(lambda out, y: ((y - out) ** 2).mean(), wrong)  # here


@faulty("loss-broadcast")
def weights_in_a_column(wrong):
    regression(lambda out, y: ((out - y).square() * (y[:, None] if wrong else y).abs()).mean(), False)


def scheduling(build, when, epochs=5):
    model, optimizer = with_sgd(net())
    scheduler = build(optimizer)
    for _ in range(epochs):
        if when == "first":
            scheduler.step()
        for x, y in loader():
            update(optimizer, loss_of(model, x, y))
            if when == "batch":
                scheduler.step()
        if when == "epoch":
            scheduler.step()


@faulty("scheduler-misplaced")
def scheduler_goes_first(wrong):
    scheduling(lambda optimizer: lr_scheduler.StepLR(optimizer, 2), "first" if wrong else "epoch")


@faulty("scheduler-misplaced")
def decays_each_batch(wrong):
    scheduling(lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5), "batch" if wrong else "epoch")


@faulty("scheduler-misplaced")
def cosine_each_batch(wrong):
    scheduling(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5), "batch" if wrong else "epoch")


@faulty("scheduler-misplaced")
def one_cycle_each_epoch(wrong):
    scheduling(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 40), "epoch" if wrong else "batch")


@faulty("scheduler-misplaced")
def warm_up_each_epoch(wrong):
    scheduling(
        lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1, (n + 1) / 20)), "epoch" if wrong else "batch"
    )


@faulty("scheduler-misplaced")
def linear_decay_each_epoch(wrong):
    scheduling(lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 - n / 40), "epoch" if wrong else "batch")


@faulty("scheduler-misplaced")
def never_scheduled(wrong):
    scheduling(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), None if wrong else "epoch")


@faulty("scheduler-misplaced")
def schedules_a_replaced_optimizer(wrong):
    model, first = with_sgd(net())
    second = Adam(model.parameters())
    scheduler = lr_scheduler.StepLR(first if wrong else second, 1)
    for _ in range(3):
        train(model, second)
        scheduler.step()


@faulty("loss-broadcast")
def column_against_row_in_a_written_out_cross_entropy(wrong):
    def criterion(out, y):
        p, y = out.sigmoid(), (y > 0).float()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    regression(criterion, wrong)


@faulty("loss-broadcast")
def column_against_row_in_a_written_out_huber(wrong):
    def criterion(out, y):
        distance = (out - y).abs()
        return torch.where(distance < 1, 0.5 * distance**2, distance - 0.5).mean()

    regression(criterion, wrong)


@faulty("softmax-before-cross-entropy")
def clamped_probabilities(wrong):
    model, optimizer = with_sgd(net())
    for x, y in batches():
        probabilities = model(x).softmax(1).clamp(min=1e-7)
        update(optimizer, F.cross_entropy(probabilities if wrong else probabilities.log(), y))


@faulty("clip-misplaced")
def clips_a_used_up_generator(wrong):
    model, optimizer = with_sgd(net())
    parameters = model.parameters() if wrong else list(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        clip_grad_norm_(parameters, 1.0)  # here
        optimizer.step()


@faulty("untrained-parameters", "note")
def plain_tensor_for_a_parameter(wrong):
    model = net()
    model.gain = torch.ones(3, requires_grad=True) if wrong else nn.Parameter(torch.ones(3))
    model.register_forward_hook(lambda model, x, out: out * model.gain)
    train(*with_sgd(model))


@faulty("softmax-before-cross-entropy")
def softmax_then_dropout_and_epsilon(wrong):
    model, optimizer = with_sgd(
        nn.Sequential(net(), nn.Softmax(1) if wrong else nn.Identity(), nn.Dropout(0.1))
    )
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x) + 1e-8, y))  # here


@faulty("unscaled-accumulation", "note")
def accumulates_a_negated_mean(wrong):
    model, optimizer = with_sgd(net())
    for number, (x, _) in enumerate(batches(), 1):
        loss = -F.logsigmoid(model(x)).mean()
        (loss if wrong else loss / 4).backward()  # here
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@faulty("loss-broadcast")
def weighted_error_of_a_column(wrong):
    model, optimizer = with_sgd(net(outputs=1))
    for x, _ in batches():
        estimates = model(x) if wrong else model(x).squeeze(1)
        update(optimizer, ((estimates - x[:, 0]) ** 2 * x[:, 1].abs()).mean())  # here
