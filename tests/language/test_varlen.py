"""The GPU's attention layouts and precomputed gradients, on a CPU with a reference FlashAttention."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F

from tests import tiny
from tests.reference import assert_optimized_equals_reference, create_mixed_conversations
from vlm_encoder.language.attention_layout import PackedSequence, create_lm_inputs
from vlm_encoder.language.capabilities import probe_capabilities, probe_varlen
from vlm_encoder.language.graph_loss import CUDAGraphLoss
from vlm_encoder.language.runner import LMRunner
from vlm_encoder.processing.packing import pack_samples
from vlm_encoder.processing.tokenized import TokenizedSample

FLASH_ATTENTION = "vlm_encoder.ops.varlen_attention.run_flash_attention"


def run_reference_flash_attention(query, key, value, metadata, scale):
    assert (metadata.cu_seqlens_q[-1], metadata.cu_seqlens_k[-1]) == (len(query), len(key))
    outputs = []
    for query_span, key_span in zip(pairwise(metadata.cu_seqlens_q), pairwise(metadata.cu_seqlens_k), strict=True):
        operands = (query, query_span), (key, key_span), (value, key_span)
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in operands)
        assert q.shape[1] <= k.shape[1] <= metadata.max_seqlen
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        if q.numel():
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize("uses_lora", [False, True])
@pytest.mark.parametrize("layout", ["varlen", "bucketed_varlen"])
def test_varlen_loss_and_gradient_equal_reference(layout, uses_lora, vlm, images, monkeypatch):
    if uses_lora:
        vlm.add_lora("lm")
    tiny.perturb_parameters(vlm.lm)
    calls = []
    monkeypatch.setattr("vlm_encoder.language.forward.ForwardPass._select_layout", lambda *_: layout)
    monkeypatch.setattr(FLASH_ATTENTION, lambda *args: calls.append(args[3]) or run_reference_flash_attention(*args))
    vlm.graph_loss = CUDAGraphLoss(vlm.runner, probe_capabilities(vlm.runner).logit_transform, torch.float32, 10**4)
    assert_optimized_equals_reference(vlm, create_mixed_conversations(images))
    assert (len(calls[0].key_indices) % 64 == 0) == (layout == "bucketed_varlen")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_probe_rejects_a_kernel_with_uninitialized_padding_gradients(mode, monkeypatch):
    def run_faulty_kernel(query, key, *arguments):
        if key.requires_grad:
            key.register_hook(lambda gradient: gradient.where(gradient != 0, 10.0))
        return run_reference_flash_attention(query, key, *arguments)

    runner = LMRunner(tiny.perturb_parameters(tiny.create_lm()).requires_grad_(False))
    for kernel in (run_reference_flash_attention, run_faulty_kernel):
        monkeypatch.setattr(FLASH_ATTENTION, kernel)
        with mode():
            assert probe_varlen(runner) == (kernel is run_reference_flash_attention)


def test_bucketed_caption_batches_have_few_shapes():
    lengths, shapes = torch.randint(8, 17, (200, 20), generator=torch.Generator().manual_seed(0)), set()
    for row in lengths.tolist():
        captions = [[1] * 30 + [100 + index // 5] * 49 + [index] * length for index, length in enumerate(row)]
        batch = pack_samples([TokenizedSample(ids, [token_id < 100 for token_id in ids]) for ids in captions])
        embeds, packed = batch["input_ids"][..., None], PackedSequence.pop_from(batch)
        inputs = create_lm_inputs(embeds, batch["logit_indices"], packed, "bucketed_varlen")
        tensors = (
            inputs.inputs_embeds,
            inputs.logit_indices,
            inputs.attention.key_indices,
            inputs.attention.cu_seqlens_k,
        )
        shapes.add(tuple(tensor.shape for tensor in tensors))
    assert len(shapes) <= 4
