"""The models and data that both sides of a benchmark use."""

import random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from vlm_encoder import Sample, defaults


def create_vision_config(*values):
    names = "hidden_size num_hidden_layers num_attention_heads intermediate_size patch_size image_size"
    return dict(zip(names.split(), values, strict=True))


def create_lm_config(*values):
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return dict(zip(names.split(), values, strict=True))


# Random weights of these shapes need no download. The name `pretrained` selects the default models.
SHAPES = {
    "tiny": (create_vision_config(32, 2, 2, 64, 8, 32), create_lm_config(32, 2, 2, 1, 64, 1100)),
    "default": (create_vision_config(768, 12, 12, 3072, 16, 224), create_lm_config(576, 30, 9, 3, 1536, 49152)),
    "7b": (create_vision_config(1024, 24, 16, 4096, 14, 336), create_lm_config(4096, 32, 32, 32, 11008, 32000)),
}
WORDS = [f"w{index}" for index in range(1000)]
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + ' ' + m.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant ' }}{% endif %}"
)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def create_vision_tower(shapes):
    if shapes == "pretrained":
        return transformers.SiglipVisionModel.from_pretrained(defaults.ENCODER, vision_use_head=False)
    return transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**SHAPES[shapes][0], vision_use_head=False))


def create_lm_and_tokenizer(shapes, dtype, device):
    if shapes == "pretrained":
        lm = transformers.AutoModelForCausalLM.from_pretrained(defaults.LM, dtype=dtype).to(device)
        return lm.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(defaults.LM)
    with torch.device(device):
        lm = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPES[shapes][1]), dtype=dtype)
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "<s>", "</s>", *WORDS])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    return lm.requires_grad_(False), tokenizer


def create_random_samples(directory, image_count, caption_count=1, is_multi_turn=False, image_size=224):
    """Write noise as JPEG files, with captions of 8 to 16 words, or conversations of one to four exchanges."""
    rng = random.Random(0)

    def create_text(min_length, max_length):
        return " ".join(rng.choices(WORDS, k=rng.randint(min_length, max_length)))

    samples = []
    for index in range(image_count):
        path = directory / f"{index}.jpg"
        noise = np.random.default_rng(index).integers(0, 256, (28, 28, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((image_size, image_size)).save(path)
        for _ in range(caption_count):
            sample = Sample.pair(path, create_text(8, 16))
            for _ in range(rng.randint(0, 3) if is_multi_turn else 0):
                answer = {"role": "assistant", "content": create_text(1, rng.choice([5, 30, 150]))}
                sample.messages.extend([{"role": "user", "content": create_text(5, 15)}, answer])
            samples.append(sample)
    return samples
