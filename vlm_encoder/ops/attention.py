"""Scaled dot-product attention, and block attention over a packed sequence."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

# The longest queries for chunked attention, which keeps its scores for the backward pass
MAX_CHUNKED_LENGTH_WITH_GRAD, MAX_CHUNKED_LENGTH_WITHOUT_GRAD = 640, 4096
SCORES_PER_THREAD = 1 << 19  # what fits in a core's cache
MIN_CUDNN_TOKENS = 16384  # encoder batches this large repeat their shape, which amortizes cuDNN's planning

_cudnn_lock = threading.Lock()
_cudnn_saved_states: list[bool] = []


@contextmanager
def disable_cudnn_sdpa(device: torch.device) -> Iterator[None]:
    """Avoid cuDNN attention, which torch prefers on recent GPUs and which plans for 45 ms at each new shape.

    torch has only a global flag for this, and `sdpa_kernel` leaves it off if two threads overlap. With one shared
    stack, the last thread to exit restores the value that the first one saw.
    """
    if device.type != "cuda":
        yield
        return
    with _cudnn_lock:
        _cudnn_saved_states.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_saved_states.pop())


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """query: [batch, heads, length, head_dim]. key and value may have fewer heads. mask: [batch, 1, length, keys]."""
    batch_size, num_heads, length, head_dim = query.shape
    requires_grad = query.requires_grad or key.requires_grad
    max_chunked_length = MAX_CHUNKED_LENGTH_WITH_GRAD if requires_grad else MAX_CHUNKED_LENGTH_WITHOUT_GRAD
    # torch's fused CPU kernel is slow in half precision, and no fused kernel has a softcap.
    if softcap is not None or (query.is_cpu and value.dtype != torch.float32 and length <= max_chunked_length):
        return compute_chunked_attention(query, key, value, mask, is_causal, scale, softcap)
    group_size = num_heads // key.shape[1]
    allows_cudnn = mask is None and not is_causal and batch_size * length >= MIN_CUDNN_TOKENS
    with nullcontext() if allows_cudnn else disable_cudnn_sdpa(query.device):
        if group_size == 1 or mask is None:
            return F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=group_size > 1
            )
        # CUDA's masked kernel lacks grouped-query attention, so each group's heads become one head's queries.
        query = query.reshape(batch_size, key.shape[1], group_size * length, head_dim)
        mask = mask if length == 1 else mask.repeat(1, 1, group_size, 1)
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.reshape(batch_size, num_heads, length, -1)


def compute_chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Compute attention with matmuls over a few heads at a time, so that the scores stay in the CPU's cache."""
    batch_size, num_heads, length, head_dim = query.shape
    num_key_heads, key_length = key.shape[1:3]
    group_size = num_heads // num_key_heads
    if is_causal:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    scale = head_dim**-0.5 if scale is None else scale
    operands = [x.reshape(batch_size * num_key_heads, -1, x.shape[-1]).contiguous() for x in (query, key, value)]
    if mask is not None:
        additive_mask = torch.where(mask, value.new_zeros(()), -torch.inf)
        operands.append(additive_mask.expand(batch_size, num_key_heads, -1, -1).flatten(0, 1))
    chunk_size = batch_size * num_key_heads
    if query.is_cpu:
        chunk_size = max(SCORES_PER_THREAD // (group_size * length * key_length), 1) * torch.get_num_threads()
    outputs = []
    for q, k, v, *bias in zip(*(x.split(chunk_size) for x in operands), strict=True):
        scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=scale).view(-1, group_size, length, key_length)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if bias:
            scores = scores + bias[0][:, None]
        outputs.append(scores.softmax(-1).to(v.dtype).flatten(1, 2) @ v)
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).view(batch_size, num_heads, length, -1)


class AttentionBackend(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        """Map one layer's [batch, heads, length, head_dim] operands to its output [batch, length, heads, head_dim]."""


@dataclass(frozen=True)
class AttentionBucket:
    """Groups of tokens that attend only within their group, padded to one length."""

    token_indices: Tensor  # [groups, length], into the packed sequence
    mask: Tensor | None  # [groups, 1, length, length]; None if every group is one causal sequence


@dataclass(frozen=True)
class BlockAttentionMetadata:
    """Attention over a packed sequence, on any device. A token that groups share appears in each of them."""

    buckets: tuple[AttentionBucket, ...]
    output_indices: Tensor  # [packed length], into the concatenated outputs of all buckets

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        operands = [x.squeeze(0).to(value.dtype).transpose(0, 1) for x in (query, key, value)]
        outputs = []
        for bucket in self.buckets:
            indices, mask = bucket.token_indices, bucket.mask
            q, k, v = (
                x.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2) for x in operands
            )
            outputs.append(compute_attention(q, k, v, mask, mask is None, scale, softcap).transpose(1, 2).flatten(0, 1))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.index_select(0, self.output_indices)[None]
