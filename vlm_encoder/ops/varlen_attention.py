"""Attention over a packed sequence as one call of variable-length FlashAttention, with no mask and no padding."""

from dataclasses import dataclass

import torch
from torch import Tensor


def run_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: VarlenMetadata, scale: float | None
) -> Tensor:
    """Operands are [tokens, heads, head_dim]. The causal mask is aligned to the end of each segment's keys.

    The public `varlen_attn` may select cuDNN, which plans again at each new shape.
    """
    cu_seqlens, max_seqlen = (metadata.cu_seqlens_q.int(), metadata.cu_seqlens_k.int()), metadata.max_seqlen
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *cu_seqlens, max_seqlen, max_seqlen, 0.0, True, False, scale=scale
    )
    return output


@dataclass(frozen=True)
class VarlenMetadata:
    """A segment's queries are the tokens that one sample adds to the packed sequence. Its keys are the whole sample."""

    key_indices: Tensor  # into the packed sequence, segment after segment
    cu_seqlens_q: Tensor  # [segments + 1]
    cu_seqlens_k: Tensor  # [segments + 1]
    max_seqlen: int

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        if softcap is not None:
            raise NotImplementedError("torch's FlashAttention has no softcap")
        query, key, value = (x.squeeze(0).to(value.dtype).transpose(0, 1) for x in (query, key, value))
        key, value = key.index_select(0, self.key_indices), value.index_select(0, self.key_indices)
        return run_flash_attention(query, key, value, self, scale)[None]
