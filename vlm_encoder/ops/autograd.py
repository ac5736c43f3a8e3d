"""The type of the context that torch passes to a custom autograd function."""

from typing import Any, Protocol

from torch import Tensor


class AutogradContext(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    state: Any  # whatever else the forward pass keeps for the backward pass

    def save_for_backward(self, *tensors: Tensor) -> None: ...
