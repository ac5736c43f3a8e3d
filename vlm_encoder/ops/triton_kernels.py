"""Triton kernels, each one pass over GPU memory where torch makes several. Check `supports_triton` before use."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

SWIGLU_BLOCK_SIZE = 2048


@triton.jit
def _add_layer_norm_kernel(
    x, update, scale, total, weight, bias, normalized, eps, HIDDEN_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    channels = tl.arange(0, BLOCK_SIZE)
    mask = channels < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + channels
    values = tl.load(x + offsets, mask, 0.0)
    if update is not None:
        delta = tl.load(update + offsets, mask, 0.0).to(tl.float32)
        if scale is not None:
            delta *= tl.load(scale + channels, mask, 0.0)
        values += delta
        tl.store(total + offsets, values, mask)
    if normalized is not None:
        centered = tl.where(mask, values - tl.sum(values, 0) / HIDDEN_SIZE, 0.0)
        unit = centered * tl.rsqrt(tl.sum(centered * centered, 0) / HIDDEN_SIZE + eps)
        tl.store(normalized + offsets, unit * tl.load(weight + channels, mask) + tl.load(bias + channels, mask), mask)


def add_and_normalize(
    x: Tensor, update: Tensor | None, scale: Tensor | None, norm: torch.nn.LayerNorm | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `x + update * scale` in float32, and its `norm` in `dtype`."""
    x, hidden_size = x.contiguous(), x.shape[-1]
    total = x if update is None else torch.empty_like(x)
    normalized = total if norm is None else torch.empty_like(x, dtype=dtype)
    norm_arguments = (None, None, None, 0.0) if norm is None else (norm.weight, norm.bias, normalized, norm.eps)
    update = None if update is None else update.contiguous()
    with torch.cuda.device_of(x):
        _add_layer_norm_kernel[(x.numel() // hidden_size,)](
            x, update, scale, total, *norm_arguments, hidden_size, triton.next_power_of_2(hidden_size)
        )
    return total, normalized


@triton.jit(do_not_specialize=["angle_row_count"])
def _rope_kernel(
    x,
    cos,
    sin,
    output,
    angle_row_count,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_SIZE)
    mask = pairs < NUM_HEADS * (HEAD_DIM // 2)
    channels = pairs % (HEAD_DIM // 2)
    offsets = (token * NUM_HEADS + pairs // (HEAD_DIM // 2)) * HEAD_DIM + channels
    angles = token % angle_row_count * HEAD_DIM + channels
    first = tl.load(x + offsets, mask).to(tl.float32)
    second = tl.load(x + offsets + HEAD_DIM // 2, mask).to(tl.float32)
    first_sin = -tl.load(sin + angles).to(tl.float32)
    second_sin = tl.load(sin + angles + HEAD_DIM // 2).to(tl.float32)
    if TRANSPOSE:
        first_sin, second_sin = second_sin, first_sin
    second_cos = tl.load(cos + angles + HEAD_DIM // 2)
    tl.store(output + offsets, first * tl.load(cos + angles) + second * first_sin, mask)
    tl.store(output + offsets + HEAD_DIM // 2, second * second_cos + first * second_sin, mask)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, transpose: bool) -> Tensor:
    """x: [batch, heads, length, head_dim]. cos, sin: [batch or 1, length, head_dim]. `transpose` is for gradients."""
    x = x.transpose(1, 2).contiguous()
    (batch_size, length, num_heads, head_dim), output = x.shape, torch.empty_like(x)
    block_size = triton.next_power_of_2(num_heads * head_dim // 2)
    with torch.cuda.device_of(x):
        _rope_kernel[(batch_size * length,)](
            x, cos.contiguous(), sin.contiguous(), output, len(cos) * length, num_heads, head_dim, block_size, transpose
        )
    return output.transpose(1, 2)


@triton.jit
def _swiglu_kernel(gate, up, grad_output, first_output, second_output, element_count, BLOCK_SIZE: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < element_count
    g, u = tl.load(gate + offsets, mask).to(tl.float32), tl.load(up + offsets, mask).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    if grad_output is None:
        tl.store(first_output + offsets, g * sigmoid * u, mask)
    else:
        grad = tl.load(grad_output + offsets, mask).to(tl.float32)
        tl.store(first_output + offsets, grad * u * sigmoid * (1 + g * (1 - sigmoid)), mask)
        tl.store(second_output + offsets, grad * g * sigmoid, mask)


def apply_swiglu(gate: Tensor, up: Tensor, grad_output: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return `silu(gate) * up` twice or, given `grad_output`, the gradients of `gate` and `up`."""
    gate, up = gate.contiguous(), up.contiguous()
    grad_output = None if grad_output is None else grad_output.contiguous()
    first = torch.empty_like(gate)
    second = first if grad_output is None else torch.empty_like(up)
    with torch.cuda.device_of(gate):
        _swiglu_kernel[(triton.cdiv(gate.numel(), SWIGLU_BLOCK_SIZE),)](
            gate, up, grad_output, first, second, gate.numel(), SWIGLU_BLOCK_SIZE
        )
    return first, second
