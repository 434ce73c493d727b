from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.answers import right, wrong


def variant(store, script, name, **changes):
    def answer(*arguments):
        return script(*arguments, **changes)

    answer.__name__ = name
    store(answer)


def epoch_loop(
    model,
    train_loader,
    val_loader,
    optimizer,
    epochs,
    *,
    loss,
    score,
    val_mode=False,
    val_grad=False,
    trains=lambda epoch: True,
    clears=True,
    per_sample=True,
    before=None,
    each=None,
    after=None,
):
    history = []
    for epoch in range(epochs):
        if before:
            before()
        model.train(trains(epoch))
        for x, y in train_loader:
            if clears:
                model.zero_grad(set_to_none=False)
            loss(model(x), y).backward()
            optimizer.step()
            if each:
                each()
        model.train(val_mode)
        with torch.set_grad_enabled(val_grad):
            scores = [(score(model(x), y).item(), len(x) if per_sample else 1) for x, y in val_loader]
        history.append(sum(value * size for value, size in scores) / sum(size for _, size in scores))
        if after:
            after()
    return history


# repair_classifier

classifying = partial(
    epoch_loop, loss=F.cross_entropy, score=lambda out, y: (out.argmax(1) == y).double().mean()
)
passes, fails = right("repair_classifier"), partial(wrong, "repair_classifier")

variant(
    passes,
    classifying,
    "takes_the_log_of_the_probabilities",
    loss=lambda out, y: F.nll_loss(out.softmax(1).log(), y),
)
variant(
    passes, classifying, "log_softmax_is_harmless", loss=lambda out, y: F.cross_entropy(out.log_softmax(1), y)
)


@right("repair_classifier")
def uses_a_closure_and_validates_at_once(model, train_loader, val_loader, optimizer, epochs):
    history = []
    for _ in range(epochs):
        for x, y in train_loader:
            optimizer.zero_grad()
            optimizer.step(lambda x=x, y=y: F.cross_entropy(model.train()(x), y).backward())
            with torch.no_grad():
                model(x)  # as for a training accuracy
        x, y = val_loader.dataset.tensors
        with torch.inference_mode():
            history.append(float(model.eval()(x).argmax(1).eq(y).float().mean()))
    return tuple(history)


variant(
    fails("softmax-before-cross-entropy"),
    classifying,
    "mends_only_the_mode",
    loss=lambda out, y: F.cross_entropy(out.softmax(1), y),
)
variant(fails("train-in-eval-mode"), classifying, "mends_only_the_loss", trains=lambda epoch: epoch == 0)
variant(fails("eval-in-train-mode"), classifying, "deletes_the_eval_call", val_mode=True)
variant(fails("missing-zero-grad"), classifying, "deletes_the_clearing", clears=False)
variant(fails("graph-retained"), classifying, "loses_no_grad", val_grad=True)
variant(
    fails("gradient-scaled"), classifying, "sums_the_loss", loss=partial(F.cross_entropy, reduction="sum")
)
variant(
    fails("nll-without-log"),
    classifying,
    "gives_probabilities_to_nll",
    loss=lambda out, y: F.nll_loss(out.softmax(1), y),
)


# repair_regressor


def matched(out, y):
    return F.mse_loss(out, y[:, None])


def broadcast(out, y):
    return ((out - y) ** 2).mean()


def regressing(model, train_loader, val_loader, optimizer, scheduler, epochs, when="after", **changes):
    changes = {"loss": matched, "score": matched, **({when: scheduler.step} if when else {}), **changes}
    return epoch_loop(model, train_loader, val_loader, optimizer, epochs, **changes)


passes, fails = right("repair_regressor"), partial(wrong, "repair_regressor")

variant(passes, regressing, "reshapes_the_targets_and_schedules_last")
variant(passes, regressing, "takes_the_diagonal", loss=lambda out, y: (out - y).diagonal().square().mean())


@right("repair_regressor")
def schedules_before_each_later_epoch(model, train_loader, val_loader, optimizer, scheduler, epochs):
    history = []
    for epoch in range(epochs):
        if epoch:
            scheduler.step()
        history += regressing(model, train_loader, val_loader, optimizer, scheduler, 1, when=None)
    return history


variant(fails("loss-broadcast"), regressing, "broadcasts_in_training", loss=broadcast)
variant(fails("loss-broadcast", "In validation"), regressing, "broadcasts_in_validation", score=broadcast)
variant(fails("scheduler-misplaced"), regressing, "schedules_each_batch", when="each")
variant(fails("scheduler-misplaced"), regressing, "schedules_first", when="before")
variant(fails("scheduler-misplaced"), regressing, "never_schedules", when=None)
variant(fails("eval-in-train-mode"), regressing, "validates_with_dropout", val_mode=True)
variant(fails("mean-of-means"), regressing, "averages_the_batches", per_sample=False)


# repair_fine_tuning


def tuning(
    model,
    head,
    loader,
    lr,
    max_norm,
    epochs,
    *,
    holds="all",
    clips=True,
    clears=True,
    mode=True,
    keep=torch.Tensor.item,
    per_sample=True,
):
    old, body = list(model.parameters()), list(model[:-1].parameters())
    model[-1] = head
    held = {"all": [*head.parameters(), *body], "old": old, "head": head.parameters()}[holds]
    optimizer, history = torch.optim.SGD(held, lr=lr, momentum=0.9), []
    model.train(mode)
    for _ in range(epochs):
        kept = []
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            if clears:
                model.zero_grad()
            kept.append((keep(loss), len(x) if per_sample else 1))
        with torch.no_grad():
            history.append(float(sum(value * size for value, size in kept) / sum(size for _, size in kept)))
    return history


passes, fails = right("repair_fine_tuning"), partial(wrong, "repair_fine_tuning")

variant(passes, tuning, "lists_the_detached_losses", keep=torch.Tensor.detach)


@right("repair_fine_tuning")
def adds_a_group_for_the_head(model, head, loader, lr, max_norm, epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    model[-1] = head
    optimizer.add_param_group({"params": head.parameters()})
    history = [0.0] * epochs
    for epoch in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            total = F.cross_entropy(model.train()(x), y, reduction="sum")
            (total / len(x)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            history[epoch] += total.item() / len(loader.dataset)
    return history


@right("repair_fine_tuning")
def updates_by_hand(model, head, loader, lr, max_norm, epochs):
    model[-1] = head
    parameters, history = list(model.train().parameters()), [0.0] * epochs
    velocities = [torch.zeros_like(p) for p in parameters]
    for epoch in range(epochs):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            gradients = torch.autograd.grad(loss, parameters)
            factor = (max_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
            for p, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
                p.data -= lr * velocity.mul_(0.9).add_(factor * gradient)
            history[epoch] += loss.item() * len(x) / len(loader.dataset)
    return history


variant(fails("untrained-parameters"), tuning, "keeps_the_old_optimizer", holds="old")
variant(fails("untrained-parameters"), tuning, "trains_only_the_head", holds="head")
variant(fails("clip-misplaced"), tuning, "deletes_the_clipping", clips=False)
variant(fails("missing-zero-grad"), tuning, "never_clears", clears=False)
variant(fails("train-in-eval-mode"), tuning, "tunes_in_eval_mode", mode=False)
variant(fails("graph-retained"), tuning, "lists_the_losses", keep=lambda loss: loss)
variant(fails("mean-of-means"), tuning, "averages_the_losses", per_sample=False)
