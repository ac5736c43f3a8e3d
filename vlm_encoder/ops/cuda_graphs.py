"""CUDA graphs, for passes whose kernels take longer to launch from Python than to run."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vlm_encoder.ops.hardware import get_activation_memory_budget


@dataclass(frozen=True)
class CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class CUDAGraphRunner:
    """Wraps a function of tensors. The second call with the same shapes captures a graph, and later calls replay it.

    A replay runs no Python, so every other tensor that the function reads must keep its address. A function that
    synchronizes with the device is never captured.
    """

    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        self.function = function
        self.graphs: dict[Hashable, CapturedGraph | None] = {}
        self.synchronizes = False
        self.remaining_bytes: int | None = None

    def __call__(self, *tensors: Tensor, **constants: Hashable) -> list[Tensor]:
        if self.synchronizes or not tensors[0].is_cuda:
            return self.function(*tensors, **constants)
        key = (*(tensor.shape for tensor in tensors), *constants.items())
        if key not in self.graphs:
            self.graphs[key] = None
            return self._run_with_sync_detection(tensors, constants)
        with torch.cuda.device(tensors[0].device):
            captured = self.graphs[key] = self.graphs[key] or self._capture(tensors, constants)
            if captured is None:
                return self.function(*tensors, **constants)
            for static_input, tensor in zip(captured.inputs, tensors, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
        return [output.clone() for output in captured.outputs]  # the graphs share one memory pool

    def _run_with_sync_detection(self, tensors: tuple[Tensor, ...], constants: dict[str, Hashable]) -> list[Tensor]:
        original_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.function(*tensors, **constants)
            finally:
                torch.cuda.set_sync_debug_mode(original_mode)
        self.synchronizes = any("called a synchronizing" in str(warning.message) for warning in caught)
        return outputs

    def _capture(self, tensors: tuple[Tensor, ...], constants: dict[str, Hashable]) -> CapturedGraph | None:
        device = tensors[0].device
        if self.remaining_bytes is None:
            self.remaining_bytes = get_activation_memory_budget(device) // 2
        if self.remaining_bytes <= 0:
            return None
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
        pool = next((captured.graph.pool() for captured in self.graphs.values() if captured), None)
        with torch.cuda.graph(graph, pool, _get_capture_stream(device), capture_error_mode="thread_local"):
            reserved_bytes = torch.cuda.memory_reserved()
            outputs = self.function(*inputs, **constants)
        self.remaining_bytes -= torch.cuda.memory_reserved() - reserved_bytes
        return CapturedGraph(graph, inputs, outputs)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def supports_cuda_graphs(model: torch.nn.Module) -> bool:
    """Return whether `model` is unsharded on one NVIDIA GPU and has no hooks, which a replay would skip."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or devices.pop().type != "cuda" or torch.version.hip:
        return False
    has_hooks = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules())
    return not has_hooks and all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
