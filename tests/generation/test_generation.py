import shutil

import pytest
import torch
import transformers
from PIL import Image

from tests import tiny
from tests.reference import (
    assert_search_equals_generate,
    create_conversation,
    create_mixed_conversations,
    create_user_message,
    run_reference_forward,
)
from vlm_encoder import InputError, Sample, train


@pytest.fixture
def questions(images):
    return [messages[:-1] for messages in create_mixed_conversations(images)]


@pytest.mark.parametrize("num_beams", [1, 2, 4])
def test_search_equals_generate_as_rows_finish(num_beams, monkeypatch):
    monkeypatch.setattr("vlm_encoder.generation.decoder.get_max_batch_tokens", lambda device: 20)
    assert_search_equals_generate(tiny.perturb_parameters(tiny.create_lm()), num_beams)


def test_configured_repetition_penalty_applies_in_a_batch(vlm, images):
    unpenalized = vlm.caption(images[:2], 12)
    vlm.lm.generation_config.repetition_penalty = 50.0
    assert unpenalized != vlm.caption(images[:2], 12) == [vlm.caption(image, 12)[0] for image in images[:2]]


def test_batched_answers_equal_single_answers(vlm, images, questions):
    answers = vlm.chat(questions, max_new_tokens=8)
    assert answers == [vlm.chat(messages, max_new_tokens=8) for messages in questions]
    assert len(set(answers)) > 3
    assert vlm.caption(images[:5], 8, batch_size=2) == [vlm.caption(image, 8)[0] for image in images[:5]]
    output_ids = vlm.lm.generate(**vlm.embed(questions), max_new_tokens=8, eos_token_id=vlm.prompter.stop_ids)
    assert [text.strip() for text in vlm.tokenizer.batch_decode(output_ids, skip_special_tokens=True)] == answers


@pytest.mark.parametrize("num_beams", [1, 3])
def test_generate_returns_prompts_then_completions(num_beams, create_vlm, questions):
    optimized, reference = create_vlm(), create_vlm(optimizations=False)
    for vlm in (optimized, reference):
        vlm.lm.generation_config.eos_token_id = list(range(0, tiny.VOCAB_SIZE, 9))  # rows finish at different steps
    inputs = optimized.processor(questions, add_generation_prompt=True)
    length, options = inputs.input_ids.shape[1], dict(max_new_tokens=8, num_beams=num_beams)
    output_ids = optimized.generate(**inputs, **options)
    assert torch.equal(output_ids, reference.generate(**inputs, **options))
    assert torch.equal(output_ids[:, :length], inputs.input_ids)
    assert [optimized.generator.decode_text(row) for row in output_ids[:, length:].tolist()] == optimized.chat(
        questions, **options
    )
    assert "Describe the image." in optimized.tokenizer.decode(output_ids[0], skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        dict(max_new_tokens=5, repetition_penalty=3.0),
        dict(max_length=40),
        dict(max_new_tokens=4, num_beams=3, num_return_sequences=2),
        dict(max_new_tokens=4, do_sample=True, top_k=5),
        dict(generation_config=transformers.GenerationConfig(max_new_tokens=4, do_sample=True)),
    ],
    ids=lambda options: ",".join(options),
)
def test_generate_on_text_equals_the_lms_generate(options, vlm):
    inputs = vlm.processor([create_conversation([text]) for text in ("Hi", "A red star?")], add_generation_prompt=True)
    torch.manual_seed(0)
    actual = vlm.generate(**inputs, **options)
    torch.manual_seed(0)
    expected = vlm.lm.generate(
        inputs.input_ids, attention_mask=inputs.attention_mask, eos_token_id=vlm.prompter.stop_ids, **options
    )
    assert torch.equal(actual, expected)


def test_generate_returns_scores_and_rejects_training_batches(vlm, images, questions):
    inputs = vlm.processor(questions, add_generation_prompt=True).to("cpu")
    output = vlm.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(output.logits[0], vlm(**inputs).logits[:, -1], atol=1e-4, rtol=1e-4)
    assert torch.equal(output.sequences[:, :-2], inputs.input_ids)
    with pytest.raises(InputError, match="add_generation_prompt=True"):
        vlm.generate(**vlm.processor(create_mixed_conversations(images)), max_new_tokens=2)
    with pytest.raises(InputError, match="num_return_sequences"):
        vlm.caption(images[0], num_beams=2, num_return_sequences=2)


@pytest.mark.parametrize("optimizations", [True, False])
def test_score_candidates_equals_the_lms_log_probabilities(optimizations, create_vlm, images, monkeypatch):
    monkeypatch.setattr("vlm_encoder.generation.scoring.CANDIDATE_BATCH_SIZE", 3)
    vlm, candidates = create_vlm(optimizations=optimizations), ["star", "A red circle.", "A red", "star", "blue"]
    messages = create_conversation([images[0], "What colour is it?"], "red", [images[1], "And this?"])
    prompt_length = vlm.processor(messages, add_generation_prompt=True).input_ids.shape[1]
    expected = []
    for candidate in candidates:
        output, labels = run_reference_forward(vlm, [*messages, {"role": "assistant", "content": candidate}])
        log_probs = output.logits[0, prompt_length - 1 : -1].log_softmax(-1)
        expected.append(log_probs.gather(1, labels[prompt_length:, None]).sum())
    torch.testing.assert_close(vlm.score_candidates(messages, candidates), torch.stack(expected).detach())
    with pytest.raises(InputError, match="list of strings"):
        vlm.score_candidates(messages, "star")


@pytest.mark.parametrize("optimizations", [True, False])
def test_conversation_streams_and_matches_chat(optimizations, create_vlm, images, tmp_path):
    vlm = create_vlm(optimizations=optimizations)
    train(vlm, [Sample.pair(images[0], "A red circle.")], tmp_path / "run", full="lm", lr=1e-2, steps=40)
    conversation, chunks, lengths = vlm.conversation(), [], []
    first = conversation.send(create_user_message(images[0])["content"], on_text=chunks.append)
    assert first == "".join(chunks) == "A red circle."  # it stops by itself, although the pad token is EOS
    assert len(chunks) > 1
    vlm.lm.model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    second = conversation.send(create_user_message("And", images[1])["content"], max_new_tokens=6)
    prefill_length = lengths[0]
    lengths.clear()
    assert second == vlm.chat(create_conversation([images[0]], first, ["And", images[1]]), max_new_tokens=6)
    assert (prefill_length < lengths[0] - 10) == optimizations


@pytest.mark.parametrize("source_type", ["path", "pil"])
@pytest.mark.parametrize("is_initial", [False, True])
def test_conversation_reads_an_image_again_after_it_changes(source_type, is_initial, vlm, images, tmp_path):
    source = shutil.copy(images[0], tmp_path / "screen.png") if source_type == "path" else Image.open(images[0]).copy()
    conversation = vlm.conversation(create_conversation([source], "A star.") if is_initial else ())
    first = "A star." if is_initial else conversation.send(create_user_message(source)["content"], 8)
    if source_type == "path":
        shutil.copy(images[5], source)
    else:
        source.paste(Image.open(images[5]))
    with pytest.raises(InputError, match="no such file"):
        conversation.send(create_user_message(tmp_path / "missing.png")["content"])
    stale, expected = (
        vlm.chat(create_conversation([images[0]], first, [image]), 8) for image in (images[0], images[5])
    )
    assert conversation.send(create_user_message(source)["content"], 8) == expected != stale


@pytest.mark.parametrize("name", ["batch_size", "max_new_tokens", "num_beams"])
@pytest.mark.parametrize("value", [0, -1, 1.5])
def test_caption_rejects_invalid_counts(name, value, vlm, images):
    with pytest.raises(InputError, match=f"{name} must be an integer of at least 1"):
        vlm.caption(images[:2], **{name: value})
