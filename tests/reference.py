"""Shared test inputs, and reference results that use only the LM's own forward, one conversation at a time."""

import json

import torch

from vlm_encoder import VisionLanguageModel
from vlm_encoder.generation.decoder import Decoder
from vlm_encoder.generation.search import run_beam_search, run_greedy_search
from vlm_encoder.language.runner import LMRunner
from vlm_encoder.processing.messages import parse_conversations


def create_user_message(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def create_assistant_message(text):
    return {"role": "assistant", "content": text}


def create_conversation(*turns):
    """Alternate user turns, each a list of parts, with assistant texts."""
    return [create_assistant_message(turn) if isinstance(turn, str) else create_user_message(*turn) for turn in turns]


def create_mixed_conversations(images):
    first, second, third = images[:3]
    return [
        create_conversation([first], "A red circle."),
        create_conversation([first], "A red circle that is round and very red."),
        create_conversation([first], "A red circle."),
        create_conversation([second], "A star."),
        create_conversation([first, "What colour is it?"], "red", ["What shape is it?"], "circle"),
        create_conversation(["Compare", second, "with", third, first], "They differ."),
        create_conversation(["No picture here, just a rather long question that goes on for a while?"], "Yes."),
    ]


def load_model(directory, **options):
    return VisionLanguageModel.from_pretrained(directory, **{"precision": "float32", "device": "cpu"} | options)


def load_pixel_values(encoder, image, max_crop_count=1):
    image_processor = encoder.image_processor
    return image_processor.normalize(image_processor.stack_crops([image_processor.load_pixels(image, max_crop_count)]))


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def record_encoded_counts(vlm):
    """Return a list to which each call of the encoder appends its crop count."""
    counts = []
    vlm.encoder.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


def run_reference_forward(vlm, messages, **options):
    """Return the LM's own output for one conversation, and the labels [length]."""
    (turns,), images = parse_conversations(messages)
    sample, embeds, labels = vlm.processor.tokenize(turns), [], []
    for token_id, is_label in zip(sample.token_ids, sample.loss_mask, strict=True):
        if token_id < 0:
            pixel_values = load_pixel_values(vlm.encoder, images[-1 - token_id], vlm.processor.max_crop_count)
            embeds.append(vlm.connector(vlm.encoder(pixel_values).patches).flatten(0, 1).to(vlm.lm.dtype))
        else:
            embeds.append(vlm.lm.get_input_embeddings()(torch.tensor([token_id], device=vlm.device)))
        labels += [token_id if is_label else -100] * len(embeds[-1])
    labels = torch.tensor(labels, device=vlm.device)
    return vlm.lm(inputs_embeds=torch.cat(embeds)[None], labels=labels[None], use_cache=False, **options), labels


def compute_reference_loss(vlm, conversations):
    results = [run_reference_forward(vlm, messages) for messages in conversations]
    label_counts = [int((labels != -100).sum()) for _, labels in results]
    return sum(output.loss * count for (output, _), count in zip(results, label_counts, strict=True)) / sum(
        label_counts
    )


def compute_relative_error(actual, expected):
    return float((actual.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm())


def compute_flat_gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])


def assert_optimized_equals_reference(vlm, conversations, tolerance=2e-4):
    expected = compute_reference_loss(vlm, conversations)
    with vlm.fast():
        actual = vlm(conversations).loss
        actual_gradient = compute_flat_gradient(vlm, actual)
    assert compute_relative_error(actual, expected) < tolerance / 10
    assert compute_relative_error(actual_gradient, compute_flat_gradient(vlm, expected)) < tolerance


@torch.no_grad()
def assert_search_equals_generate(lm, num_beams):
    embeds = torch.randn(12, 11, lm.config.hidden_size, generator=torch.Generator().manual_seed(0)).to(lm.device)
    embeds[:, :4] = embeds[0, :4].clone()
    eos_token_ids = list(range(0, lm.config.vocab_size, 12))
    options = dict(max_new_tokens=30, do_sample=False, eos_token_id=eos_token_ids, pad_token_id=0, num_beams=num_beams)
    rows = lm.generate(inputs_embeds=embeds, **options).tolist()
    expected = [row[: next((i for i, token in enumerate(row, 1) if token in eos_token_ids), 30)] for row in rows]
    assert len(set(map(len, expected))) > 3
    decoder = Decoder(LMRunner(lm), len(embeds))
    arguments = decoder, decoder.prefill(embeds, 30 * num_beams), 30, eos_token_ids
    assert (run_greedy_search(*arguments) if num_beams == 1 else run_beam_search(*arguments, num_beams)) == expected
    return decoder


def describe_lm_state(lm):
    """Return everything about an LM that its owner could observe."""
    logits = lm(torch.arange(9)[None]).logits.tolist()
    modules = [
        (name, id(module), module.training, sorted(vars(module)), len(module._forward_pre_hooks))
        for name, module in lm.named_modules()
    ]
    parameters = [(p.dtype, p.device, p.requires_grad, p.grad, p.tolist()) for p in lm.parameters()]
    return modules, parameters, logits, lm.config._attn_implementation
