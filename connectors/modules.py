"""The connector: pool, normalize, project."""

import torch
from torch import Tensor, nn

from .config import ConnectorConfig
from .pooling import Resampler, compute_pooling_weights


class Connector(nn.Module):
    """Maps patch embeddings [crops, patches, input_size] to visual tokens [crops, tokens, output_size].

    | type      | steps                                                   |
    | linear    | Linear                                                  |
    | mlp       | Linear, GELU, Linear: LLaVA's projector                 |
    | pooled    | mean pooling, per-token centering, Linear, SiLU, Linear |
    | resampler | learned-query attention, Linear, SiLU, Linear           |

    Every type normalizes its input by channel, which is the identity until `fit_normalization` is called.
    Attribute names are the tensor names in connector.safetensors.
    """

    mean: Tensor
    deviation: Tensor
    pooling: Tensor | None

    def __init__(self, config: ConnectorConfig) -> None:
        super().__init__()
        self.config = config
        grid, token_count = config.grid, config.visual_token_count
        pooling = compute_pooling_weights(grid, token_count) if config.uses_mean_pooling else None
        self.register_buffer("pooling", pooling, persistent=False)
        self.register_buffer("mean", torch.zeros(config.input_size))
        self.register_buffer("deviation", torch.ones(config.input_size))
        is_resampler = config.connector_type == "resampler"
        self.resampler = Resampler(config.input_size, grid, token_count) if is_resampler else nn.Identity()
        if config.connector_type == "linear":
            self.hidden: nn.Module = nn.Identity()
            self.activation: nn.Module = nn.Identity()
            self.output = nn.Linear(config.input_size, config.output_size)
        else:
            self.hidden = nn.Linear(config.input_size, config.hidden_size)
            self.activation = nn.GELU() if config.connector_type == "mlp" else nn.SiLU()
            self.output = nn.Linear(config.hidden_size, config.output_size)

    def forward(self, patches: Tensor) -> Tensor:
        return self.project(self.pool(patches))

    def pool(self, patches: Tensor) -> Tensor:
        """Apply the steps that have no trainable parameters."""
        features = patches.to(self.mean)
        if self.pooling is not None:
            features = self.pooling @ features
        if self.config.connector_type == "pooled":
            # The transformers class that this type exports to always centers, so training must too.
            features = features - features.mean(-1, keepdim=True)
        return features

    def project(self, pooled: Tensor) -> Tensor:
        """Apply the trainable steps to the output of `pool`."""
        features = self.resampler((pooled - self.mean) / self.deviation)
        return self.output(self.activation(self.hidden(features)))

    @torch.no_grad()
    def fit_normalization(self, pooled: Tensor) -> None:
        """Set each channel's mean and standard deviation from a sample of `pool` outputs."""
        rows = pooled.flatten(0, -2).float()
        std, mean = torch.std_mean(rows, dim=0, correction=0)
        # A sample of near-identical images underestimates std, which would amplify other images' features.
        min_std = 0.05 * rows.abs().mean(0).median() + 1e-6
        self.mean.copy_(mean)
        self.deviation.copy_(std.clamp(min=min_std))

    @torch.no_grad()
    def fold_input_layer(self) -> tuple[Tensor, Tensor]:
        """Return the first layer's weight and bias with centering and normalization folded in, for export."""
        layer = self.hidden if isinstance(self.hidden, nn.Linear) else self.output
        weight = layer.weight.cpu().double() / self.deviation.cpu()
        bias = layer.bias.cpu() - weight @ self.mean.cpu().double()
        if self.config.connector_type == "pooled":
            weight = weight - weight.mean(1, keepdim=True)
        return weight.float(), bias.float()
