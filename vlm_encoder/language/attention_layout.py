"""A collated batch as LM inputs, for the attention backend that the device supports.

Index arithmetic runs in NumPy on the host. A batch that is still on the CPU causes no synchronization with the GPU.
"""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vlm_encoder.language.runner import LMInputs
from vlm_encoder.ops.attention import AttentionBackend, AttentionBucket, BlockAttentionMetadata
from vlm_encoder.ops.hardware import move_to_device
from vlm_encoder.ops.varlen_attention import VarlenMetadata
from vlm_encoder.processing.packing import LENGTH_MULTIPLE, round_up
from vlm_encoder.processing.tokenized import TensorBatch, to_long_tensor

# `blocks` runs anywhere. `varlen` is FlashAttention, and `bucketed_varlen` pads it to the few shapes of CUDA graphs.
type AttentionLayout = Literal["blocks", "varlen", "bucketed_varlen"]


@dataclass(frozen=True)
class PackedSequence:
    """The tensors of `pack_samples` that describe the prefix tree."""

    position_ids: Tensor
    key_indices: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor

    @classmethod
    def pop_from(cls, batch: TensorBatch) -> PackedSequence | None:
        """Remove these tensors from a packed batch. Returns None for a padded one."""
        return cls(*(batch.pop(field.name) for field in fields(cls))) if "key_indices" in batch else None


def create_lm_inputs(
    inputs_embeds: Tensor, logit_indices: Tensor, packed: PackedSequence | None, layout: AttentionLayout = "blocks"
) -> LMInputs:
    """A packed row may be padded at its end, and with `bucketed_varlen` so may `logit_indices`."""
    device, logit_indices = inputs_embeds.device, logit_indices.flatten()
    if packed is None:
        return LMInputs(inputs_embeds, move_to_device(logit_indices, device))
    length = inputs_embeds.shape[1]
    segments = [tensor.cpu().numpy() for tensor in (packed.key_indices, packed.cu_seqlens_q, packed.cu_seqlens_k)]
    attention: AttentionBackend
    if layout == "blocks":
        length = round_up(length, LENGTH_MULTIPLE)
        attention = _create_block_metadata(segments[0], segments[1], segments[2], length, device)
    else:
        if layout == "bucketed_varlen":
            length = pad_to_bucket(length, buckets_per_octave=4)
            logit_indices = pad_right(logit_indices, pad_to_bucket(len(logit_indices), buckets_per_octave=2))
        attention = _create_varlen_metadata(segments[0], segments[1], segments[2], length, layout != "varlen", device)
    return LMInputs(
        F.pad(inputs_embeds, (0, 0, 0, length - inputs_embeds.shape[1])),
        move_to_device(logit_indices, device),
        move_to_device(pad_right(packed.position_ids, length), device),
        attention,
    )


def pad_right(values: Tensor, length: int, pad_value: int = 0) -> Tensor:
    return F.pad(values, (0, length - values.shape[-1]), value=pad_value)


def pad_to_bucket(count: int, buckets_per_octave: int = 1) -> int:
    return round_up(count, max((1 << count.bit_length()) // (2 * buckets_per_octave), 64))


def _to_device(values: np.ndarray | list[int] | list[np.ndarray], device: torch.device, length: int = 0) -> Tensor:
    tensor = to_long_tensor(values)
    return move_to_device(pad_right(tensor, length) if length else tensor, device)


def _create_varlen_metadata(
    key_indices: np.ndarray,
    cu_seqlens_q: np.ndarray,
    cu_seqlens_k: np.ndarray,
    length: int,
    is_bucketed: bool,
    device: torch.device,
) -> VarlenMetadata:
    def pad_count(count: int) -> int:
        return pad_to_bucket(count) if is_bucketed else count

    token_count, max_seqlen = int(cu_seqlens_q[-1]), pad_count(int(np.diff(cu_seqlens_k).max()))
    key_indices = np.concatenate([key_indices, np.arange(token_count, length)])
    key_count = pad_count(len(key_indices))

    def split_into_segments(count: int) -> list[int]:
        return [min(max_seqlen, count - start) for start in range(0, count, max_seqlen)]

    # Padding tokens attend among themselves, and padding keys form segments with no queries.
    padding_lengths = split_into_segments(length - token_count)
    query_lengths = [*np.diff(cu_seqlens_q), *padding_lengths]
    key_lengths = [*np.diff(cu_seqlens_k), *padding_lengths, *split_into_segments(key_count - len(key_indices))]
    segment_count = pad_count(len(key_lengths))
    query_offsets, key_offsets = (
        _to_device(np.cumsum(np.pad(lengths, (1, segment_count - len(lengths)))), device)
        for lengths in (query_lengths, key_lengths)
    )
    return VarlenMetadata(_to_device(key_indices, device, key_count), query_offsets, key_offsets, max_seqlen)


def _create_block_metadata(
    key_indices: np.ndarray, cu_seqlens_q: np.ndarray, cu_seqlens_k: np.ndarray, length: int, device: torch.device
) -> BlockAttentionMetadata:
    subtree_ends = np.zeros(length, dtype=np.int64)
    groups: list[np.ndarray] = []
    for path, (start, end) in zip(np.split(key_indices, cu_seqlens_k[1:-1]), pairwise(cu_seqlens_q), strict=True):
        subtree_ends[path] = end
        # Attention is quadratic in a group's length, so extend the last group only if a new group would cost more.
        if groups and (len(groups[-1]) + end - start) ** 2 <= len(groups[-1]) ** 2 + len(path) ** 2:
            groups[-1] = np.concatenate([groups[-1], np.arange(start, end)])
        else:
            groups.append(path)
    groups_by_bucket: list[list[np.ndarray]] = []
    for group in sorted(groups, key=len):
        if not groups_by_bucket or len(group) > 1.3 * len(groups_by_bucket[-1][0]) + 16:
            groups_by_bucket.append([])
        groups_by_bucket[-1].append(group)

    ends = _to_device(subtree_ends, device)
    output_indices = np.zeros(length, dtype=np.int64)
    buckets, offset = [], 0
    for members in groups_by_bucket:
        bucket_length = len(members[-1])
        for group in members:
            output_indices[group] = offset + np.arange(len(group))
            offset += bucket_length
        # Padding repeats a group's last token after it, where the causal mask already hides it.
        indices = _to_device([np.pad(group, (0, bucket_length - len(group)), mode="edge") for group in members], device)
        has_branches = any((subtree_ends[group] <= group[-1]).any() for group in members)
        mask = (indices[:, :, None] < ends[indices][:, None, :]).tril()[:, None] if has_branches else None
        buckets.append(AttentionBucket(indices, mask))
    return BlockAttentionMetadata(tuple(buckets), _to_device(output_indices, device))
