"""Records requests to move a tensor to a device, even where the tensor is there already.

As a real move would, each gives a copy. So it shows on any device whether the result is used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Transfer:
    address: int
    """The `data_ptr()` of the tensor that was to be moved."""
    non_blocking: bool


class Transfers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Transfer] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        rest = [*args[1:], *kwargs.values()] if func in (Tensor.to, Tensor.cuda) else []
        if func is Tensor.cuda or any(isinstance(arg, str | torch.device | Tensor) for arg in rest):
            positional = next((arg for arg in args[1:] if isinstance(arg, bool)), False)
            self.seen.append(Transfer(args[0].data_ptr(), bool(kwargs.get("non_blocking", positional))))
            if not args[0].requires_grad:  # a module's own parameters must stay the same objects
                return func(*args, **kwargs).clone()
        return func(*args, **kwargs)
