"""Initializing an untrained connector without running the LM.

The connector is pretrained to emit the embeddings of the tokens that describe each image, at about 1% of the cost of
the same number of steps through the LM.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn import functional as F

from vlm_encoder.connectors import Connector
from vlm_encoder.data.sampler import StepSampler
from vlm_encoder.data.validation import ValidatedDataset
from vlm_encoder.ops.hardware import autocast
from vlm_encoder.reporting import logger, track_progress
from vlm_encoder.training.feature_cache import FeatureCache

NORMALIZATION_IMAGE_COUNT = 256
MAX_IMAGE_COUNT = 8192
MAX_FEATURE_BYTES = 640 << 20
# A token is informative if it describes at least this many images, and less than this fraction of them.
MIN_IMAGES_PER_TOKEN, MAX_IMAGE_FRACTION = 5, 0.3
MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 8, 4096
BATCH_SIZE, EPOCH_COUNT, MIN_STEP_COUNT, LEARNING_RATE, LOGIT_SCALE = 32, 6, 60, 2e-3, 12


@dataclass(frozen=True)
class WarmStartOptions:
    pretrains: bool  # if False, only the input normalization is fitted
    dtype: torch.dtype
    deadline: float  # the `time.monotonic()` after which no more images are encoded


def initialize_connector(
    connector: Connector,
    token_embedding: nn.Module,
    sampler: StepSampler,
    features: FeatureCache,
    options: WarmStartOptions,
) -> None:
    """Fit the normalization, and optionally pretrain, on the images that training reads first."""
    config, dataset, device = connector.config, sampler.dataset, connector.mean.device
    bytes_per_image = (
        2 * config.input_size * (config.visual_token_count if config.uses_mean_pooling else config.patch_count)
    )
    max_image_count = MAX_IMAGE_COUNT if options.pretrains else NORMALIZATION_IMAGE_COUNT
    rows_by_image = _select_rows(sampler, min(max_image_count, MAX_FEATURE_BYTES // bytes_per_image))
    if not rows_by_image:
        return
    features.mark_cacheable(dataset, rows_by_image)
    image_indices, pooled = _compute_pooled_features(
        connector, dataset, features, list(rows_by_image), options.deadline
    )
    connector.fit_normalization(pooled[:NORMALIZATION_IMAGE_COUNT].to(device))
    if not options.pretrains:
        return
    label_sets = [_get_label_ids(dataset, rows_by_image[index]) for index in image_indices]
    image_counts = Counter(token_id for label_ids in label_sets for token_id in label_ids).most_common()
    max_count = MAX_IMAGE_FRACTION * len(label_sets)
    informative_token_ids = [token_id for token_id, count in image_counts if MIN_IMAGES_PER_TOKEN <= count < max_count]
    vocabulary = {token_id: index for index, token_id in enumerate(sorted(informative_token_ids[:MAX_VOCAB_SIZE]))}
    if len(vocabulary) < MIN_VOCAB_SIZE:
        logger.info("too few recurring tokens for the warm start; skipping it")
        return
    with torch.no_grad():
        embeddings = token_embedding(torch.tensor(list(vocabulary), device=device)).float()
    targets = [[vocabulary[token_id] for token_id in label_ids if token_id in vocabulary] for label_ids in label_sets]
    # float16 would need loss scaling, and the devices that use it are fast enough in float32.
    dtype = torch.bfloat16 if options.dtype == torch.bfloat16 else torch.float32
    pretrain_connector(connector, pooled, targets, embeddings, dtype, sampler.order.seed)


def _select_rows(sampler: StepSampler, max_image_count: int) -> dict[int, list[int]]:
    rows_by_image: dict[int, list[int]] = {}
    for index in sampler.get_first_epoch_indices():
        if (image_index := int(sampler.dataset.first_image_indices[index])) >= 0:
            if image_index not in rows_by_image and len(rows_by_image) == max_image_count:
                break
            rows_by_image.setdefault(image_index, []).append(int(sampler.dataset.rows[index]))
    return rows_by_image


def _get_label_ids(dataset: ValidatedDataset, rows: list[int]) -> set[int]:
    samples = map(dataset.tokenize, rows)
    return {i for sample in samples for i, is_label in zip(sample.token_ids, sample.loss_mask, strict=True) if is_label}


@torch.no_grad()
def _compute_pooled_features(
    connector: Connector, dataset: ValidatedDataset, features: FeatureCache, image_indices: list[int], deadline: float
) -> tuple[list[int], Tensor]:
    """Each rank encodes its shard of the images, and every rank gets all the results."""
    distributed, batch_size = PartialState(), features.encoder.batch_size
    batches = list(batched(image_indices, batch_size, strict=False))
    shard = [index for batch in batches[distributed.process_index :: distributed.num_processes] for index in batch]
    pooled, encoded_count = None, 0
    with track_progress("encoding images", len(image_indices)) as update_progress:
        for batch in batched(features.iter_patches(dataset, shard), batch_size, strict=False):
            values = connector.pool(torch.stack([crops[0] for crops in batch]))
            if pooled is None:  # one allocation, because thousands of small ones would fragment the heap
                pooled = torch.empty(len(shard), *values.shape[1:], dtype=torch.bfloat16)
            pooled[encoded_count : encoded_count + len(batch)] = values
            encoded_count += len(batch)
            update_progress(encoded_count * distributed.num_processes)
            if time.monotonic() > deadline:
                break
    features.flush()
    results = gather_object([] if pooled is None else [(shard[:encoded_count], pooled[:encoded_count])])
    features.refresh()
    if len(results) == 1:
        return results[0]
    positions = {image_index: position for position, image_index in enumerate(image_indices)}
    encoded = [image_index for indices, _ in results for image_index in indices]
    order = np.argsort([positions[image_index] for image_index in encoded]).tolist()
    return [encoded[position] for position in order], torch.cat([values for _, values in results])[order]


def pretrain_connector(
    connector: Connector,
    pooled: Tensor,
    targets: Sequence[list[int]],
    embeddings: Tensor,
    dtype: torch.dtype,
    seed: int,
) -> None:
    """Score each row of `embeddings` by its nearest visual token, against the image's bag of `targets`."""
    device, center = embeddings.device, embeddings.mean(0)
    directions = (F.normalize(embeddings - center, dim=-1) * LOGIT_SCALE).to(dtype)
    target_counts = torch.bincount(torch.tensor([index for bag in targets for index in bag]), minlength=len(embeddings))
    log_prior = target_counts.log().to(device)
    step_count = max(MIN_STEP_COUNT, EPOCH_COUNT * len(targets) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(connector.parameters(), LEARNING_RATE, fused=True)
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(targets)) for _ in range(step_count * BATCH_SIZE // len(targets) + 1)])
    with track_progress("warm start", step_count) as update_progress:
        for step in range(step_count):
            batch = order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE].tolist()
            distributions = torch.zeros(BATCH_SIZE, len(embeddings))
            for distribution, index in zip(distributions, batch, strict=True):
                distribution[targets[index]] = 1 / max(len(targets[index]), 1)
            with autocast(dtype, device):
                scores = F.linear(F.normalize(connector.project(pooled[batch].to(device)), dim=-1), directions)
            # Scaled cosines are bounded, so this log-sum-exp cannot overflow.
            loss = F.cross_entropy(scores.exp().sum(1).float().log() + log_prior, distributions.to(device))
            multiplier = min((step + 1) / 10, (1 + math.cos(math.pi * step / step_count)) / 2)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * multiplier
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            update_progress(step + 1)
    with torch.no_grad():  # the loss constrains only directions, so match the embeddings' mean and norm
        token_norms = connector.project(pooled[:64].to(device).float()).norm(dim=-1)
        scale = (embeddings - center).norm(dim=-1).mean() / token_norms.mean()
        connector.output.weight.mul_(scale)
        connector.output.bias.mul_(scale).add_(center)
