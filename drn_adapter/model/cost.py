"""Estimate the cost of a model call on a CPU without timing it, so that what depends on the cost is deterministic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

OUTPUT_ELEMENT_COST = 200  # Its memory traffic, and the elementwise layers that follow. Fitted to six dehazers.


class CostCounter(TorchFunctionMode):
    """Sums the cost of the 2D convolutions and linear layers that this thread calls, outside TorchScript.

    A layer costs its floating-point operations, plus `OUTPUT_ELEMENT_COST` for each element of its output.
    `torch.utils.flop_counter` takes a second to import `torch._dynamo`, and hooks the modules of all threads.
    """

    cost = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (torch.conv2d, torch.conv_transpose2d, F.linear):
            arguments = dict(zip(("input", "weight"), args, strict=False)) | kwargs
            # Each element of this tensor takes one multiplication and one addition for each weight of its channel.
            activations: Tensor = arguments["input"] if function is torch.conv_transpose2d else result
            self.cost += 2 * activations.numel() * arguments["weight"].shape[1:].numel()
            self.cost += OUTPUT_ELEMENT_COST * result.numel()
        return result
