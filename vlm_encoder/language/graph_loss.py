"""A small batch's forward and backward pass through the LM, as one CUDA graph."""

import torch
from torch import Tensor

from vlm_encoder.language.limits import get_embedding_size
from vlm_encoder.language.loss import LogitTransform, compute_loss_sum
from vlm_encoder.language.runner import LMInputs, LMRunner
from vlm_encoder.ops.autograd import AutogradContext
from vlm_encoder.ops.cuda_graphs import CUDAGraphRunner
from vlm_encoder.ops.hardware import autocast
from vlm_encoder.ops.varlen_attention import VarlenMetadata

# Above this value of tokens * hidden_size**2, kernels take longer to run than to launch, and a graph gains nothing.
MAX_GRAPH_WORK = 25 * 10**9


class CUDAGraphLoss:
    """`compute_loss_sum` for the `bucketed_varlen` layout. Only the values of the LM's weights may change."""

    def __init__(
        self, runner: LMRunner, logit_transform: LogitTransform | None, dtype: torch.dtype, max_tokens: int
    ) -> None:
        self.max_tokens = min(max_tokens, MAX_GRAPH_WORK // get_embedding_size(runner.lm) ** 2)
        self.runner, self.logit_transform, self.dtype = runner, logit_transform, dtype
        self.trainable_parameters = [parameter for parameter in runner.lm.parameters() if parameter.requires_grad]
        self.graph_runner = CUDAGraphRunner(self._compute_loss_and_gradients)

    def __call__(self, inputs: LMInputs, labels: Tensor) -> Tensor:
        attention = inputs.attention
        assert isinstance(attention, VarlenMetadata) and inputs.position_ids is not None
        tensors = inputs.inputs_embeds.detach(), inputs.logit_indices, inputs.position_ids, labels
        segments = attention.key_indices, attention.cu_seqlens_q, attention.cu_seqlens_k
        with self.runner.lock:
            results = self.graph_runner(*tensors, *segments, max_seqlen=attention.max_seqlen)
        return _PrecomputedGradient.apply(results, inputs.inputs_embeds, *self.trainable_parameters)

    def _compute_loss_and_gradients(
        self,
        inputs_embeds: Tensor,
        logit_indices: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        *segments: Tensor,
        max_seqlen: int,
    ) -> list[Tensor]:
        inputs_embeds = inputs_embeds.detach().requires_grad_()
        attention = VarlenMetadata(segments[0], segments[1], segments[2], max_seqlen)
        inputs = LMInputs(inputs_embeds, logit_indices, position_ids, attention)
        # Autograd binds a leaf to the first stream that uses it, and a capture runs on its own stream.
        with self.runner.detach_parameters(self.trainable_parameters) as parameters:
            with autocast(self.dtype, inputs_embeds.device):
                loss, _ = compute_loss_sum(self.runner, inputs, labels, self.logit_transform)
            embeds_gradient, *gradients = torch.autograd.grad(
                loss, [inputs_embeds, *parameters], materialize_grads=True
            )
        return [loss.detach(), embeds_gradient, torch.cat([loss.new_empty(0), *(g.flatten() for g in gradients)])]


class _PrecomputedGradient(torch.autograd.Function):
    """Attaches a loss and its already computed gradients to the autograd graph."""

    @staticmethod
    def forward(ctx: AutogradContext, results: list[Tensor], inputs_embeds: Tensor, *parameters: Tensor) -> Tensor:
        ctx.state = results[1:], [parameter.shape for parameter in parameters]
        return results[0]

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients, shapes = ctx.state
        embeds_gradient, flat_gradient = (gradient * grad_output for gradient in gradients)
        chunks = flat_gradient.split([shape.numel() for shape in shapes])
        return None, embeds_gradient, *(chunk.view(shape) for chunk, shape in zip(chunks, shapes, strict=True))
