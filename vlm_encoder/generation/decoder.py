"""Prefill and incremental decoding, for any LM that supports packing."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from vlm_encoder.generation.kv_cache import KVCache
from vlm_encoder.language.runner import LMInputs, LMRunner
from vlm_encoder.ops.cuda_graphs import CUDAGraphRunner, supports_cuda_graphs
from vlm_encoder.ops.hardware import get_max_batch_tokens
from vlm_encoder.processing.packing import LENGTH_MULTIPLE, round_up

SLOTS_PER_GRAPH = 512  # each new cache capacity needs a new capture
MAX_ACTIVE_FRACTION = 0.7  # above it, dropping finished rows saves less than copying the cache costs


class Decoder:
    """A prompt's beams share one row of the KV cache, and each attends only to its own ancestors there."""

    def __init__(self, runner: LMRunner, row_count: int) -> None:
        self.runner, self.cache = runner, KVCache(row_count)

    def prefill(self, inputs_embeds: Tensor, max_new_slots: int, cached_length: int = 0) -> Tensor:
        """Run [rows, length, hidden_size] after its first `cached_length` tokens. Returns logits [rows, vocab_size]."""
        (row_count, length), device = inputs_embeds.shape[:2], inputs_embeds.device
        self._position = self._next_slot = length
        self._max_slots, self._uses_graphs = length + max_new_slots, supports_cuda_graphs(self.runner.lm)
        self._ancestor_mask = torch.ones(1, 1, length, dtype=torch.bool, device=device)
        self._reserve_slots(length + 1)

        def compute_last_logits(embeds: Tensor, rows: slice, start: int) -> Tensor:
            slots = torch.arange(round_up(start + embeds.shape[1], LENGTH_MULTIPLE), device=device)
            new_slots = slots[start : start + embeds.shape[1]]
            self.cache.begin_pass(rows, new_slots, (slots <= new_slots[:, None])[None])
            last_indices = torch.arange(1, len(embeds) + 1, device=device) * embeds.shape[1] - 1
            return self.runner.run(LMInputs(embeds, last_indices, new_slots[None], self.cache)).logits

        if row_count > 1:
            is_shared = (inputs_embeds[:, :-1] == inputs_embeds[:1, :-1]).all(2).all(0)
            if (prefix_length := int(is_shared.cumprod(0).sum())) > cached_length:
                compute_last_logits(inputs_embeds[:1, cached_length:prefix_length], slice(None), cached_length)
                cached_length = prefix_length
        chunk_size = max(1, get_max_batch_tokens(device) // (length - cached_length))
        chunks = (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))
        return torch.cat(
            [compute_last_logits(inputs_embeds[rows, cached_length:], rows, cached_length) for rows in chunks]
        )

    def decode_step(self, token_ids: Tensor, parent_beams: Tensor | None = None) -> Tensor:
        """Append token_ids [rows, beams] to `parent_beams`. Returns logits [rows, beams, vocab_size]."""
        (row_count, beam_count), first_slot = token_ids.shape, self._next_slot
        self._next_slot += beam_count
        if self._next_slot > self._ancestor_mask.shape[2]:
            self._reserve_slots(self._next_slot)
        if parent_beams is not None:
            self._ancestor_mask = self._ancestor_mask.expand(row_count, -1, -1).take_along_dim(
                parent_beams[..., None], 1
            )
        self._ancestor_mask[:, :, first_slot : self._next_slot].diagonal(0, 1, 2).fill_(True)
        slots = torch.arange(first_slot, self._next_slot, device=token_ids.device)
        position_ids = torch.full_like(slots, self._position)[None]
        self._position += 1
        return self.run_step(token_ids, slots, position_ids, self._ancestor_mask)[0].view(row_count, beam_count, -1)

    def drop_finished_rows(self, active_indices: list[int]) -> Tensor | None:
        """Keep only `active_indices` and return them as a tensor, or keep every row and return None."""
        if self._uses_graphs or len(active_indices) > MAX_ACTIVE_FRACTION * self.cache.row_count:
            return None
        row_indices = torch.tensor(active_indices, device=self._ancestor_mask.device)
        self.cache.select_rows(row_indices)
        if len(self._ancestor_mask) > 1:
            self._ancestor_mask = self._ancestor_mask[row_indices]
        return row_indices

    def _reserve_slots(self, slot_count: int) -> None:
        if self._uses_graphs:
            slot_count = max(slot_count, min(slot_count + SLOTS_PER_GRAPH, self._max_slots))
        slot_count = round_up(slot_count, LENGTH_MULTIPLE)
        self.cache.capacity = max(self.cache.capacity, slot_count)
        self._ancestor_mask = F.pad(self._ancestor_mask, (0, slot_count - self._ancestor_mask.shape[2]))
        run_step = partial(_run_step, self.runner, self.cache)
        self.run_step = CUDAGraphRunner(run_step) if self._uses_graphs else run_step


def _run_step(
    runner: LMRunner, cache: KVCache, token_ids: Tensor, slots: Tensor, position_ids: Tensor, mask: Tensor
) -> list[Tensor]:
    cache.begin_pass(slice(None), slots, mask)
    logit_indices = torch.arange(token_ids.numel(), device=token_ids.device)
    return [runner.run(LMInputs(runner.embed_tokens(token_ids), logit_indices, position_ids, cache)).logits]
