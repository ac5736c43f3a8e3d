"""Patches of the LM are temporary, confined to one instance and safe under threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import tiny
from tests.reference import compute_flat_gradient, create_mixed_conversations, describe_lm_state
from vlm_encoder import train


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_callers_lm_and_tokenizer_are_unchanged(dtype, create_vlm, pairs, images, tmp_path):
    lm, tokenizer = tiny.create_lm().to(dtype).train(), tiny.create_tokenizer(template=None)
    lm.model.norm.requires_grad_(False)

    def describe_state():
        return describe_lm_state(lm), len(tokenizer), tokenizer.chat_template

    expected = describe_state()
    vlm = create_vlm(lm=lm, tokenizer=tokenizer)
    train(vlm, pairs, tmp_path / "run", steps=2, gradient_checkpointing=True)
    vlm.caption(images[:2], max_new_tokens=2)
    assert describe_state() == expected

    with lm.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train(vlm, pairs, tmp_path / "failing", steps=2, gradient_checkpointing=True)
    assert describe_state() == expected


@pytest.mark.usefixtures("frequent_thread_switches")
def test_concurrent_calls_equal_sequential_calls(create_vlm, images):
    first = create_vlm()
    second = create_vlm(first.encoder, first.lm, seed=1)
    conversations = create_mixed_conversations(images)

    def compute_gradient():
        with first.fast():
            return compute_flat_gradient(first, first(conversations).loss)

    tasks = [
        lambda: first.caption(images[:3], 6),
        lambda: first.caption(images[3], 6),
        lambda: second.caption(images[:2], 4, num_beams=2),
        lambda: second.conversation().send(conversations[0][0]["content"], 6),
    ]
    expected, expected_gradient, lm_state = [task() for task in tasks], compute_gradient(), describe_lm_state(first.lm)
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(task) for task in [compute_gradient, *tasks] * 4]
        results = [future.result(timeout=120) for future in futures]
    for start in range(0, len(results), len(tasks) + 1):
        torch.testing.assert_close(results[start], expected_gradient)
        assert results[start + 1 : start + 1 + len(tasks)] == expected
    assert describe_lm_state(first.lm) == lm_state


def test_fast_block_does_not_block_other_threads(vlm, images):
    expected = vlm.caption(images[:2], 4)
    with ThreadPoolExecutor(1) as executor, vlm.fast():
        assert executor.submit(vlm.caption, images[:2], 4).result(timeout=60) == expected


def test_optimizations_false_runs_only_reference_code(create_vlm, pairs, images, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_encoder.ops.linear.get_max_float32_rows", lambda: 10**6)
    optimized, conversations = create_vlm(), create_mixed_conversations(images)
    reference = create_vlm(optimized.encoder, optimizations=False)

    def run_all_paths(vlm, directory):
        with torch.profiler.profile() as profile:
            with vlm.fast():
                gradient = compute_flat_gradient(vlm, vlm(conversations).loss)
            captions = vlm.caption(images[:3], 5, num_beams=2)
            loss = train(vlm, pairs, directory, steps=2, warm_start=False, cache=False).loss
        names = {event.name for event in profile.events()}
        return gradient, captions, loss, {name for name in names if "mkldnn::" in name or name.endswith("Function")}

    gradient, captions, loss, kernels = run_all_paths(optimized, tmp_path / "optimized")
    assert {"_RMSNormFunction", "_ChunkedCrossEntropyFunction"} <= kernels
    for name in ("generation.kv_cache.KVCache", "ops.attention.BlockAttentionMetadata"):
        monkeypatch.setattr(f"vlm_encoder.{name}.attend", lambda *_: pytest.fail("packed attention ran"))
    reference_gradient, *reference_results = run_all_paths(reference, tmp_path / "reference")
    torch.testing.assert_close(gradient, reference_gradient)
    assert reference_results == [captions, pytest.approx(loss, rel=1e-4), set()]
