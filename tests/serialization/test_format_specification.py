"""A version 1 model written from its specification, with outputs computed without the package's code."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import SiglipVisionModel

from tests import tiny
from tests.reference import load_pixel_values
from vlm_encoder import VisionLanguageModel, load_tokens


def create_pattern(*shape):
    indices = torch.arange(torch.Size(shape).numel())
    return (((indices * indices + 37 * indices) % 251 - 125) / 512).view(shape)


def fill_with_pattern(model):
    for parameter in model.parameters():
        parameter.data = create_pattern(*parameter.shape)
    return model


MODEL_1 = {
    "format_version": 1,
    "weights": "weights-1",
    "prompt": "Say.",
    "max_views": 1,
    "image_token": None,
    "untrained": False,
    "token_identity": "cf1abe423a6576f4aa43efe638c5449b",
    "adapters": [],
    "connector": dict(kind="pooled", input_width=32, hidden_width=48, output_width=48, grid=[4, 4], tokens=4),
    "encoder": {
        "sources": None,
        "layers": [[-2]],
        "preprocessing": [dict(size=[32, 32], mean=[0.5] * 3, std=[0.5] * 3, resample=3, fit="squash")],
        "fingerprint": {"signs": "00d399a16014876bc81b4f47ecccd744", "matrix_size": 0.118277, "vector_size": 0.12244},
    },
    "lm": {
        "source": None,
        "fingerprint": {"signs": "c83ae4fc70ad7b38e618e1e93993b8c9", "matrix_size": 0.118218, "vector_size": 0.122455},
    },
}


def test_version_1_model_and_its_tokens_open(images, tmp_path):
    fill_with_pattern(tiny.create_siglip()).save_pretrained(tmp_path / "siglip")
    weights = tmp_path / "model" / "weights-1"
    fill_with_pattern(tiny.create_lm()).save_pretrained(weights / "lm")
    tiny.create_tokenizer().save_pretrained(weights / "tokenizer")
    shapes = {
        "mean": [32],
        "hidden.weight": [48, 32],
        "hidden.bias": [48],
        "output.weight": [48, 48],
        "output.bias": [48],
    }
    saved = {name: create_pattern(*shape) for name, shape in shapes.items()} | {"deviation": create_pattern(32) + 1}
    save_file(saved, weights / "connector.safetensors")
    (tmp_path / "model" / "vlm_config.json").write_text(json.dumps(MODEL_1))
    vlm = VisionLanguageModel.from_pretrained(tmp_path / "model", "float32", "cpu", encoder=tmp_path / "siglip")

    pixels = load_pixel_values(vlm.encoder, images[0])
    patches = SiglipVisionModel.from_pretrained(tmp_path / "siglip")(pixels, output_hidden_states=True).hidden_states[
        -2
    ]
    x = patches.view(2, 2, 2, 2, 32).mean((1, 3)).view(4, 32)
    x = (x - x.mean(1, keepdim=True) - saved["mean"]) / saved["deviation"]
    x = torch.nn.functional.silu(x @ saved["hidden.weight"].T + saved["hidden.bias"])
    tokens = (x @ saved["output.weight"].T + saved["output.bias"]).detach()
    assert vlm.visual_tokens(images[0])[0].numpy() == pytest.approx(tokens.numpy(), abs=1e-3)

    (tmp_path / "store.json").write_text(json.dumps({"format_version": 1, "made_by": MODEL_1["token_identity"]}))
    save_file({"a.jpg": tokens}, tmp_path / "shard-0-0.safetensors", {"a.jpg": "digest"})
    assert vlm.caption(load_tokens(tmp_path)["a.jpg"], 4) == vlm.caption(images[0], 4)
