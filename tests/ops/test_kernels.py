"""Each optimized kernel against the torch computation that it replaces."""

import threading

import pytest
import torch
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

from tests import tiny
from tests.reference import compute_relative_error
from vlm_encoder import InputError, VisionEncoder, extract
from vlm_encoder.ops import attention, fused
from vlm_encoder.ops.cross_entropy import compute_chunked_cross_entropy
from vlm_encoder.ops.int8 import Int8Linear, get_max_quantized_weight
from vlm_encoder.ops.linear import ThreadPartitionedLinear, supports_onednn
from vlm_encoder.ops.patching import patch_forwards
from vlm_encoder.ops.rms_norm import iter_rms_norm_patches

requires_int8 = pytest.mark.skipif(get_max_quantized_weight() is None, reason="this torch has no int8 matmul")


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("attend", "dtype", "tolerance"),
    [
        (attention.compute_chunked_attention, torch.float32, 1e-5),
        (attention.compute_attention, torch.float32, 1e-5),
        (attention.compute_attention, torch.bfloat16, 0.02),
    ],
)
@pytest.mark.parametrize(("length", "num_key_heads"), [(1, 2), (9, 2), (9, 6)])
def test_attention_equals_sdpa(attend, dtype, tolerance, length, num_key_heads, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_PER_THREAD", 100)
    shapes = (6, length), (num_key_heads, 12), (num_key_heads, 12)
    operands = [torch.randn(3, *shape, 8).requires_grad_() for shape in shapes]
    mask = (torch.rand(3, 1, length, 12) < 0.6).index_fill(3, torch.tensor(0), True)
    expected = F.scaled_dot_product_attention(*operands, mask, enable_gqa=True)
    with torch.profiler.profile() as profile:
        actual = attend(*(x.to(dtype) for x in operands), mask)
    chunk_count = sum(event.name == "aten::baddbmm" for event in profile.events())
    assert chunk_count == 0 if (attend, dtype) == (attention.compute_attention, torch.float32) else chunk_count > 1
    assert compute_relative_error(actual, expected) < tolerance
    gradients = (torch.autograd.grad(output.square().sum(), operands) for output in (actual, expected))
    assert max(map(compute_relative_error, *gradients, strict=True)) < 1.5 * tolerance


def test_cudnn_flag_is_restored_after_overlapping_threads():
    entered, may_exit, device = threading.Event(), threading.Event(), torch.device("cuda")

    def hold_flag():
        with attention.disable_cudnn_sdpa(device):
            entered.set()
            may_exit.wait(30)

    with attention.disable_cudnn_sdpa(device):
        (thread := threading.Thread(target=hold_flag)).start()
        assert entered.wait(30)
    is_enabled_during_overlap = torch.backends.cuda.cudnn_sdp_enabled()
    may_exit.set()
    thread.join()
    assert (is_enabled_during_overlap, torch.backends.cuda.cudnn_sdp_enabled()) == (False, True)


def test_fused_rope_patches_one_instance_only(monkeypatch):
    calls, original = [], modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(fused, "supports_triton", lambda device: True)
    monkeypatch.setattr(fused, "_is_llama_mlp", lambda layer: False)
    monkeypatch.setattr(
        fused._RopeFunction, "apply", lambda x, cos, sin: calls.append(1) or original(x, x, cos, sin)[0]
    )
    patched, other, input_ids = tiny.create_lm(), tiny.create_lm(), torch.arange(9)[None]
    with patch_forwards(fused.iter_triton_patches(patched)):
        expected = other(input_ids).logits
        assert (calls, modeling_llama.apply_rotary_pos_emb) == ([], original)
        assert torch.equal(patched(input_ids).logits, expected)
    assert len(calls) == 2 * patched.config.num_hidden_layers


@pytest.mark.parametrize("thread_count", [1, 2, 6])
@pytest.mark.parametrize(("row_count", "output_size"), [(1, 12), (1, 7), (3, 12)])
def test_thread_partitioned_linear(thread_count, row_count, output_size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    x, weight, bias = torch.randn(1, row_count, 5), torch.randn(output_size, 5), torch.randn(output_size)
    for strided_weight in (weight, weight.T.contiguous().T):
        actual = ThreadPartitionedLinear(strided_weight, bias, torch.float32)(x)
        torch.testing.assert_close(actual, F.linear(x, weight, bias))


def test_bfloat16_loss_keeps_the_gradient_of_confident_labels():
    labels = torch.arange(20)
    logits = (torch.randn(20, 300) + 13 * F.one_hot(labels, 300)).bfloat16().requires_grad_()
    actual = compute_chunked_cross_entropy(logits, labels, lambda x: x * 1, 300)
    expected = F.cross_entropy(logits.float(), labels, reduction="sum")
    assert compute_relative_error(actual, expected) < 0.01
    assert compute_relative_error(*(torch.autograd.grad(loss, logits)[0] for loss in (actual, expected))) < 0.02


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_patched_rms_norm(model_type, dtype, tolerance):
    norm = tiny.perturb_parameters(tiny.create_lm(model_type)).to(dtype).requires_grad_(False).model.norm
    x, grad_output = (
        (torch.randn(2, 5, len(norm.weight), dtype=dtype) + 1).requires_grad_(),
        torch.randn(len(norm.weight)),
    )
    with patch_forwards(iter_rms_norm_patches(norm)):
        assert "forward" in vars(norm)
        actual = norm(x)
    assert "forward" not in vars(norm)
    assert compute_relative_error(actual, norm(x)) < tolerance
    gradients = (torch.autograd.grad((output * grad_output).sum(), x)[0] for output in (actual, norm(x)))
    assert compute_relative_error(*gradients) < tolerance


def test_layer_norm_named_rms_norm_is_not_patched():
    norm = type("CenteredRMSNorm", (torch.nn.LayerNorm,), {})(8).requires_grad_(False)
    assert not list(iter_rms_norm_patches(norm))


@requires_int8
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("input_size", [96, 50])
def test_int8_linear_handles_outliers_and_keeps_rows_independent(dtype, input_size):
    if not supports_onednn(dtype):
        pytest.skip(f"this CPU has no oneDNN matmul in {dtype}")
    weight, bias, x = torch.randn(40, input_size), torch.randn(40), torch.randn(2, 7, input_size)
    x[0, 0] *= 1000
    x[0, 1] = 0
    linear = Int8Linear(weight, bias, dtype)
    actual, expected = linear(x, "gelu"), F.gelu(F.linear(x, weight, bias))
    assert max(map(compute_relative_error, actual.flatten(0, 1), expected.flatten(0, 1), strict=True)) < 0.04
    assert torch.equal(linear(x[1], "gelu"), actual[1])


@requires_int8
def test_int8_approximates_float32_and_is_stored_separately(bases, images, tmp_path):
    exact, quantized = (VisionEncoder.from_pretrained(bases[0], -1, name, "cpu") for name in ("float32", "int8"))
    assert 1e-4 < compute_relative_error(quantized.encode(images).patches, exact.encode(images).patches) < 0.05
    extract(quantized, images[:2], tmp_path / "tokens")
    quantized.precision = "auto"
    with pytest.raises(InputError, match="precision"):
        extract(quantized, images, tmp_path / "tokens")
