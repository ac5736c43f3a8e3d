"""Frozen RMSNorm layers, in at most a third of the memory passes that transformers' implementation makes."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vlm_encoder.ops.autograd import AutogradContext
from vlm_encoder.ops.patching import ForwardPatch, is_patched


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_().to(x.dtype)
        normalized = x * inverse_rms
        ctx.save_for_backward(normalized, inverse_rms, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None, None]:
        normalized, inverse_rms, weight = ctx.saved_tensors
        gradient = grad_output * weight
        projection = (gradient * normalized).sum(-1, keepdim=True).div_(normalized.shape[-1])
        return gradient.sub_(normalized * projection).mul_(inverse_rms), None, None


def _apply_rms_norm(weight: Tensor, eps: float, x: Tensor) -> Tensor:
    if not x.is_cuda:
        return _RMSNormFunction.apply(x, weight, eps)
    with torch.autocast("cuda", enabled=False):
        return torch.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


_is_rms_norm: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@torch.no_grad()
def _create_forward(layer: nn.Module) -> partial[Tensor] | None:
    """Return a replacement forward if a probe shows that `layer` computes RMSNorm with a frozen weight."""
    if not type(layer).__name__.endswith("RMSNorm") or is_patched(layer):
        return None
    weight, eps = getattr(layer, "weight", None), getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if type(weight) is not nn.Parameter or weight.requires_grad or weight.ndim != 1 or not isinstance(eps, float):
        return None
    if not (weight.is_cuda or (weight.is_cpu and weight.dtype != torch.float16)):  # float16 norms overflow
        return None
    if layer.forward.__code__.co_argcount != 2:  # a gated norm
        return None
    # The output for a constant input is the effective weight, which for Gemma is 1 + weight.
    forward = partial(_apply_rms_norm, layer(torch.full_like(weight, 1024)[None])[0], eps)
    if layer not in _is_rms_norm:
        probe = torch.linspace(-1, 3, len(weight)).to(weight) * weight.new_tensor([[1], [eps**0.5]])
        _is_rms_norm[layer] = torch.allclose(forward(probe), layer(probe), rtol=4 * torch.finfo(weight.dtype).eps)
    return forward if _is_rms_norm[layer] else None


def iter_rms_norm_patches(model: nn.Module) -> Iterator[ForwardPatch]:
    for layer in model.modules():
        if forward := _create_forward(layer):
            yield layer, forward
