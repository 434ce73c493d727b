"""Follows what is in each optimizer's gradients, from the backward passes to the update that uses them."""

import math
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autograder.doctor.attention import Attention
from autograder.doctor.compiled import Compiled
from autograder.doctor.ledger import MOST_PASSES, BackwardPass, Ledger, Update
from autograder.doctor.passes import Passes
from autograder.doctor.places import Place, here
from autograder.doctor.sites import Graph, Model, Site
from autograder.doctor.tensors import Signature, fingerprint, holds_values, is_due, signature, tensors_in
from autograder.probes.interception import RAISED, Finish, Gate, Interceptor
from autograder.probes.loss_graph import is_mean, kind, nodes_behind, peel_factors

CLOSELY_WATCHED = 32
"""After this many updates, a gradient that looks untouched is no longer read, which would stall a GPU."""


class Enough(BaseException):
    """Ends the watched code once it has made the updates that were asked for."""


class Updates:
    def __init__(self, calls: Interceptor, limit: int | None) -> None:
        self.count = self.optimizers = self.backward_passes = 0
        self.starved = False
        """Whether updates keep finding no gradients, so that training passes look like evaluation."""
        # Only the `on_any_` listeners hear of what happens while the attention is closed.
        self.on_graph: list[Callable[[BackwardPass, list[Any]], None]] = []
        self.on_backward: list[Callable[[BackwardPass], None]] = []
        self.on_update: list[Callable[[Update], None]] = []
        self.on_any_backward: list[Callable[[], None]] = []
        self.on_any_update: list[Callable[[Update], None]] = []
        self.on_optimizer: list[Callable[[Ledger], None]] = []
        self.attention = Attention()
        self.passes = Passes(calls, lambda: self.count, self.attention)
        self.compiled = Compiled(calls)
        self.compiled.on_trace.append(self._traced)
        self._compiled_losses: set[tuple[bool, float]] = set()
        """Of each scalar that compiled code returns: whether it is a mean, and its factor."""
        self._calls, self._limit = calls, limit
        self._ledgers: dict[int, Ledger] = {}
        """By the id of a living optimizer."""
        self._manual: Ledger | None = None
        self._manual_weights: list[Any] = []
        self._calls_from: dict[Place, int] = {}
        self._phase = 0
        self._bare: dict[Place, Site] = {}
        self._scaled: tuple[weakref.ref[Tensor], weakref.ref[Any]] | None = None
        self._in_backward = False
        self.outside_step = Gate()
        self._stepping: tuple[Optimizer, bool] | None = None
        calls.wrap(torch.autograd, "backward", self._backward)
        calls.wrap(torch.autograd, "grad", self._grad)
        calls.wrap(Optimizer, "__init__", self._built)
        calls.wrap(torch.amp.GradScaler, "scale", self._scale, self.attention)
        calls.wrap(torch.amp.GradScaler, "unscale_", self._unscale, self.attention)
        calls.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        calls.enter_context(register_optimizer_step_pre_hook(calls.hook(self._before_step)))
        calls.enter_context(register_optimizer_step_post_hook(calls.hook(self._after_step)))

    @property
    def ledgers(self) -> list[Ledger]:
        return [*self._ledgers.values(), *([self._manual] if self._manual else [])]

    def tell(self, listeners: list[Any], *event: Any) -> None:
        for listener in listeners:
            self._calls.safely(listener, *event)

    def _ledger(self, optimizer: Optimizer) -> Ledger:
        if new := (ledger := self._ledgers.get(id(optimizer))) is None:
            self.optimizers += 1
            self.compiled.attach()
            self.attention.wake()
            ledger = self._ledgers[id(optimizer)] = Ledger(self.optimizers, here())
            weakref.finalize(optimizer, self._ledgers.pop, id(optimizer), None)
            self._manual = None
        if not self.attention.closed:
            ledger.hold([p for group in optimizer.param_groups for p in group["params"]])
        if new:
            self.tell(self.on_optimizer, ledger)
        return ledger

    def _built(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Finish:
        def finish(result: Any) -> None:
            if result is not RAISED:
                self._ledger(optimizer)

        return finish

    def _scale(self, scaler: Any, outputs: Any) -> Finish | None:
        def finish(result: Any) -> None:
            if isinstance(result, Tensor):
                self._scaled = weakref.ref(result), weakref.ref(scaler)

        return finish if scaler.is_enabled() else None

    def _unscale(self, scaler: Any, optimizer: Any) -> Finish:
        ids = {id(p) for group in optimizer.param_groups for p in group["params"]}  # it may be a wrapper
        return self.sanction(
            {each: signature(each.parameters) for each in self.ledgers if each.ids & ids}, unscales=True
        )

    def sanction(self, ledgers: dict[Ledger, Signature], *, unscales: bool = False) -> Finish:
        """Lets PyTorch's own functions change the gradients without that counting as the user's doing."""
        for ledger, now in ledgers.items():
            ledger.unscaled |= unscales
            ledger.rescaled |= now != ledger.after_backward

        def finish(_: Any) -> None:
            for ledger in ledgers:
                if ledger.passes:
                    ledger.after_backward = signature(ledger.parameters)

        return finish

    def _scaler_step(self, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Finish:
        before = self.count

        def finish(result: Any) -> None:
            if result is not RAISED and self.count == before and id(optimizer) in self._ledgers:
                self._update(self._ledger(optimizer), optimizer)  # skipped for an overflow
                self._close(self._ledger(optimizer))

        return finish

    def _grad(self, *args: Any, **kwargs: Any) -> Finish:
        self.passes.backward_begins()
        self.passes.depth += 1  # checkpointed layers run again in there

        def finish(_: Any) -> None:
            self.passes.depth -= 1

        return finish

    def _backward(self, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Finish | None:
        if self._in_backward:
            return None
        self.outside_step.closed = False  # in case a step ended in an exception
        place = here()
        if self.attention.closed:
            if place not in self._calls_from:
                self.attention.wake()
            return self._steady_backward(place)
        if self._manual:
            self._notice_manual_update(self._manual)
        losses = [tensor for tensor in tensors_in(tensors) if tensor.grad_fn is not None]
        scaled = self._scaled is not None and any(self._scaled[0]() is loss for loss in losses)
        backward = BackwardPass(place, math.nan if scaled else None, began_at=self.count)
        if self._phase != self.passes.phase:
            self._phase, self._calls_from = self.passes.phase, {}
        self._calls_from[backward.place] = calls = self._calls_from.get(backward.place, 0) + 1
        nodes = []
        if losses and (is_due(calls) or (self.count < 3 and calls < MOST_PASSES)):
            nodes = self._read_loss(backward, losses, grad_tensors)
        before = [(ledger, *self._look_before(ledger)) for ledger in self.ledgers if ledger.readable]
        if losses and not self.passes.count:
            self._follow_bare_graph(backward.place, losses[0])
        if nodes:
            self.tell(self.on_graph, backward, nodes)

        def book() -> None:
            backward.sites = list(self.passes.reached)
            for ledger, old, stale in before:
                if (new := signature(ledger.parameters)) != old:
                    ledger.leftover |= any(new[index] != old[index] for index in stale)
                    ledger.add(backward, new)
            self.tell(self.on_backward, backward)

        return self._during_backward(book)

    def _steady_backward(self, place: Place) -> Finish:
        def book() -> None:
            for ledger in self.ledgers:
                ledger.add(BackwardPass(place, None, began_at=self.count), None)

        return self._during_backward(book)

    def _during_backward(self, book: Callable[[], None]) -> Finish:
        self.passes.backward_begins()
        self.passes.depth += 1
        self._in_backward = True

        def finish(result: Any) -> None:
            self.passes.depth -= 1
            self._in_backward = False
            if result is not RAISED:
                self.backward_passes += 1
                book()
                self.tell(self.on_any_backward)

        return finish

    def _read_loss(self, backward: BackwardPass, losses: list[Tensor], gradient: Any) -> list[Any]:
        loss, factors = peel_factors(losses[0].grad_fn)
        if backward.scale is not None and factors:
            backward.scale = factors.pop(0)
        if gradient is None and len(losses) == 1:
            backward.weight, backward.of_mean = math.prod(factors), is_mean(loss)
            if kind(loss) == "CompiledFunction" and len(self._compiled_losses) == 1:
                [(backward.of_mean, factor)] = self._compiled_losses
                backward.weight *= factor
        nodes = nodes_behind([each.grad_fn for each in losses])
        if not self.optimizers:
            self._manual = self._manual or Ledger(0, backward.place)
            self._manual.hold([node.variable for node in nodes if kind(node) == "AccumulateGrad"])
            self._manual_weights = [fingerprint(p) for p in self._manual.parameters[:3]]
        return nodes

    def _traced(self, nodes: list[Any], results: list[Tensor], places: dict[Any, Place]) -> None:
        for loss, factors in (peel_factors(result.grad_fn) for result in results if not result.dim()):
            self._compiled_losses.add((is_mean(loss), math.prod(factors)))

    def _follow_bare_graph(self, place: Place, loss: Tensor) -> None:
        """Code without modules has no forward pass to follow, so its loss stands in."""
        if place not in self._bare:
            model = Model(lambda: None, "the loss")  # type: ignore[arg-type]
            self._bare[place] = Site(model, place, True, True, False, False, self.count)
        self._bare[place].last_update = self.count
        loss.grad_fn.register_prehook(Graph(self._bare[place], self.passes.reached))  # type: ignore[union-attr]

    def _look_before(self, ledger: Ledger) -> tuple[Signature, list[int]]:
        """The gradients' signature, and the positions of some that an earlier update has already used."""
        old = signature(ledger.parameters)
        settled = ledger.updates > CLOSELY_WATCHED and ledger.passes and not ledger.leftover
        if settled and old == ledger.after_backward:
            return old, []
        present = islice((index for index, entry in enumerate(old) if entry), 4)
        held = [index for index in present if holds_values(ledger.parameters[index])]
        if not held:
            ledger.passes, ledger.leftover = [], False
        used = ledger.after_update
        if ledger.passes or used is None or len(used) != len(old):
            return old, []
        return old, [index for index in held if used[index] and used[index][0] == old[index][0]]  # type: ignore[index]

    def _notice_manual_update(self, ledger: Ledger) -> None:
        weights = [fingerprint(p) for p in ledger.parameters[:3]]
        if weights != self._manual_weights and ledger.passes:
            self._manual_weights = weights
            self._update(ledger, None)
            self._close(ledger)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._in_backward:  # an update for each parameter, from a gradient hook
            return
        if self._stepping and self._stepping[1] and self._stepping[0] is not optimizer:
            return  # a wrapper's inner optimizer
        known = id(optimizer) in self._ledgers
        ledger = self._ledger(optimizer)
        closure = any(map(callable, (*args[1:], *kwargs.values())))
        again = self._stepping is not None and self._stepping[0] is optimizer and self._stepping[1]
        self._stepping = optimizer, not closure
        self.outside_step.closed = not closure
        if not closure and not again:  # a closure computes the gradients inside `step()`
            self._update(ledger, optimizer, known)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._stepping is None or self._stepping[0] is not optimizer:
            return
        counted, self._stepping = self._stepping[1], None
        self.outside_step.closed = False
        ledger = self._ledgers[id(optimizer)]
        if not counted:
            self._update(ledger, optimizer)
        self._close(ledger)

    def _update(self, ledger: Ledger, optimizer: Optimizer | None, known: bool = True) -> None:
        self.count += 1
        ledger.updates += 1
        has_values, untouched, closely = True, False, not self.attention.closed
        if closely and optimizer is not None and known and ledger.readable:
            untouched = signature(ledger.parameters) == ledger.after_backward and bool(ledger.passes)
            if not (untouched and ledger.updates > CLOSELY_WATCHED):
                has_values = any(map(holds_values, ledger.parameters))
        activity = self.passes.count + self.backward_passes
        place = (here() if closely else ledger.place) if optimizer else ledger.passes[-1].place
        active = activity > ledger.forwards_at_update
        ledger.forwards_at_update = activity
        update = Update(ledger, optimizer, self.count, place, ledger.passes, has_values, untouched, active)
        self.tell(self.on_update if closely else [], update)
        self.tell(self.on_any_update, update)
        for backward in ledger.passes:
            backward.used_at = backward.used_at or self.count

    def _close(self, ledger: Ledger) -> None:
        ledger.passes, ledger.leftover = [], False
        self.attention.update_ends(alone=len(self._ledgers) == 1 and not self.starved)
        readable = ledger.readable and not self.attention.closed
        ledger.after_update = signature(ledger.parameters) if readable else None
        if self._limit is not None and self.count >= self._limit:
            raise Enough
