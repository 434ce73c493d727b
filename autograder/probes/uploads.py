"""Records what leaves the CPU for another device. With `meta` as that device, it needs no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Upload:
    dtype: torch.dtype
    """Of the tensor on the CPU."""
    elements: int
    non_blocking: bool


class Uploads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Upload] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[1] if len(args) > 1 else args[0]
            if isinstance(source, torch.Tensor) and source.is_cpu and not result.is_cpu:
                non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
                self.seen.append(Upload(source.dtype, source.numel(), bool(non_blocking)))
        return result
