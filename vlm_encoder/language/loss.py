"""The cross-entropy of one LM pass."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vlm_encoder.language.runner import LMInputs, LMOutputs, LMRunner
from vlm_encoder.ops.cross_entropy import compute_chunked_cross_entropy


@dataclass(frozen=True)
class LogitTransform:
    """What an LM applies to the output of its head."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def compute_loss_sum(
    runner: LMRunner,
    inputs: LMInputs,
    labels: Tensor,
    logit_transform: LogitTransform | None = None,
    output_hidden_states: bool = False,
) -> tuple[Tensor, LMOutputs]:
    """Sum the loss over `labels` [logits]. Given `logit_transform`, a frozen head runs in chunks, so that the
    outputs do not have all the logits."""
    head = runner.lm.get_output_embeddings()
    if logit_transform is None or any(p.requires_grad or type(p) is not nn.Parameter for p in head.parameters()):
        outputs = runner.run(inputs, output_hidden_states=output_hidden_states)
        return nn.functional.cross_entropy(outputs.logits.float(), labels, reduction="sum"), outputs
    with runner.lock:
        outputs = runner.run(inputs, max_logit_count=1, output_hidden_states=output_hidden_states)
        assert outputs.head_inputs is not None
        vocab_size = outputs.logits.shape[-1]
        loss = compute_chunked_cross_entropy(
            outputs.head_inputs, labels, lambda x: logit_transform(head(x)), vocab_size
        )
    return loss, outputs
