"""Expanded samples to the tensors of one training pass, packed or padded.

Both layouts omit each sample's last token from `input_ids`. `logit_indices` [1, labels] indexes the flattened
`input_ids` at the positions that predict `labels` [1, labels], in the order of the samples.
"""

from collections.abc import Sequence

import numpy as np

from vlm_encoder.processing.tokenized import TensorBatch, TokenizedSample, create_input_ids, to_long_tensor

LENGTH_MULTIPLE = 16  # CPU kernels are generated per shape, so lengths are rounded up to keep the shapes few


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _gather_labels(samples: Sequence[TokenizedSample], paths: Sequence[np.ndarray]) -> TensorBatch:
    """`paths` has, for each sample, the index of each of its tokens in the flattened `input_ids`."""
    masks = [np.array(sample.loss_mask[1:], dtype=bool) for sample in samples]
    logit_indices = [path[mask] for path, mask in zip(paths, masks, strict=True)]
    labels = [np.array(sample.token_ids[1:])[mask] for sample, mask in zip(samples, masks, strict=True)]
    return {
        "logit_indices": to_long_tensor(np.concatenate(logit_indices)[None]),
        "labels": to_long_tensor(np.concatenate(labels)[None]),
    }


def pad_samples(samples: Sequence[TokenizedSample]) -> TensorBatch:
    """One row per sample, padded on the right, which a causal LM needs no mask for."""
    inputs = [sample.token_ids[:-1] for sample in samples]
    length = max(map(len, inputs))
    paths = [row * length + np.arange(len(token_ids)) for row, token_ids in enumerate(inputs)]
    rows = [token_ids + [0] * (length - len(token_ids)) for token_ids in inputs]
    return create_input_ids(rows) | _gather_labels(samples, paths)


def pack_samples(samples: Sequence[TokenizedSample]) -> TensorBatch:
    """One row that holds the samples' prefix tree in depth-first order.

    A shared prefix (the template's opening, an image's tokens, the question) occurs once. Each token keeps its
    position and attends only to its ancestors, so outputs and gradients equal those of separate rows. Every sample
    that adds tokens is one attention segment: `cu_seqlens_q` delimits the tokens that it adds, and `cu_seqlens_k` its
    whole path in `key_indices`.
    """
    token_ids: list[int] = []
    position_ids: list[int] = []
    paths: dict[int, np.ndarray] = {}
    segment_paths, cu_seqlens_q = [], [0]
    previous_inputs: list[int] = []
    path = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(samples)), key=lambda index: samples[index].token_ids):
        inputs = samples[index].token_ids[:-1]
        prefix_length = get_common_prefix_length(previous_inputs, inputs)
        new_indices = np.arange(len(token_ids), len(token_ids) + len(inputs) - prefix_length)
        path = paths[index] = np.concatenate([path[:prefix_length], new_indices])
        token_ids += inputs[prefix_length:]
        position_ids += range(prefix_length, len(inputs))
        if len(new_indices):
            segment_paths.append(path)
            cu_seqlens_q.append(len(token_ids))
        previous_inputs = inputs
    return {
        **create_input_ids([token_ids]),
        **_gather_labels(samples, [paths[index] for index in range(len(samples))]),
        "position_ids": to_long_tensor([position_ids]),
        "key_indices": to_long_tensor(np.concatenate(segment_paths)),
        "cu_seqlens_q": to_long_tensor(cu_seqlens_q),
        "cu_seqlens_k": to_long_tensor(np.cumsum([0, *map(len, segment_paths)])),
    }
