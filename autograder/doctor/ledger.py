"""The record of an optimizer's gradients: the backward passes in them, and the update that uses them."""

from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from autograder.doctor.places import Place
from autograder.doctor.sites import Model, Site
from autograder.doctor.tensors import Signature

MOST_PASSES = 256


@dataclass(eq=False)
class BackwardPass:
    place: Place
    scale: float | None
    """The scaler's factor, if the loss went through one. NaN if it was not read."""
    weight: float | None = None
    """What else the loss was multiplied by, if this pass was looked at closely."""
    of_mean: bool = False
    sites: list[Site] = field(default_factory=list)
    used_at: int | None = None
    """The number of the first update that used it."""
    began_at: int = 0


@dataclass(eq=False)
class Ledger:
    """The state of one optimizer's gradients, or of those that hand-written updates use."""

    number: int
    place: Place
    parameters: list[Tensor] = field(default_factory=list)
    """Smallest first, as those are the cheapest to read."""
    ids: set[int] = field(default_factory=set)
    readable: bool = False
    """Whether all are plain tensors, and not sharded ones."""
    updates: int = 0
    backward_passes: int = 0
    passes: list[BackwardPass] = field(default_factory=list)
    """Those since the last update that are still in `.grad`."""
    after_backward: Signature | None = None
    after_update: Signature | None = None
    leftover: bool = False
    """Whether a pass was added to a gradient that an update had already used."""
    unscaled: bool = False
    rescaled: bool = False
    """Whether the user's own code changed the gradients after the last pass."""
    forwards_at_update: int = 0
    _trains: dict[Model, bool] = field(default_factory=dict)

    def hold(self, parameters: list[Tensor]) -> None:
        if (ids := set(map(id, parameters))) != self.ids:
            self.parameters = sorted(parameters, key=lambda p: 0 if nn.parameter.is_lazy(p) else p.numel())
            self.ids, self._trains, self.readable = ids, {}, False
        if not self.readable:  # lazy parameters become plain ones
            self.readable = all(type(p) in (Tensor, nn.Parameter) and p.is_leaf for p in self.parameters)

    def add(self, backward: BackwardPass, after: Signature | None) -> None:
        self.after_backward, self.unscaled, self.rescaled = after, False, False
        self.backward_passes += 1
        self.passes = [*self.passes[-MOST_PASSES:], backward]

    def trains(self, model: Model) -> bool:
        if model not in self._trains:
            module = model.module()
            own = () if module is None else module.parameters()
            self._trains[model] = any(id(p) in self.ids and p.grad is not None for p in own)
        return self._trains[model]


@dataclass(frozen=True)
class Update:
    ledger: Ledger
    optimizer: Optimizer | None
    number: int
    place: Place
    passes: list[BackwardPass]
    has_values: bool
    untouched: bool
    """Whether the gradients are as the last backward pass left them."""
    after_forward: bool
