"""The Vision Transformer. Module attribute names are the tensor names in saved encoders and LoRA adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlm_encoder.errors import InputError
from vlm_encoder.ops.attention import compute_attention
from vlm_encoder.ops.fused import add_and_normalize
from vlm_encoder.ops.linear import apply_linear_activation
from vlm_encoder.vision.output import EncoderOutput, split_prefix_tokens

type Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]
type Layers = Sequence[int | None]  # as transformers' `hidden_states` is indexed; None is after the final norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swiglu": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
}
# hidden_size, num_layers, num_heads and intermediate_size: Dosovitskiy et al., "An Image is Worth 16x16 Words", table 1
PRESETS = {"base": (768, 12, 12, 3072), "large": (1024, 24, 16, 4096), "huge": (1280, 32, 16, 5120)}


@dataclass(frozen=True)
class ViTConfig:
    """The architecture of a ViT. The defaults are ViT-B/16."""

    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    patch_size: int = 16
    image_size: int = 224  # the side at which the position embeddings were trained
    activation: Activation = "gelu"
    norm_eps: float = 1e-6
    class_token: bool = True
    registers: int = 0
    register_positions: bool = False
    patch_bias: bool = True
    qkv_bias: bool = True
    input_norm: bool = False
    layer_scale: bool = False
    antialias_positions: bool = False
    labels: tuple[str, ...] = ()  # if not empty, there is a classification head
    head_input: Literal["cls", "mean", "mean_before_norm", "cls+mean", "cls+register"] = "cls"

    STORED_KEYS: ClassVar[dict[str, str]] = {
        "hidden_size": "width",
        "num_layers": "depth",
        "num_heads": "heads",
        "intermediate_size": "mlp_width",
    }

    @classmethod
    def from_preset(cls, name: str) -> ViTConfig:
        """`name` is a size and a patch size, such as `base/16`, `large/14` or `huge/14`."""
        size, _, patch_size = name.lower().partition("/")
        if size not in PRESETS or not patch_size.isdecimal() or not 0 < int(patch_size) <= cls.image_size:
            raise InputError(f"unknown preset {name!r}; use {', '.join(PRESETS)} and a patch size, as in base/16")
        return cls(*PRESETS[size], patch_size=int(patch_size))

    @property
    def prefix_token_count(self) -> int:
        return self.class_token + self.registers


def resolve_layer_indices(layers: Layers, num_layers: int) -> list[int]:
    """Return the number of blocks that precede each of `layers`."""
    for layer in layers:
        if layer is not None and not -num_layers - 1 <= layer <= num_layers:
            raise InputError(f"the encoder has no layer {layer}; choose from {-num_layers - 1} to {num_layers}")
    return [num_layers if layer is None else layer % (num_layers + 1) for layer in layers]


class Block(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_heads, self.activation = config.num_heads, config.activation
        self.attention_norm = nn.LayerNorm(hidden_size, config.norm_eps)
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, config.qkv_bias)
        self.out = nn.Linear(hidden_size, hidden_size)
        self.mlp_norm = nn.LayerNorm(hidden_size, config.norm_eps)
        self.up = nn.Linear(hidden_size, config.intermediate_size * (2 if config.activation == "swiglu" else 1))
        self.down = nn.Linear(config.intermediate_size, hidden_size)
        self.attention_scale = nn.Parameter(torch.ones(hidden_size)) if config.layer_scale else None
        self.mlp_scale = nn.Parameter(torch.ones(hidden_size)) if config.layer_scale else None

    def forward(self, x: Tensor, optimizations: bool) -> Tensor:
        """x: [images, tokens, hidden_size]. The residual stream keeps the weights' dtype under autocast."""
        attend = compute_attention if optimizations else F.scaled_dot_product_attention
        activation = ACTIVATIONS[self.activation]
        _, normalized = add_and_normalize(x, None, None, self.attention_norm, optimizations)
        query, key, value = self.qkv(normalized).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        update = self.out(attend(query, key, value).transpose(1, 2).flatten(2))
        x, normalized = add_and_normalize(x, update, self.attention_scale, self.mlp_norm, optimizations)
        if optimizations:
            intermediate = apply_linear_activation(self.up, normalized, self.activation, activation)
        else:
            intermediate = activation(self.up(normalized))
        return add_and_normalize(x, self.down(intermediate), self.mlp_scale, None, optimizations)[0]


class ViT(nn.Module):
    """Concatenates the features of `layers` by channel, and has no block past the deepest of them."""

    def __init__(self, config: ViTConfig, layers: Layers = (None,)) -> None:
        super().__init__()
        self.config, self.layers = config, tuple(layers)
        self.layer_indices = resolve_layer_indices(layers, config.num_layers)
        self.output_size, self.stride = config.hidden_size * len(layers), config.patch_size
        hidden_size, grid_side = config.hidden_size, config.image_size // config.patch_size
        position_count = config.class_token + config.registers * config.register_positions + grid_side**2
        prefix_count = config.prefix_token_count

        self.patches = nn.Linear(3 * config.patch_size**2, hidden_size, config.patch_bias)
        self.positions = nn.Parameter(torch.randn(position_count, hidden_size) * 0.02)
        self.prefix = nn.Parameter(torch.randn(prefix_count, hidden_size) * 0.02) if prefix_count else None
        self.input_norm = nn.LayerNorm(hidden_size, config.norm_eps) if config.input_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config) for _ in range(max(self.layer_indices)))
        self.norm = nn.LayerNorm(hidden_size, config.norm_eps) if None in layers else None
        self.labels = config.labels if None in layers else ()
        head_input_size = hidden_size * len(config.head_input.split("+"))
        self.head = nn.Linear(head_input_size, len(self.labels)) if self.labels else None

    def get_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] // self.stride, size[1] // self.stride

    def forward(self, pixel_values: Tensor, optimizations: bool = True) -> EncoderOutput:
        """pixel_values: [images, 3, height, width], normalized."""
        grid = self.get_grid((pixel_values.shape[2], pixel_values.shape[3]))
        x = self.input_norm(self.embed_patches(pixel_values, grid))
        hidden_states = {0: x}
        for layer_index, block in enumerate(self.blocks, 1):
            x = block(x, optimizations)
            if layer_index in self.layer_indices:
                hidden_states[layer_index] = x
        normalized = x if self.norm is None else self.norm(x)
        selected = [
            normalized if layer is None else hidden_states[index]
            for layer, index in zip(self.layers, self.layer_indices, strict=True)
        ]
        tokens = selected[0] if len(selected) == 1 else torch.cat(selected, -1)
        output = split_prefix_tokens(tokens, grid, self.config.class_token)
        if self.head is None:
            return output
        return replace(output, logits=self.head(self._pool_for_head(x, normalized)).float())

    def embed_patches(self, pixel_values: Tensor, grid: tuple[int, int]) -> Tensor:
        (rows, columns), side = grid, self.stride
        patches = pixel_values[:, :, : rows * side, : columns * side].reshape(-1, 3, rows, side, columns, side)
        x = self.patches(patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, rows * columns, 3 * side**2))
        prefix_positions, patch_positions = self.interpolate_positions(grid)
        x = x + patch_positions
        if self.prefix is None:
            return x
        prefix = self.prefix + F.pad(prefix_positions, (0, 0, 0, len(self.prefix) - len(prefix_positions)))
        return torch.cat([prefix.expand(x.shape[0], -1, -1), x], 1)

    def interpolate_positions(self, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return the position embeddings of the prefix tokens, and those of the patches resized to `grid`."""
        side = self.config.image_size // self.stride
        prefix_positions, patch_positions = self.positions[: -side * side], self.positions[-side * side :]
        if grid != (side, side):
            position_map = patch_positions.T.reshape(1, -1, side, side).float()
            position_map = F.interpolate(position_map, grid, mode="bicubic", antialias=self.config.antialias_positions)
            patch_positions = position_map.flatten(2)[0].T.to(self.positions.dtype)
        return prefix_positions, patch_positions

    def _pool_for_head(self, before_norm: Tensor, normalized: Tensor) -> Tensor:
        patch_start = self.config.prefix_token_count
        poolers = {
            "cls": lambda: normalized[:, 0],
            "register": lambda: normalized[:, 1],
            "mean": lambda: normalized[:, patch_start:].mean(1),
            "mean_before_norm": lambda: before_norm[:, patch_start:].mean(1),
        }
        return torch.cat([poolers[name]() for name in self.config.head_input.split("+")], -1)
