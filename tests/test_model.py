import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.utils import ModelOutput

from tests.reference import (
    assert_optimized_equals_reference,
    compute_flat_gradient,
    compute_reference_loss,
    compute_relative_error,
    create_conversation,
    create_mixed_conversations,
    create_user_message,
    load_model,
    run_reference_forward,
)
from vlm_encoder import InputError, Sample, train


@pytest.fixture
def conversations(images):
    return create_mixed_conversations(images)


@pytest.mark.parametrize("padding_side", ["right", "left"])
def test_padded_forward_equals_each_conversation_alone(padding_side, vlm, conversations):
    inputs = vlm.processor(conversations)
    assert set(inputs) == {"input_ids", "attention_mask", "pixel_values", "labels"}
    if padding_side == "left":
        order = inputs.attention_mask.argsort(dim=1, stable=True)
        inputs.update({name: inputs[name].gather(1, order) for name in ("input_ids", "attention_mask", "labels")})
    output = vlm(**inputs, output_hidden_states=True, use_cache=False, return_dict=True)
    assert isinstance(output, ModelOutput)
    for row, messages in enumerate(conversations):
        expected, labels = run_reference_forward(vlm, messages, output_hidden_states=True)
        is_token = inputs.attention_mask[row].bool()
        assert torch.equal(inputs.labels[row, is_token], labels)
        actual_states = [states[row, is_token] for states in (output.logits, *output.hidden_states)]
        expected_states = [states[0] for states in (expected.logits, *expected.hidden_states)]
        torch.testing.assert_close(actual_states, expected_states, atol=1e-4, rtol=1e-4)
    expected_loss = compute_reference_loss(vlm, conversations)
    expected_gradient = compute_flat_gradient(vlm, expected_loss)
    for loss in (output.loss, vlm(**inputs, skip_logits=True).loss):
        torch.testing.assert_close((loss, compute_flat_gradient(vlm, loss)), (expected_loss, expected_gradient))


@pytest.mark.parametrize("optimizations", [True, False])
def test_collated_forward_returns_logits_at_the_labels(optimizations, create_vlm, conversations):
    vlm = create_vlm(optimizations=optimizations)
    batch = vlm.create_collator()(conversations)
    assert type(batch) is dict and all(type(value) is torch.Tensor and value.is_cpu for value in batch.values())
    assert len(batch["input_ids"]) == (1 if optimizations else len(conversations))
    assert torch.equal(vlm(**batch).loss, vlm(conversations).loss)
    assert vlm(**batch).logits is None
    with torch.no_grad():
        output, inputs = vlm(**batch, output_hidden_states=True), vlm.processor(conversations)
        expected_logits = vlm(**inputs).logits[:, :-1][inputs.labels[:, 1:] != -100]
    assert torch.equal(batch["labels"][0], inputs.labels[inputs.labels != -100])
    torch.testing.assert_close(output.logits[0], expected_logits, atol=1e-4, rtol=1e-4)
    assert output.hidden_states[-1].shape == (*batch["input_ids"].shape, 48)
    label_count = batch["labels"].numel()
    torch.testing.assert_close(vlm(**batch, num_items_in_batch=4 * label_count).loss, output.loss / 4)


def test_processor_and_collator_pickle_without_weights(create_vlm, conversations):
    vlm = create_vlm(tile_budget=20, prompt="What shape is it?")
    for function in (vlm.processor, vlm.create_collator()):
        content = pickle.dumps(function)
        assert b"torch" not in content
        torch.testing.assert_close(dict(pickle.loads(content)(conversations)), dict(function(conversations)))


def test_forward_does_no_file_or_tokenizer_work(vlm, conversations):
    batch, expected = vlm.create_collator()(conversations), vlm(conversations).loss
    vlm.processor = None
    assert torch.equal(vlm(**batch).loss, expected)


def test_collator_truncates_as_train_does(vlm, images, tmp_path):
    samples = [Sample(create_conversation([images[0]], "A red star. " * 6, [images[1]], "A circle."))]
    batch = vlm.create_collator(max_length=40)(samples)
    assert batch["input_ids"].shape == (1, 39)
    vlm.connector.output.bias.data += 0.1  # a trained connector is not normalized again
    assert vlm(**batch).loss.item() == pytest.approx(train(vlm, samples, tmp_path / "run", max_length=40, steps=1).loss)
    with pytest.raises(InputError, match="no answer that starts within max_length=9"):
        vlm.create_collator(max_length=9)(samples)


def test_extracted_tokens_and_images_mix_in_one_batch(vlm, images):
    def create_batch(first_image):
        return [create_conversation([first_image, "or", images[1]], "A star."), create_conversation([images[2]], "red")]

    mixed, expected = create_batch(vlm.visual_tokens(images[0])[0]), vlm(create_batch(images[0])).loss
    torch.testing.assert_close([vlm(mixed).loss, vlm(**vlm.processor(mixed)).loss], [expected] * 2)


def test_mismatched_inputs_are_rejected(create_vlm, conversations):
    vlm = create_vlm()
    for batch in (vlm.processor(conversations), vlm.create_collator()(conversations)):
        with pytest.raises(InputError, match=r"refers to \d+ visual tokens, and the images give 4"):
            vlm(**{**batch, "pixel_values": batch["pixel_values"][:1]})
    with pytest.raises(InputError, match="cannot take a packed batch"):
        create_vlm(optimizations=False)(**vlm.create_collator()(conversations))


def test_visual_tokens_replace_their_images(vlm, images):
    tokens = vlm.visual_tokens(images[:2])
    assert tokens.shape == (2, 4, 48)
    embeds = vlm.embed([create_user_message("first", images[1], "then", images[0])])["inputs_embeds"][0]
    starts = [int((embeds - image[0]).norm(dim=-1).argmin()) for image in tokens]
    assert starts[1] + 4 < starts[0]
    assert all(torch.allclose(embeds[s : s + 4], image, atol=1e-5) for s, image in zip(starts, tokens, strict=True))


def test_custom_training_loop_lowers_the_loss(vlm, images):
    batch = [Sample.pair(images[0], "A red circle."), Sample.pair(images[1], "A star.")]
    optimizer = torch.optim.AdamW(vlm.connector.parameters(), 1e-2)
    losses = []
    for _ in range(15):
        loss = vlm(batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert not vlm.parts.is_untrained


@pytest.mark.parametrize("connector", ["pooled", "resampler"])
def test_tiles_fit_the_budget(connector, create_vlm, tmp_path):
    vlm = create_vlm(tile_budget=21, connector=connector)
    images = [Image.effect_noise(size, 60) for size in ((20, 20), (64, 30), (500, 400))]
    assert [len(tokens) for tokens in vlm.visual_tokens(images)] == [4, 12, 20]
    samples = [Sample.pair(image, "A star.") for image in images]
    assert_optimized_equals_reference(vlm, [sample.messages for sample in samples])
    train(vlm, samples, tmp_path / "run", steps=2)
    assert torch.equal(load_model(tmp_path / "run").visual_tokens(images)[2], vlm.visual_tokens(images)[2])


def test_deep_copy_is_independent(vlm, images):
    duplicate = copy.deepcopy(vlm)
    duplicate.connector.output.bias.data += 1
    assert torch.allclose(duplicate.visual_tokens(images[0]), vlm.visual_tokens(images[0]) + 1, atol=1e-5)
    assert duplicate.runner.lm is duplicate.lm is not vlm.lm


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_model_works_after_casting(dtype, precision, create_vlm, conversations, images, pairs, tmp_path):
    vlm = create_vlm(precision=precision)
    expected_loss, expected_tokens = vlm(conversations).loss.item(), vlm.visual_tokens(images)
    vlm.to(dtype)
    assert vlm.visual_tokens(images).dtype == dtype
    assert compute_relative_error(vlm.visual_tokens(images), expected_tokens) < 0.03
    assert vlm(conversations).loss.item() == pytest.approx(expected_loss, rel=0.02)
    assert len(vlm.caption(images[:2], 3)) == 2
    assert train(vlm, pairs, tmp_path / "run", steps=2).skipped_steps == 0
    assert compute_relative_error(load_model(tmp_path / "run").visual_tokens(images), vlm.visual_tokens(images)) < 0.1


def test_numpy_images_work_everywhere(create_vlm, images, tmp_path):
    vlm, arrays = create_vlm(), np.stack([np.asarray(Image.open(image)) for image in images[:3]])
    assert torch.equal(vlm.visual_tokens(arrays), vlm.visual_tokens(images[:3]))
    assert vlm.caption(arrays[0], 4) == vlm.caption(images[0], 4)
    datasets = {
        "paths": [Sample.pair(image, "A star.") for image in images[:3]],
        "samples": [Sample.pair(array, "A star.") for array in arrays],
        "records": [{"image": array, "caption": "A star."} for array in arrays],
    }
    losses = [train(create_vlm(), data, tmp_path / name, steps=2).loss for name, data in datasets.items()]
    assert losses == [losses[0]] * 3


@pytest.mark.parametrize("messages", ["hello", [], [{"role": "robot", "content": "a"}], [create_user_message(3)]])
def test_malformed_messages_are_rejected(vlm, messages):
    with pytest.raises(InputError, match=r"message|image must be"):
        vlm.chat(messages)
