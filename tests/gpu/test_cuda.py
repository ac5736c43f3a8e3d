"""The paths that only a CUDA device takes, each against the reference. Run them with `pytest -m gpu`."""

import pytest
import torch
from torch.nn import functional as F

from tests import tiny
from tests.language.test_architectures import ARCHITECTURES, create_frozen_lm, generate_with_bare_lm
from tests.reference import (
    assert_optimized_equals_reference,
    assert_search_equals_generate,
    compute_relative_error,
    create_conversation,
    create_mixed_conversations,
    read_metrics,
)
from vlm_encoder import VisionEncoder, ViTConfig, train
from vlm_encoder.language.capabilities import probe_capabilities, supports_varlen
from vlm_encoder.language.graph_loss import CUDAGraphLoss
from vlm_encoder.ops.cuda_graphs import CUDAGraphRunner
from vlm_encoder.ops.fused import iter_triton_patches, supports_triton
from vlm_encoder.ops.patching import patch_forwards

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


@pytest.fixture
def create_flash_vlm(create_vlm):
    """FlashAttention needs a head size that is a multiple of 8."""

    def create_model(**options):
        lm = tiny.perturb_parameters(tiny.create_lm(head_dim=16)).requires_grad_(False).to("cuda", torch.bfloat16)
        return create_vlm(lm=lm, precision="bfloat16", **options)

    return create_model


def has_captured(graph_runner):
    return any(graph_runner.graphs.values())


def test_function_is_captured_unless_it_synchronizes():
    asynchronous, synchronous = CUDAGraphRunner(lambda x: [2 * x]), CUDAGraphRunner(lambda x: [x.sum().item() * x])
    inputs = [torch.full((3,), value, device="cuda") for value in (1.0, 2.0, 3.0, 4.0)]
    assert [output[0].item() for output in [asynchronous(x)[0] for x in inputs]] == [2, 4, 6, 8]
    assert [synchronous(x)[0][0].item() for x in inputs] == [3, 12, 27, 48]
    assert has_captured(asynchronous) and not has_captured(synchronous)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_captured_search_equals_generate(num_beams, monkeypatch):
    lm = tiny.perturb_parameters(tiny.create_lm()).cuda()
    assert has_captured(assert_search_equals_generate(lm, num_beams).run_step)
    monkeypatch.setattr("vlm_encoder.generation.decoder.SLOTS_PER_GRAPH", 5)
    assert_search_equals_generate(lm, num_beams)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_equals_reference(name, create_vlm, images):
    vlm = create_vlm(lm=create_frozen_lm(name).cuda())
    conversations = [create_conversation([images[0], "?"], text) for text in ("A star", "red")]
    assert_optimized_equals_reference(vlm, conversations, 2e-3)
    messages = conversations[0][:1]
    expected = generate_with_bare_lm(vlm, messages, 4)
    assert vlm.chat(messages, 4) == vlm.conversation().send(messages[0]["content"], 4) == expected
    vlm.precision = "float16"
    assert_optimized_equals_reference(vlm, conversations, 0.05)


@pytest.mark.parametrize("position_row_count", [1, 3])
def test_fused_rope_and_swiglu(position_row_count):
    lm = tiny.perturb_parameters(tiny.create_lm()).cuda()
    embeds = torch.randn(3, 7, lm.config.hidden_size, device="cuda", requires_grad=True)
    position_ids = torch.randint(50, (position_row_count, 1), device="cuda") + torch.arange(7, device="cuda")
    expected = lm(inputs_embeds=embeds, position_ids=position_ids).logits
    with patch_forwards(iter_triton_patches(lm)), torch.profiler.profile() as profile:
        actual = lm(inputs_embeds=embeds, position_ids=position_ids).logits
    assert {"_RopeFunction", "_SwigluFunction"} <= {event.key for event in profile.key_averages()}
    assert compute_relative_error(actual, expected) < 1e-4
    assert (
        compute_relative_error(*(torch.autograd.grad(x.square().sum(), embeds)[0] for x in (actual, expected))) < 1e-4
    )


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "swiglu"])
def test_fused_vit(activation):
    config = ViTConfig(48, 2, 2, 64, 8, 32, activation, layer_scale=activation == "swiglu")
    encoder = tiny.perturb_parameters(VisionEncoder.from_config(config, precision="float32", device="cpu"))
    pixel_values = torch.randn(3, 3, 32, 32)
    expected = encoder(pixel_values).patches
    encoder.cuda().precision = "bfloat16"
    assert supports_triton(encoder.device)
    with torch.no_grad():
        actual = encoder(pixel_values).patches.cpu()
    assert F.cosine_similarity(actual, expected, -1).min() > 0.999


@pytest.mark.parametrize("uses_lora", [False, True])
def test_graph_loss_follows_inputs_and_weights(uses_lora, create_flash_vlm, images):
    vlm = create_flash_vlm()
    if uses_lora:
        vlm.add_lora("lm")
    assert supports_varlen(vlm.runner)
    vlm.graph_loss = CUDAGraphLoss(vlm.runner, probe_capabilities(vlm.runner).logit_transform, torch.bfloat16, 10**4)
    for start in range(4):
        for parameter in vlm.graph_loss.trainable_parameters:
            parameter.data.normal_(0, 0.1)
        nan_blocks = [torch.full((1 << size,), torch.nan, device="cuda") for size in range(8, 18) for _ in range(20)]
        del nan_blocks  # a kernel that leaves its output uninitialized now returns NaN
        assert_optimized_equals_reference(vlm, create_mixed_conversations(images[start:]), 0.1)
    assert has_captured(vlm.graph_loss.graph_runner)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_training_replays_graphs_and_matches_reference(num_workers, create_flash_vlm, pairs, tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr("vlm_encoder.training.run.generate_examples", lambda *_: [])
    options = dict(steps=12, lora="both", lr=1e-2, num_workers=num_workers)
    train(create_flash_vlm(optimizations=False), pairs, tmp_path / "reference", **options)
    assert not replays
    train(create_flash_vlm(), pairs, tmp_path / "run", **options)
    assert len(replays) > 6
    actual, expected = ([record["loss"] for record in read_metrics(tmp_path / name)] for name in ("run", "reference"))
    assert actual == pytest.approx(expected, rel=0.02)
    assert expected[-1] < 0.95 * expected[0]


def test_model_works_after_moving_between_devices(create_flash_vlm, images):
    vlm, conversations = create_flash_vlm(), create_mixed_conversations(images)
    batch, expected = vlm.create_collator()(conversations), vlm(conversations).loss.item()
    for device in ("cpu", "cuda"):
        vlm.to(device)
        assert supports_varlen(vlm.runner) == (device == "cuda")
        assert vlm(**{name: tensor.to(device) for name, tensor in batch.items()}).loss.item() == pytest.approx(
            expected, rel=0.02
        )
        assert vlm(**vlm.processor(conversations)).loss.item() == pytest.approx(expected, rel=0.02)
        assert len(vlm.caption(images[:2], 3)) == 2
        assert vlm.score_candidates(conversations[0][:1], ["red", "A star."]).isfinite().all()
