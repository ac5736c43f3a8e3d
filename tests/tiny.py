"""Small random models and tokenizers that transformers builds, for tests that need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CORPUS = [
    f"A {color} {shape}. Describe the image. What colour is it? What shape is it? user assistant User: Assistant:"
    for color in ("red", "green", "blue", "yellow")
    for shape in ("circle", "square", "triangle", "star")
]
VOCAB_SIZE = 400
VIT = dict(
    hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=48, image_size=32, patch_size=8
)
DECODER = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=12,
    max_position_embeddings=512,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=2,
    initializer_range=0.15,
)


def create_tokenizer(model_type="bpe", template=CHATML):
    """Byte-level BPE, or a SentencePiece-style unigram model that adds BOS. The pad token is EOS."""
    if model_type == "bpe":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
        backend.train_from_iterator(CORPUS, trainer)
    else:
        words = sorted({"▁" + word.strip(".?:") for line in CORPUS for word in line.split()})
        letters = ["▁", "\n", *map(chr, range(33, 127))]
        pieces = [(piece, 0.0) for piece in SPECIAL_TOKENS] + [(w, -2.0) for w in words] + [(c, -5.0) for c in letters]
        backend = Tokenizer(models.Unigram(pieces, unk_id=0))
        backend.add_special_tokens(SPECIAL_TOKENS)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def create_lm(model_type="llama", seed=0, **config_fields):
    torch.manual_seed(seed)
    config_fields = {name: value for name, value in (DECODER | config_fields).items() if value is not None}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **config_fields)
    ).eval()


def perturb_parameters(model, seed=0):
    """New models have zero biases and unit norm weights, which would hide a tensor loaded under the wrong name."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def create_siglip(seed=0):
    torch.manual_seed(seed)
    return perturb_parameters(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VIT)), seed)
