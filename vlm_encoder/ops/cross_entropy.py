"""Cross-entropy that materializes the logits of one chunk of labels at a time.

`F.linear_cross_entropy` takes a bare weight, so it cannot apply a prepacked or quantized head, a scale or a softcap.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vlm_encoder.ops.autograd import AutogradContext

MAX_CHUNK_LOGITS = {"cpu": 7 << 20, "cuda": 1 << 27}  # glibc calls mmap for every allocation over 32 MB


class _ChunkedCrossEntropyFunction(torch.autograd.Function):
    """Computes each chunk's gradient in the forward pass, so logits are neither stored nor recomputed."""

    @staticmethod
    def forward(
        ctx: AutogradContext, hidden_states: Tensor, labels: Tensor, head: Callable[[Tensor], Tensor], chunk_size: int
    ) -> Tensor:
        total = hidden_states.new_zeros((), dtype=torch.float32)
        needs_grad, gradients = ctx.needs_input_grad[0], []
        for states, targets in zip(hidden_states.split(chunk_size), labels.split(chunk_size), strict=True):
            with torch.set_grad_enabled(needs_grad):
                states = states.detach().requires_grad_(needs_grad)
                logits = head(states)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            indices, is_label = (torch.arange(len(targets), device=targets.device), targets.clamp(min=0)), targets >= 0
            target_log_probs = log_probs[indices]
            total -= (target_log_probs * is_label).sum()
            if needs_grad:
                grad_logits = log_probs.exp_().index_put_(indices, target_log_probs.expm1()).to(logits.dtype)
                gradients.append(torch.autograd.grad(logits, states, grad_logits)[0] * is_label[:, None])
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.cat(ctx.saved_tensors) * grad_output, None, None, None


def compute_chunked_cross_entropy(
    hidden_states: Tensor, labels: Tensor, head: Callable[[Tensor], Tensor], vocab_size: int
) -> Tensor:
    """Return the summed loss of hidden_states [labels, hidden_size] under a frozen `head`. Ignores negative labels."""
    max_chunk_size = max(1, MAX_CHUNK_LOGITS.get(hidden_states.device.type, 1 << 25) // vocab_size)
    chunk_count = math.ceil(len(labels) / max_chunk_size)
    return _ChunkedCrossEntropyFunction.apply(hidden_states, labels, head, math.ceil(len(labels) / chunk_count))
