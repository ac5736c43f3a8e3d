"""Reducing a grid of patches to a given number of tokens."""

import math

import torch
from torch import Tensor, nn


def compute_token_regions(grid: tuple[int, int], token_count: int) -> Tensor:
    """Tile the grid with near-square boxes in row-major order: [token_count, (top, bottom, left, right)].

    If `token_count` forms no rectangle, bands differ by one box, so every count works on every grid.
    """
    rows, columns = grid
    square_band_count = round(math.sqrt(token_count * rows / columns))
    band_count = min(max(square_band_count, math.ceil(token_count / columns)), rows, token_count)
    boxes = []
    for band in range(band_count):
        box_count = (band + 1) * token_count // band_count - band * token_count // band_count
        top, bottom = band * rows / band_count, (band + 1) * rows / band_count
        boxes += [(top, bottom, box * columns / box_count, (box + 1) * columns / box_count) for box in range(box_count)]
    return torch.tensor(boxes)


def compute_pooling_weights(grid: tuple[int, int], token_count: int) -> Tensor:
    """Return the fraction of each token's box that each patch covers: [token_count, patches]. Rows sum to 1."""
    top, bottom, left, right = compute_token_regions(grid, token_count).T

    def compute_overlap(start: Tensor, end: Tensor, cell_count: int) -> Tensor:
        edges = torch.arange(cell_count)
        return (torch.minimum(end[:, None], edges + 1) - torch.maximum(start[:, None], edges)).clamp(min=0)

    heights, widths = compute_overlap(top, bottom, grid[0]), compute_overlap(left, right, grid[1])
    areas = (heights[:, :, None] * widths[:, None, :]).flatten(1)
    return areas / areas.sum(1, keepdim=True)


class Resampler(nn.Module):
    """Learned queries that attend over the patches.

    The position bias is initialized to each token's region, so training starts from mean pooling.
    """

    def __init__(self, hidden_size: int, grid: tuple[int, int], token_count: int) -> None:
        super().__init__()
        self.num_heads = math.gcd(hidden_size, 8)
        self.queries = nn.Parameter(torch.randn(self.num_heads, token_count, hidden_size // self.num_heads) * 0.02)
        self.keys = nn.Linear(hidden_size, hidden_size, bias=False)
        position_bias = (compute_pooling_weights(grid, token_count) + 1e-3).log()
        self.position_bias = nn.Parameter(position_bias.repeat(self.num_heads, 1, 1))

    def forward(self, patches: Tensor) -> Tensor:
        """patches: [crops, patches, hidden_size] -> [crops, tokens, hidden_size]"""
        keys, values = (x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in (self.keys(patches), patches))
        scores = self.queries @ keys.mT * keys.shape[-1] ** -0.5 + self.position_bias
        return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)
