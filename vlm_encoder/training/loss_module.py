"""The module that accelerate wraps: a micro-batch in, its summed loss out."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
lazy from transformers.modeling_outputs import CausalLMOutput

from vlm_encoder.data.validation import ValidatedDataset
from vlm_encoder.serialization.parts import ModelParts
from vlm_encoder.training.data_loading import MicroBatch
from vlm_encoder.training.feature_cache import FeatureCache


class LossModule(nn.Module):
    """A frozen encoder is not a submodule, so it is not sharded and the ranks need not run it in lockstep."""

    def __init__(
        self, parts: ModelParts, run_model: Callable[..., CausalLMOutput], features: FeatureCache, trains_encoder: bool
    ) -> None:
        super().__init__()
        self.connector, self.lm = parts.connector, parts.lm
        self.encoder = parts.encoder if trains_encoder else None
        self._run_model, self._features = run_model, features
        self._no_split_modules = list(getattr(parts.lm, "_no_split_modules", None) or ())  # FSDP's units

    def forward(self, batch: MicroBatch, dataset: ValidatedDataset) -> Tensor:
        images: dict[str, Tensor] = {}
        if batch.image_indices and self.encoder is not None:
            images["pixel_values"] = self.encoder.image_processor.stack_crops(list(batch.get_crops().values()))
        elif batch.image_indices:
            images["patch_embeddings"] = torch.cat(
                self._features.get_patches(dataset, batch.image_indices, batch.get_crops())
            )
        loss = self._run_model(**batch.get_text_tensors(), **images, skip_logits=True, num_items_in_batch=1).loss
        return 0 * loss if batch.is_dummy else loss
