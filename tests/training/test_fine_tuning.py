import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.reference import (
    assert_optimized_equals_reference,
    create_mixed_conversations,
    describe_lm_state,
    load_model,
    read_metrics,
)
from vlm_encoder import InputError, Sample, VisionEncoder, train
from vlm_encoder.language.loading import import_bitsandbytes, load_lm
from vlm_encoder.storage import cache_directory
from vlm_encoder.storage.model_source import ModelSource


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("towers", ["encoder", "lm", "both"])
def test_only_the_selected_towers_train(method, towers, trained, images, tmp_path):
    conversations = create_mixed_conversations(images)
    vlm = load_model(trained)
    initial = {id(parameter): parameter.clone() for parameter in vlm.parameters()}
    options = {method: towers, "steps": 3, "lr": 1e-2, "cache": tmp_path / "cache"}
    train(vlm, list(map(Sample, conversations)), tmp_path / "run", gradient_checkpointing=True, **options)
    for tower in ("encoder", "lm"):
        is_selected = towers in (tower, "both")
        parameters = dict(getattr(vlm, tower).named_parameters())
        changed = [not torch.equal(p, initial[id(p)]) for p in parameters.values() if id(p) in initial]
        assert all(changed) if is_selected and method == "full" else not any(changed)
        updates = [bool(parameter.any()) for name, parameter in parameters.items() if "lora_B" in name]
        assert (updates and all(updates)) if is_selected and method == "lora" else not updates
    assert (cache_directory.get_cache_size(tmp_path / "cache") > 0) == (towers == "lm")
    assert load_model(tmp_path / "run")(conversations).loss.item() == pytest.approx(
        vlm(conversations).loss.item(), rel=1e-5
    )

    train(load_model(trained), list(map(Sample, conversations)), tmp_path / "unrecomputed", **options)
    norms = [[record["gradient_norm"] for record in read_metrics(tmp_path / name)] for name in ("run", "unrecomputed")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_target_that_matches_nothing_is_an_error(vlm, pairs, tmp_path):
    with pytest.raises(InputError, match=r"'qkv' matches nothing in the lm; it has .*q_proj"):
        train(vlm, pairs, tmp_path / "run", lora="lm", lm_targets=["q_proj", "qkv"])


def test_lora_loads_in_peft_continues_and_merges(vlm, bases, pairs, images, tmp_path):
    conversations = create_mixed_conversations(images)
    train(vlm, pairs, tmp_path / "a", steps=4, lora="both", lora_rank=4, lm_targets=["q_proj", "v_proj"], lr=1e-2)
    assert_optimized_equals_reference(vlm, conversations)
    peft_model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(bases[1]), tmp_path / "a/weights-1/lm_adapter"
    )
    ids = torch.arange(9)[None]
    assert torch.allclose(peft_model(ids).logits, vlm.lm(ids).logits, atol=1e-5)

    loaded = load_model(tmp_path / "a")
    with pytest.raises(InputError, match="already has a LoRA"):
        train(loaded, pairs, tmp_path / "b", lora="lm", lora_rank=8)
    train(loaded, pairs, tmp_path / "b", steps=1, lora="lm", lm_targets=["v_proj", "q_proj"], lr=1e-9)
    loaded.merge_lora()
    loaded.save_pretrained(tmp_path / "merged")
    merged = load_model(tmp_path / "merged")
    assert not merged.adapters
    assert merged(conversations).loss.item() == pytest.approx(vlm(conversations).loss.item(), rel=1e-4)


def test_lora_methods_take_strings_and_reject_unknown_towers(vlm, pairs, tmp_path):
    vlm.add_lora("encoder", targets="qkv")
    train(vlm, pairs, tmp_path / "run", steps=2, lora="lm", lm_targets="q_proj,v_proj", lr=1e-2)
    assert vlm.adapters["encoder"].has_targets(["qkv"]) and vlm.adapters["lm"].has_targets(["q_proj", "v_proj"])
    expected = vlm.lm(torch.arange(9)[None]).logits
    vlm.merge_lora("lm")
    assert list(vlm.adapters) == ["encoder"] and not any("lora" in name for name in vlm.lm.state_dict())
    torch.testing.assert_close(vlm.lm(torch.arange(9)[None]).logits, expected, atol=1e-4, rtol=1e-4)
    for name in ("lm", "decoder"):
        with pytest.raises(InputError, match=f"'{name}' has no LoRA"):
            vlm.merge_lora(name)


def test_loading_a_lora_model_leaves_the_callers_bases_unchanged(vlm, bases, pairs, images, tmp_path):
    train(vlm, pairs, tmp_path / "run", steps=3, lora="both", lr=1e-2)
    lm, encoder = (
        AutoModelForCausalLM.from_pretrained(bases[1]),
        VisionEncoder.from_pretrained(bases[0], -2, "float32", "cpu"),
    )
    expected, conversations = (describe_lm_state(lm), encoder.compute_hash()), create_mixed_conversations(images)
    loaded = load_model(tmp_path / "run", lm=lm, encoder=encoder)
    assert loaded(conversations).loss.item() == pytest.approx(vlm(conversations).loss.item(), rel=1e-5)
    assert loaded.lm.lm_head.weight.data_ptr() == lm.lm_head.weight.data_ptr()
    train(loaded, pairs, tmp_path / "full", steps=1, full="both")
    assert (describe_lm_state(lm), encoder.compute_hash()) == expected


def test_4_bit_layers_never_use_the_inference_only_cpu_kernel(bases, monkeypatch):
    import_bitsandbytes()
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    lm = load_lm(ModelSource(str(bases[1])), torch.float32, torch.device("cpu"), four_bit=True)
    layers = [module for module in lm.modules() if type(module).__name__ == "Linear4bit"]
    assert type(layers[0])(8, 8).support_avx512bf16_for_cpu
    assert not any(layer.support_avx512bf16_for_cpu for layer in layers)


def test_lora_on_gpt2_with_no_source(create_vlm, pairs, images, tmp_path):
    vlm = create_vlm(lm=tiny.create_lm("gpt2"))
    train(vlm, pairs, tmp_path / "a", steps=3, lora="lm", lr=1e-2)
    assert load_model(tmp_path / "a").caption(images[:2], 6) == vlm.caption(images[:2], 6)


def test_4_bit_base(create_vlm, pairs, images, tmp_path):
    tiny.create_lm(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "lm")
    tiny.create_tokenizer().save_pretrained(tmp_path / "lm")
    vlm = create_vlm(lm=tmp_path / "lm", four_bit=True)
    train(vlm, pairs, tmp_path / "a", steps=6, batch_size=32, lora="lm", lr=1e-2)
    metrics = read_metrics(tmp_path / "a")
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    conversations = create_mixed_conversations(images)
    loss = vlm(conversations).loss.item()
    assert load_model(tmp_path / "a", four_bit=True)(conversations).loss.item() == pytest.approx(loss, rel=1e-2)
    assert load_model(tmp_path / "a")(conversations).loss.item() == pytest.approx(loss, rel=0.1)
    quantized, dequantized = (create_vlm(lm=tmp_path / "lm", four_bit=True) for _ in range(2))
    dequantized.lm.dequantize()
    gradients = [
        torch.autograd.grad(m(conversations).loss, m.connector.output.weight)[0] for m in (quantized, dequantized)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-4)


def test_lora_and_4_bits_fetch_no_code(run_python, bases):
    pytest.importorskip("kernels")
    script = f"""
import kernels
from vlm_encoder import VisionLanguageModel
kernels.get_kernel = lambda name, **_: print("fetched", name)
VisionLanguageModel.from_parts(*{list(map(str, bases))}).add_lora("lm")
import bitsandbytes, kernels as reimported
print(reimported is kernels)
"""
    assert run_python("-c", script).split() == ["True"]
