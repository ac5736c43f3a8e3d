import pytest
import torch
import transformers

from vlm_encoder.connectors import CONNECTOR_TYPES, Connector, ConnectorConfig
from vlm_encoder.connectors.pooling import compute_pooling_weights


def test_default_shapes():
    assert (
        ConnectorConfig.from_defaults(8, 6, (14, 14)).connector_type,
        ConnectorConfig.from_defaults(8, 6, (14, 14)).visual_token_count,
    ) == (
        "pooled",
        49,
    )
    assert ConnectorConfig.from_defaults(8, 6, (27, 27)).visual_token_count == 196
    assert ConnectorConfig.from_defaults(8, 6, (14, 14), visual_token_count=196).connector_type == "mlp"
    for tokens in (0, -1, 197):
        with pytest.raises(ValueError, match="choose from 1 to 196"):
            ConnectorConfig.from_defaults(8, 6, (14, 14), tokens)


@pytest.mark.parametrize("grid", [(14, 14), (27, 27), (3, 11), (1, 5)])
def test_any_count_on_any_grid_covers_every_patch(grid):
    for tokens in range(1, grid[0] * grid[1] + 1, 1 + grid[0] // 4):
        weights = compute_pooling_weights(grid, tokens)
        assert weights.shape == (tokens, grid[0] * grid[1])
        assert torch.allclose(weights.sum(1), torch.ones(tokens), atol=1e-5)
        assert (weights.sum(0) > 0).all()


def test_quarter_pooling_equals_2x2_average():
    feature_maps = torch.randn(3, 6, 10)
    expected = torch.nn.functional.avg_pool2d(feature_maps, 2).flatten(1).T
    assert torch.allclose(compute_pooling_weights((6, 10), 15) @ feature_maps.flatten(1).T, expected, atol=1e-6)


@pytest.mark.parametrize("connector_type", CONNECTOR_TYPES)
def test_every_type_returns_its_tokens_and_has_gradients(connector_type):
    connector = Connector(ConnectorConfig.from_defaults(16, 12, (5, 5), 7, connector_type))
    tokens = connector(torch.randn(2, 25, 16))
    assert tokens.shape == (2, 7, 12)
    tokens.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in connector.parameters())


def test_mlp_equals_llavas_projector():
    connector = Connector(ConnectorConfig.from_defaults(16, 12, (4, 4), 16))
    patches = 3 * torch.randn(5, 16, 16) + 2
    connector.fit_normalization(connector.pool(patches))
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(hidden_size=16, num_attention_heads=2),
        text_config=transformers.LlamaConfig(hidden_size=12, num_attention_heads=2),
    )
    projector = transformers.models.llava.modeling_llava.LlavaMultiModalProjector(config)
    projector.linear_1.weight.data, projector.linear_1.bias.data = connector.fold_input_layer()
    projector.linear_2 = connector.output
    assert torch.allclose(projector(patches), connector(patches), atol=1e-5)


def test_normalization_from_one_image_keeps_outputs_bounded():
    connector = Connector(ConnectorConfig.from_defaults(16, 12, (2, 2), 1))
    connector.fit_normalization(connector.pool(torch.randn(1, 4, 16)))
    assert connector(torch.randn(3, 4, 16)).abs().max() < 1e3
