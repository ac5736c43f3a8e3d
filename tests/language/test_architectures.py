"""One contract for every LM architecture."""

import random

import pytest
import torch
import transformers

from tests import tiny
from tests.reference import (
    assert_optimized_equals_reference,
    compute_reference_loss,
    create_conversation,
    create_mixed_conversations,
)
from vlm_encoder import InputError
from vlm_encoder.language.capabilities import probe_capabilities

DEFAULT_HEADS = dict(num_key_value_heads=None, head_dim=None)
# name: model type, config fields, and whether short conversations are packed
ARCHITECTURES = {
    "llama": ("llama", {}, True),
    "mistral, sliding window": ("mistral", dict(sliding_window=24), True),
    "mixtral": ("mixtral", dict(num_local_experts=3), True),
    "qwen2": ("qwen2", {}, True),
    "qwen3": ("qwen3", {}, True),
    "gemma2, softcap": (
        "gemma2",
        dict(final_logit_softcapping=2.0, attn_logit_softcapping=1.0, attn_implementation="eager"),
        True,
    ),
    "gemma3, sliding window": ("gemma3_text", dict(sliding_window=24), True),
    "phi, head bias": ("phi", dict(head_dim=None), True),
    "phi3": ("phi3", {}, True),
    "gpt2": ("gpt2", DEFAULT_HEADS, True),
    "gpt_neox": ("gpt_neox", DEFAULT_HEADS, True),
    "opt": ("opt", DEFAULT_HEADS | dict(ffn_dim=64, word_embed_proj_dim=32), True),
    "cohere, scaled": ("cohere", dict(logit_scale=0.3), True),
    "granite, scaled": ("granite", dict(logits_scaling=3.0, embedding_multiplier=4.0), True),
    "bloom, alibi": ("bloom", DEFAULT_HEADS | dict(intermediate_size=None), False),
    "mamba, state space": ("mamba", DEFAULT_HEADS | dict(state_size=4), False),
    "lfm2, convolutions": ("lfm2", dict(layer_types=["conv", "full_attention"]), False),
}


def create_frozen_lm(name):
    model_type, config_fields, _ = ARCHITECTURES[name]
    return tiny.perturb_parameters(tiny.create_lm(model_type, **config_fields)).requires_grad_(False)


def generate_with_bare_lm(vlm, messages, max_new_tokens):
    options = dict(max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=vlm.prompter.stop_ids)
    return vlm.tokenizer.decode(vlm.lm.generate(**vlm.embed(messages), **options)[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_gradient_and_generation_equal_reference(name, create_vlm, images):
    vlm = create_vlm(lm=create_frozen_lm(name))
    short_conversations = [create_conversation([images[0], "?"], text) for text in ("A star", "red")]
    assert ("key_indices" in vlm.create_collator()(short_conversations)) == ARCHITECTURES[name][2]
    assert probe_capabilities(vlm.runner).logit_transform is not None
    conversations = create_mixed_conversations(images)
    assert_optimized_equals_reference(vlm, conversations)  # longer than the sliding windows
    assert_optimized_equals_reference(vlm, short_conversations)
    torch.testing.assert_close(vlm(**vlm.processor(conversations)).loss, compute_reference_loss(vlm, conversations))
    assert generate_with_bare_lm(vlm, conversations[4][:3], 6) == vlm.chat(conversations[4][:3], max_new_tokens=6)
    for max_new_tokens in (2, 20):  # within the sliding windows and past them
        expected = [vlm.caption(image, max_new_tokens, prompt="?")[0] for image in images[:3]]
        assert vlm.caption(images[:3], max_new_tokens, prompt="?") == expected


def test_random_packed_batches_equal_separate_rows(vlm, images):
    rng = random.Random(0)

    def create_text():
        return " ".join(rng.choices(["A", "red", "star"], k=rng.choice([1, 2, 3, 40])))

    def create_exchange():
        return create_conversation([*rng.choices(images[:2], k=rng.randint(0, 2)), create_text()], create_text())

    for _ in range(8):
        exchange_counts = [rng.randint(1, 2) for _ in range(rng.randint(1, 7))]
        conversations = [[message for _ in range(count) for message in create_exchange()] for count in exchange_counts]
        assert_optimized_equals_reference(vlm, conversations)


def test_shared_prefix_runs_once(vlm, images):
    lengths = []
    vlm.create_collator()  # probes the LM
    vlm.lm.model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[:2].numel()))
    for caption_count in (1, 5):
        vlm([create_conversation([images[0]], f"{index}") for index in range(caption_count)])
    assert lengths[1] <= lengths[0] + 16


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_prepacked_linears_and_chunked_loss_equal_reference(name, create_vlm, images, monkeypatch):
    monkeypatch.setattr("vlm_encoder.ops.linear.get_max_float32_rows", lambda: 10**6)
    monkeypatch.setattr("vlm_encoder.ops.cross_entropy.MAX_CHUNK_LOGITS", {"cpu": 7 * tiny.VOCAB_SIZE})
    vlm = create_vlm(lm=create_frozen_lm(name))
    with vlm.fast():
        assert "forward" in vars(vlm.lm.lm_head)
    assert_optimized_equals_reference(vlm, create_mixed_conversations(images))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_enabled_on_the_lm_stays_packed(use_reentrant, create_vlm, images):
    vlm, conversations, lengths = create_vlm(), create_mixed_conversations(images), []
    (expected,) = torch.autograd.grad(compute_reference_loss(vlm, conversations), vlm.connector.output.weight)
    vlm.lm.train().activation_checkpointing_enable({"use_reentrant": use_reentrant})
    loss = vlm(conversations).loss
    vlm.lm.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda _, inputs: lengths.append(len(inputs[0])))
    loss.backward()
    assert lengths == [1]  # the backward pass recomputed one packed row
    torch.testing.assert_close(vlm.connector.output.weight.grad, expected)


def test_position_limit_is_enforced(create_vlm, images):
    vlm = create_vlm(lm=tiny.create_lm("gpt2", **DEFAULT_HEADS, max_position_embeddings=32))
    assert len(vlm.tokenizer.encode(vlm.caption(images[0], max_new_tokens=500)[0])) < 100
    for call in (vlm, vlm.processor):
        with pytest.raises(InputError, match="32 positions"):
            call(create_conversation([images[0]], "red " * 40))
    with pytest.raises(InputError, match="32 positions"):
        vlm.chat(create_conversation(["red " * 40]))


def test_unsupported_lm_is_rejected_with_the_reason(create_vlm):
    class InputIdsOnlyLM(transformers.LlamaForCausalLM):
        def forward(self, input_ids, use_cache=None):
            return super().forward(input_ids)

    cases = {
        "inputs_embeds": InputIdsOnlyLM(tiny.create_lm().config),
        "not causal": transformers.BertForMaskedLM(transformers.BertConfig(**tiny.DECODER)),
        "not a decoder-only": transformers.T5ForConditionalGeneration(
            transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=400)
        ),
    }
    for reason, lm in cases.items():
        with pytest.raises(InputError, match=reason):
            create_vlm(lm=lm)
