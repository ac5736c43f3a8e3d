"""Frozen linear layers on the CPU, through oneDNN with prepacked weights.

The oneDNN operators are private to torch, so they are probed on a small matmul first. If the probe fails, layers keep
their own forward.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vlm_encoder.ops.autograd import AutogradContext
from vlm_encoder.ops.patching import ForwardPatch, is_patched

# Activations that oneDNN fuses into a matmul, as (operation, algorithm)
ONEDNN_POST_OPS = {None: ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
# cuBLAS fuses GELU's tanh approximation, which equals the exact GELU at bfloat16's resolution.
CUBLAS_EPILOGUES = {("gelu", torch.bfloat16), ("gelu_tanh", torch.bfloat16), ("gelu_tanh", torch.float16)}


def get_onednn_post_op(activation: str | None, dtype: torch.dtype) -> tuple[str, str]:
    """oneDNN's exact GELU is faster than the tanh form and within 0.0005 of it, below bfloat16's resolution."""
    return ONEDNN_POST_OPS["gelu" if activation == "gelu_tanh" and dtype == torch.bfloat16 else activation]


def _compute_matrix_checksum(matrix: Tensor) -> Tensor:
    """Sum the bit patterns by row and by column, which detects changed values and permuted rows or columns."""
    rows = matrix.T if matrix.T.is_contiguous() else matrix.contiguous()
    words = rows.view(torch.uint8)
    if words.shape[1] % 8 == 0 and words.storage_offset() % 8 == 0:
        words = words.view(torch.int64)
    return torch.cat([words.sum(1), words.sum(0)])


class PrepackedLinear:
    """A linear layer's forward, with copies of its weight [out, in] in oneDNN's layout that are made on first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.is_cached = False  # whether it outlives one block, and so must detect changes to the weight
        self._checksum: Tensor | None = None
        self.bind(weight, bias)

    def bind(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach().to(self.dtype).contiguous()

    def record_checksum(self) -> None:
        if self.is_cached and self._checksum is None:
            self._checksum = _compute_matrix_checksum(self.weight)

    def is_stale(self) -> bool:
        """Return whether the weight changed after it was copied. Writes through `.data` bypass version counters."""
        return self._checksum is not None and not torch.equal(self._checksum, _compute_matrix_checksum(self.weight))

    def _prepack(self, weight: Tensor) -> Tensor:
        self.record_checksum()
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), 256)

    @cached_property
    def forward_weight(self) -> Tensor:
        return self._prepack(self.weight)

    @cached_property
    def backward_weight(self) -> Tensor:
        return self._prepack(self.weight.T)

    def run_matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        operation, algorithm = get_onednn_post_op(activation, self.dtype)
        return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype).contiguous(), weight, bias, operation, [], algorithm)

    def should_use_prepacked(self, x: Tensor) -> bool:
        return x.numel() <= get_max_float32_rows() * x.shape[-1] or {self.dtype, self.weight.dtype} != {torch.float32}

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        if not self.should_use_prepacked(x):
            return nn.functional.linear(x, self.weight, self.bias)
        if x.requires_grad and torch.is_grad_enabled():
            output = _FrozenLinearFunction.apply(x, self)
        else:
            output = self.run_matmul(x, self.forward_weight, self.bias, activation)
        return output if torch.is_autocast_enabled("cpu") else output.to(x.dtype)  # as nn.Linear does


class ThreadPartitionedLinear(PrepackedLinear):
    """Partitions the outputs among threads and copies nothing. On AMD CPUs, MKL runs one row on a single thread."""

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        weight, input_size = self.weight, x.shape[-1]
        if x.numel() != input_size or not weight.is_contiguous():
            return nn.functional.linear(x, weight, self.bias)
        partition_count = math.gcd(len(weight), 1 << torch.get_num_threads().bit_length() - 1)
        inputs = x.reshape(1, 1, input_size).expand(partition_count, 1, input_size)
        output = torch.bmm(inputs, weight.view(partition_count, -1, input_size).mT).view(*x.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


@cache
def get_max_float32_rows() -> float:
    """Without AVX-512, torch's own float32 matmul is faster than oneDNN's above this row count."""
    return math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 128


class _FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, linear: PrepackedLinear) -> Tensor:
        ctx.state = linear
        return linear.run_matmul(x, linear.forward_weight, linear.bias)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.state.run_matmul(grad_output, ctx.state.backward_weight, None), None


@cache
def supports_onednn(dtype: torch.dtype) -> bool:
    with torch.inference_mode(False), torch.no_grad():
        weight = torch.linspace(-1, 1, 32 * 48).view(32, 48)
        linear = PrepackedLinear(weight, weight[:, 0], dtype)
        try:
            actual = linear.run_matmul(weight[:5], linear.forward_weight, linear.bias, "gelu")
        except AttributeError, RuntimeError, TypeError:
            return False
        expected = nn.functional.gelu(weight[:5] @ weight.T + weight[:, 0])
        return torch.allclose(actual.float(), expected, rtol=0.03, atol=0.1)


def _get_frozen_weight(layer: nn.Module) -> Tensor | None:
    """Return the weight as [out, in] if `layer` is an unpatched, unsharded, frozen linear layer on the CPU."""
    is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2's linear layer
    if (type(layer) is not nn.Linear and not is_transposed) or is_patched(layer):
        return None
    if any(p.requires_grad or type(p) is not nn.Parameter or not p.is_cpu for p in layer.parameters()):
        return None
    weight = layer.get_parameter("weight")
    return weight.T if is_transposed else weight


def iter_linear_patches(
    model: nn.Module, dtype: torch.dtype, linear_class: type[PrepackedLinear] = PrepackedLinear
) -> Iterator[tuple[nn.Module, PrepackedLinear]]:
    """Yield a `linear_class` that computes in `dtype` for each frozen linear layer."""
    for layer in model.modules():
        if (weight := _get_frozen_weight(layer)) is not None and supports_onednn(dtype):
            yield layer, linear_class(weight, getattr(layer, "bias", None), dtype)


_cached_linears: WeakKeyDictionary[nn.Module, PrepackedLinear] = WeakKeyDictionary()


def iter_cached_linear_patches(
    model: nn.Module, dtype: torch.dtype, linear_class: type[PrepackedLinear], verify_weights: bool
) -> Iterator[ForwardPatch]:
    """As `iter_linear_patches`, but reuse the prepacked weights of earlier calls.

    `verify_weights` reads every weight that has a copy. Without it, the caller guarantees that none has changed.
    """
    for layer, linear in iter_linear_patches(model, dtype, linear_class):
        cached = _cached_linears.get(layer)
        if cached is not None and type(cached) is linear_class and cached.dtype == dtype:
            cached.bind(linear.weight, linear.bias)
            if not (verify_weights and cached.is_stale()):
                linear = cached
        _cached_linears[layer], linear.is_cached = linear, True
        yield layer, linear


def apply_linear_activation(layer: nn.Module, x: Tensor, name: str, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `activation(layer(x))`, fused or in place if the layer is frozen and no gradient is required."""
    if x.is_cuda and (name, x.dtype) in CUBLAS_EPILOGUES and type(layer) is nn.Linear and not torch.is_grad_enabled():
        bias, weight = layer.bias.to(x.dtype), layer.weight.to(x.dtype)
        return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])
    linear = layer.forward
    if not isinstance(linear, PrepackedLinear) or name not in ONEDNN_POST_OPS or x.requires_grad:
        return activation(layer(x))
    if linear.should_use_prepacked(x):
        return linear(x, name)
    x = layer(x)
    if name != "gelu_tanh":
        return activation(x)
    # (1 + tanh(u)) / 2 == sigmoid(2u), and torch's sigmoid is several times faster than its tanh.
    coefficient = math.sqrt(8 / math.pi)
    return x.mul_(torch.addcmul(x.new_tensor(coefficient), x, x, value=0.044715 * coefficient).mul_(x).sigmoid_())
