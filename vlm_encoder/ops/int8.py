"""Frozen linear layers in int8 on the CPU, without calibration.

A ViT has outlier channels, which would leave few quantization levels for the others. Inputs and weights are therefore
rotated by a block-diagonal Hadamard matrix, which spreads the outliers and preserves the matmul. Scales are per token
and per output channel, so an image's result does not depend on its batch.
"""

import math
from functools import cache, cached_property

import torch
from torch import Tensor, nn

from vlm_encoder.ops.linear import PrepackedLinear, get_onednn_post_op

ZERO_POINT = 128  # oneDNN's fastest kernels take unsigned inputs


def _create_hadamard_matrix(size: int) -> Tensor:
    """Return a matrix of 1 and -1 whose square is `size` times the identity."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1], [1, -1]]), _create_hadamard_matrix(size // 2))


def _run_int8_matmul(quantized: Tensor, prepacked_weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    weight_zero_points = torch.zeros(len(scales), dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        quantized, 1.0, ZERO_POINT, prepacked_weight, scales, weight_zero_points, None, 1.0, 0, dtype, "none", [], ""
    )


@cache
def get_max_quantized_weight() -> int | None:
    """Return the largest weight that does not saturate: 127 with VNNI, 63 without, and None with no int8 kernel."""
    inputs = torch.full((32, 64), 255, dtype=torch.uint8)
    for max_weight in (127, 63):
        try:
            prepacked = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), max_weight, dtype=torch.int8), [32, 64])
            output = _run_int8_matmul(inputs, prepacked, torch.ones(64), torch.float32)
        except AttributeError, RuntimeError, TypeError:
            return None
        if (output == 64 * max_weight * (255 - ZERO_POINT)).all():
            return max_weight
    return None


class Int8Linear(PrepackedLinear):
    """Activations between matmuls stay in `dtype`, as does any pass that requires gradients."""

    hadamard_block_size = 32

    @cached_property
    def hadamard(self) -> PrepackedLinear:
        block_size = math.gcd(self.weight.shape[1], self.hadamard_block_size)
        return PrepackedLinear(_create_hadamard_matrix(block_size), None, self.dtype)

    @cached_property
    def quantized_weight(self) -> tuple[Tensor, Tensor]:
        self.record_checksum()
        block_size = len(self.hadamard.weight)
        with torch.autocast("cpu", enabled=False):
            blocks = self.weight.float().reshape(-1, block_size)
            rotated = (blocks @ self.hadamard.weight / block_size).view(self.weight.shape)
        scales = rotated.abs().amax(1).clamp(min=1e-20) / (get_max_quantized_weight() or 0)
        quantized = (rotated / scales[:, None]).round().to(torch.int8)
        return torch.ops.onednn.qlinear_prepack(quantized, [784, quantized.shape[1]]), scales

    def rotate_input(self, x: Tensor) -> Tensor:
        return self.hadamard(x.to(self.dtype).reshape(-1, len(self.hadamard.weight)))

    def should_use_prepacked(self, x: Tensor) -> bool:
        return True

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return super().__call__(x, activation)
        rotated = self.rotate_input(x).reshape(-1, x.shape[-1])
        # Without the sign bit, floats order as their bit patterns do, and an integer max is faster.
        bits_dtype = torch.int16 if self.dtype.itemsize == 2 else torch.int32
        max_abs = (rotated.view(bits_dtype) & torch.iinfo(bits_dtype).max).amax(1, keepdim=True).view(self.dtype)
        inverse_scales = 126 / max_abs.clamp(min=1e-20)
        quantized = rotated.mul_(inverse_scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(ZERO_POINT)
        output, scales = _run_int8_matmul(quantized, *self.quantized_weight, self.dtype), inverse_scales.reciprocal()
        output = output.mul_(scales) if self.bias is None else torch.addcmul(self.bias, output, scales, out=output)
        if activation is not None:
            output = nn.functional.gelu(output, approximate=get_onednn_post_op(activation, self.dtype)[1])
        return output.view(*x.shape[:-1], -1)
