"""The output of an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from vlm_encoder.errors import InputError


@dataclass(frozen=True)
class EncoderOutput:
    """An encoder's features, in float32."""

    patches: Tensor  # [images, rows * columns, hidden_size], in row-major order
    grid: tuple[int, int]  # (rows, columns)
    cls: Tensor | None = None  # [images, hidden_size]
    registers: Tensor | None = None  # [images, count, hidden_size]; DeiT's distillation token counts as one
    logits: Tensor | None = None  # [images, labels], from a classifier loaded with layer=None

    def vector(self, pool: Literal["mean", "cls"] = "mean") -> Tensor:
        """Return the pooled output [images, hidden_size]: the mean of the patches, or the class token."""
        if pool == "mean":
            return self.patches.mean(1)
        if pool != "cls":
            raise InputError(f"unknown pool {pool!r}; choose mean or cls")
        if self.cls is None:
            raise InputError("this encoder has no class token; use pool='mean'")
        return self.cls


torch.export.register_dataclass(EncoderOutput, serialized_type_name="vlm_encoder.EncoderOutput")


def split_prefix_tokens(tokens: Tensor, grid: tuple[int, int], has_class_token: bool) -> EncoderOutput:
    """tokens: [images, class token + registers + patches, hidden_size]"""
    tokens, patch_start = tokens.float(), tokens.shape[1] - grid[0] * grid[1]
    class_token = tokens[:, 0] if has_class_token else None
    registers = tokens[:, has_class_token:patch_start] if patch_start > has_class_token else None
    return EncoderOutput(tokens[:, patch_start:], grid, class_token, registers)


def concatenate_batches(batches: Sequence[EncoderOutput]) -> EncoderOutput:
    if len(batches) == 1:
        return batches[0]
    names = [name for name in ("patches", "cls", "registers", "logits") if getattr(batches[0], name) is not None]
    tensors = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in names}
    return EncoderOutput(grid=batches[0].grid, **tensors)


def concatenate_features(outputs: Sequence[EncoderOutput]) -> EncoderOutput:
    """Concatenate channels on the first output's grid. Keeps class tokens if all have one, and drops registers."""
    if len(outputs) == 1:
        return outputs[0]
    grid, aligned_patches = outputs[0].grid, []
    for output in outputs:
        patches = output.patches
        if output.grid != grid:
            feature_map = F.interpolate(patches.mT.unflatten(2, output.grid), grid, mode="bilinear", antialias=True)
            patches = feature_map.flatten(2).mT
        aligned_patches.append(patches)
    class_tokens = [output.cls for output in outputs if output.cls is not None]
    class_token = torch.cat(class_tokens, -1) if len(class_tokens) == len(outputs) else None
    return EncoderOutput(torch.cat(aligned_patches, -1), grid, class_token)
