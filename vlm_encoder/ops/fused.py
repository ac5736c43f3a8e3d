"""Dispatch to the Triton kernels: the ViT's residual add and LayerNorm, and an LM's RoPE and SwiGLU."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CellType, FunctionType, MethodType

import torch
from torch import Tensor, nn
lazy from transformers.models.llama.modeling_llama import LlamaMLP

from vlm_encoder.ops.autograd import AutogradContext
from vlm_encoder.ops.patching import ForwardPatch, is_patched
lazy from vlm_encoder.ops import triton_kernels

ROPE_FUNCTION_NAME = "apply_rotary_pos_emb"
SWIGLU_SUBMODULES = {"gate_proj", "up_proj", "down_proj", "act_fn"}

type RopeFunction = Callable[..., tuple[Tensor, Tensor]]


@cache
def supports_triton(device: torch.device) -> bool:
    """Triton ships with torch on Linux, and needs a C compiler."""
    if device.type != "cuda":
        return False
    try:
        triton_kernels.apply_swiglu(*torch.ones(2, 16, dtype=torch.bfloat16, device=device))
    except Exception:
        return False
    return True


def add_and_normalize(
    x: Tensor,
    update: Tensor | None = None,
    scale: Tensor | None = None,
    norm: nn.LayerNorm | None = None,
    optimizations: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return `x + update * scale` and its `norm`, omitting the arguments that are None."""
    is_fusable = optimizations and x.dtype == torch.float32 and not torch.is_grad_enabled()
    if is_fusable and torch.is_autocast_enabled("cuda") and supports_triton(x.device):
        return triton_kernels.add_and_normalize(x, update, scale, norm, torch.get_autocast_dtype("cuda"))
    if update is not None:
        x = x + update if scale is None else x.addcmul(update, scale)
    return x, x if norm is None else norm(x)


class _RopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return triton_kernels.apply_rope(x, cos, sin, transpose=False)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return triton_kernels.apply_rope(grad_output, cos, sin, transpose=True), None, None


def _apply_fused_rope(original: RopeFunction, *operands: Tensor, **options: object) -> tuple[Tensor, Tensor]:
    if len(operands) == 4 and not options:
        query, key, cos, sin = operands
        has_full_rope = query.ndim == 4 and cos.ndim == 3 and query.shape[2:] == key.shape[2:] == cos.shape[1:]
        if has_full_rope and query.dtype == cos.dtype and not cos.requires_grad and supports_triton(query.device):
            return _RopeFunction.apply(query, cos, sin), _RopeFunction.apply(key, cos, sin)
    return original(*operands, **options)


def _is_llama_rope(function: RopeFunction) -> bool:
    query, key, cos, sin = torch.linspace(1, 99, 64).sin().view(4, 1, 1, 2, 8)
    expected = [x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (query, key)]
    try:
        return torch.allclose(torch.stack(function(query, key, cos[0], sin[0])), torch.stack(expected))
    except Exception:  # it has another signature
        return False


@cache
def _rebind_rope(forward: Callable[..., object]) -> FunctionType | None:
    """Copy an attention layer's `forward`, with the fused RoPE in a private copy of its globals.

    RoPE is a function of the modeling file. Rebinding it there would change every model of that architecture.
    """
    if not isinstance(forward, FunctionType):
        return None
    namespace, closure = forward.__globals__, forward.__closure__
    if ROPE_FUNCTION_NAME in forward.__code__.co_names:
        if (original := namespace.get(ROPE_FUNCTION_NAME)) is None or not _is_llama_rope(original):
            return None
        namespace = namespace | {ROPE_FUNCTION_NAME: partial(_apply_fused_rope, original)}
    elif closure and (wrapped := getattr(forward, "__wrapped__", None)) and (inner := _rebind_rope(wrapped)):
        # A decorator's wrapper is copied too, and closes over the copy of the function that it wraps.
        closure = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in closure)
    else:
        return None
    rebound = FunctionType(forward.__code__, namespace, forward.__name__, forward.__defaults__, closure)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return rebound


class _SwigluFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return triton_kernels.apply_swiglu(gate, up)[0]

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return triton_kernels.apply_swiglu(gate, up, grad_output)


def _run_swiglu_mlp(mlp: LlamaMLP, x: Tensor) -> Tensor:
    return mlp.down_proj(_SwigluFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def _is_llama_mlp(layer: nn.Module) -> bool:
    """Return whether the layer has SiLU and the bytecode of `LlamaMLP.forward`."""
    if set(layer._modules) != SWIGLU_SUBMODULES:
        return False
    actual, expected = type(layer).forward.__code__, LlamaMLP.forward.__code__
    has_same_code = (actual.co_code, actual.co_names) == (expected.co_code, expected.co_names)
    return has_same_code and type(layer.act_fn).__name__ in ("SiLU", "SiLUActivation")


def iter_triton_patches(model: nn.Module) -> Iterator[ForwardPatch]:
    if not all(map(supports_triton, {parameter.device for parameter in model.parameters()})):
        return
    for layer in model.modules():
        if is_patched(layer):
            continue
        if _is_llama_mlp(layer):
            yield layer, partial(_run_swiglu_mlp, layer)
        elif forward := _rebind_rope(type(layer).forward):
            yield layer, MethodType(forward, layer)
