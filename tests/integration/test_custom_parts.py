"""Vision modules and connectors that the user built."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn

from tests import tiny
from tests.reference import (
    assert_optimized_equals_reference,
    compute_relative_error,
    create_mixed_conversations,
    load_model,
    load_pixel_values,
)
from tests.vision.test_encoder import ARCHITECTURES, compute_reference_states
from vlm_encoder import InputError, VisionEncoder, export, extract, load_tokens, train
from vlm_encoder.vision.vit import ViT

TIMM_VIT = dict(img_size=32, patch_size=8, embed_dim=32, depth=3, num_heads=4)
# name: architecture, arguments, and whether it converts to our ViT
TIMM_MODELS = {
    "vit": ("vit_tiny_patch16_224", TIMM_VIT, True),
    "siglip": ("vit_base_patch16_siglip_224", TIMM_VIT, True),
    "clip": ("vit_base_patch16_clip_quickgelu_224", TIMM_VIT, True),
    "dinov2 with registers": ("vit_small_patch14_reg4_dinov2", TIMM_VIT, True),
    "norm after pooling": ("vit_tiny_patch16_224", TIMM_VIT | dict(global_pool="avg"), True),
    "qk norm": ("vit_tiny_patch16_224", TIMM_VIT | dict(qk_norm=True), False),
    "resnet": ("test_resnet", {}, False),
}


class ConvolutionalConnector(nn.Module):
    def __init__(self, output_size=48):
        super().__init__()
        self.norm, self.convolution = nn.BatchNorm1d(32), nn.Conv1d(32, output_size, 4, 4)

    def forward(self, patches):
        return self.convolution(self.norm(patches.mT)).mT


def describe_module(module):
    tensors = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    return tensors, [p.requires_grad for p in module.parameters()], [child.training for child in module.modules()]


@pytest.mark.parametrize("name", ["siglip vision", "clip", "dinov2 registers", "backbone: convnext"])
def test_transformers_module_is_copied_and_saved(name, create_vlm, images, tmp_path):
    module = tiny.perturb_parameters(ARCHITECTURES[name][0]()).train()
    original = describe_module(module), module.config.to_dict()
    vlm = create_vlm(module)
    assert (describe_module(module), module.config.to_dict()) == original
    patches = vlm.encoder.encode(images[0]).patches
    expected = compute_reference_states(module.eval(), load_pixel_values(vlm.encoder, images[0]), -2)
    assert compute_relative_error(patches, expected[:, ARCHITECTURES[name][1] :]) < 1e-5
    vlm.save_pretrained(tmp_path / "model")
    for options in ({}, {"encoder": module}):
        torch.testing.assert_close(
            load_model(tmp_path / "model", **options).visual_tokens(images), vlm.visual_tokens(images)
        )


def test_unchanged_module_uses_and_references_its_checkpoint(create_vlm, tmp_path):
    tiny.create_siglip().save_pretrained(tmp_path / "encoder")
    transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}, image_mean=[0.1] * 3).save_pretrained(
        tmp_path / "encoder"
    )
    module = transformers.SiglipVisionModel.from_pretrained(tmp_path / "encoder")
    for name in ("unchanged", "edited"):
        vlm = create_vlm(module)
        vlm.save_pretrained(tmp_path / name)
        assert vlm.encoder.image_processor.mean == (0.1,) * 3
        assert (tmp_path / name / "weights-1/encoder").exists() == (name == "edited")
        next(module.parameters()).data.mul_(2)


@pytest.mark.parametrize("name", TIMM_MODELS)
@torch.no_grad()
def test_timm_module_gives_timms_features(name, images):
    architecture, arguments, converts = TIMM_MODELS[name]
    module = tiny.perturb_parameters(timm.create_model(architecture, **arguments))
    original = describe_module(module)
    for layer, norm, index in ((-2, False, -2), (None, True, -1)):
        encoder = VisionEncoder.from_module(module, layer, "float32", "cpu")
        assert isinstance(encoder.towers[0], ViT) == converts
        assert encoder.image_processor.mean == module.pretrained_cfg["mean"]
        maps = module.forward_intermediates(load_pixel_values(encoder, images[0]), norm=norm, intermediates_only=True)
        assert compute_relative_error(encoder.encode(images[0]).patches, maps[index].flatten(2).mT) < 1e-5
    assert describe_module(module) == original


@pytest.mark.parametrize("name", ["vit", "resnet", "qk norm"])
def test_model_with_a_timm_encoder_trains_and_loads(name, create_vlm, pairs, images, tmp_path):
    module = timm.create_model(TIMM_MODELS[name][0], **TIMM_MODELS[name][1])
    vlm, options = create_vlm(module), {}
    train(vlm, pairs, tmp_path / "run", steps=2)
    if name == "qk norm":  # neither our ViT nor the architecture's name can rebuild it
        with pytest.raises(InputError, match="pass the module"):
            load_model(tmp_path / "run")
        options = {"encoder": module}
    torch.testing.assert_close(load_model(tmp_path / "run", **options).visual_tokens(images), vlm.visual_tokens(images))


def test_custom_connector_trains_saves_and_loads(create_vlm, pairs, images, tmp_path):
    connector = ConvolutionalConnector().eval()
    connector.norm.weight.requires_grad_(False)
    initial, vlm = copy.deepcopy(connector), create_vlm(connector=connector)
    assert vlm.connector is connector
    assert_optimized_equals_reference(vlm, create_mixed_conversations(images))
    train(vlm, pairs, tmp_path / "run", steps=3)
    assert not torch.equal(connector.convolution.weight, initial.convolution.weight)
    assert torch.equal(connector.norm.weight, initial.norm.weight)

    loaded = load_model(tmp_path / "run", connector=ConvolutionalConnector())
    assert torch.equal(loaded.visual_tokens(images), vlm.visual_tokens(images))
    extract(vlm, images[:1], tmp_path / "tokens")
    tokens = load_tokens(tmp_path / "tokens")[images[0]]
    assert load_model(tmp_path / "run", encoder=False).caption(tokens, 4) == vlm.caption(images[0], 4)
    with pytest.raises(InputError, match=r"'ConvolutionalConnector'.*connector="):
        load_model(tmp_path / "run")
    with pytest.raises(InputError, match="has shape"):
        load_model(tmp_path / "run", connector=ConvolutionalConnector(output_size=8))
    with pytest.raises(InputError, match="custom module"):
        export(vlm, tmp_path / "exported")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"connector": nn.Linear(32, 7)}, r"must map patches \[2, 16, 32\] to tokens \[2, count, 48\].*\[2, 16, 7\]"),
        ({"connector": nn.Linear(5, 48)}, "it raised"),
        ({"connector": nn.Linear(32, 48), "tokens": 4}, "the connector returns 16"),
        ({"encoder": nn.Conv2d(3, 8, 4)}, "must come from transformers or timm"),
    ],
)
def test_incompatible_module_is_rejected(options, message, create_vlm):
    with pytest.raises(InputError, match=message):
        create_vlm(**options)
