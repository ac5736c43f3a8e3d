"""Which parameters a run trains, and undoing what it changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import nn

from vlm_encoder import defaults
from vlm_encoder.connectors import Connector
from vlm_encoder.errors import InputError
from vlm_encoder.language.limits import get_embedding_size
from vlm_encoder.ops.patching import eval_mode, patch_attribute
from vlm_encoder.serialization.lora import LoraAdapter, create_lora_config
from vlm_encoder.serialization.parts import ModelParts, TowerName
from vlm_encoder.training.options import TrainOptions
from vlm_encoder.training.sharding import is_sharded

NEW_CONNECTOR_LR, TRAINED_CONNECTOR_LR, LORA_LR, FULL_LR = 2e-3, 2e-4, 2e-4, 2e-5


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[nn.Parameter]  # their order is that of optimizer.safetensors
    learning_rate: float


class TrainableSnapshot:
    """The connector, the adapters and every `requires_grad` flag, for undoing a run that applied no step."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._adapter_names = parts, set(parts.adapters)
        self._flags = [(parameter, parameter.requires_grad) for parameter in _iter_parameters(parts)]
        adapter_parameters = (p for adapter in parts.adapters.values() for p in adapter.get_parameters())
        tensors = [*parts.connector.parameters(), *parts.connector.buffers(), *adapter_parameters]
        self._values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        self._connector_buffers = dict(parts.connector.named_buffers())

    def restore(self) -> None:
        if any(map(is_sharded, _iter_parameters(self._parts))):
            return
        for name in self._parts.adapters.keys() - self._adapter_names:
            self._parts.adapters.pop(name).remove()
        for tensor, value in self._values:
            tensor.data = value.to(tensor.device)
        for path, buffer in self._connector_buffers.items():  # casting a module replaces its buffers
            owner, _, attribute = path.rpartition(".")
            setattr(self._parts.connector.get_submodule(owner), attribute, buffer)
        for parameter, requires_grad in self._flags:
            parameter.requires_grad_(requires_grad)


def _iter_parameters(parts: ModelParts) -> Iterator[nn.Parameter]:
    return nn.ModuleList([parts.require_encoder(), parts.connector, parts.lm]).parameters()


def prepare_trainable_modules(parts: ModelParts, options: TrainOptions) -> None:
    """Make the lasting changes that `options` ask for: add LoRA, and cast what is fully fine-tuned to float32."""
    if "lm" in options.full_towers and getattr(parts.lm, "is_quantized", False):
        raise InputError("a quantized LM cannot be fully fine-tuned; use lora")
    for name in options.lora_towers:
        tower, targets = parts.get_tower(name), getattr(options, f"{name}_targets")
        if name not in parts.adapters:
            config = create_lora_config(tower, name, options.lora_rank or defaults.LORA_RANK, targets)
            parts.adapters[name] = LoraAdapter(tower, config)
        adapter = parts.adapters[name]
        if options.lora_rank not in (None, adapter.config.r) or (targets and not adapter.has_targets(targets)):
            raise InputError(
                f"the {name} already has a LoRA of another rank or on other layers; "
                "omit those options to continue training it, or merge it first"
            )
    for name in options.full_towers:
        if name in parts.adapters:
            parts.adapters.pop(name).merge()
        parts.get_tower(name).float()
    parts.connector.float()


def _get_default_lora_lr(tower_name: TowerName, embedding_size: int) -> float:
    """LLaVA's rate at its hidden size of 4,096, increased for a smaller LM."""
    return LORA_LR * (min(max((4096 / embedding_size) ** 0.75, 1), 5) if tower_name == "lm" else 1)


def create_parameter_groups(parts: ModelParts, options: TrainOptions, is_new_connector: bool) -> list[ParameterGroup]:
    is_builtin = type(parts.connector) is Connector  # a custom connector keeps its frozen parameters frozen
    parameters = [parameter for parameter in parts.connector.parameters() if is_builtin or parameter.requires_grad]
    groups = [
        ParameterGroup(parameters, options.lr or (NEW_CONNECTOR_LR if is_new_connector else TRAINED_CONNECTOR_LR))
    ]
    for name in options.trained_towers:
        is_lora = name in options.lora_towers
        parameters = parts.adapters[name].get_parameters() if is_lora else list(parts.get_tower(name).parameters())
        default_lr = _get_default_lora_lr(name, get_embedding_size(parts.lm)) if is_lora else FULL_LR
        groups.append(ParameterGroup(parameters, getattr(options, f"{name}_lr") or options.lr or default_lr))
    if not any(group.parameters for group in groups):
        raise InputError("the connector has no trainable parameters, and neither lora nor full is set")
    return [group for group in groups if group.parameters]


@contextmanager
def enable_training(parts: ModelParts, groups: list[ParameterGroup], uses_checkpointing: bool) -> Iterator[None]:
    """Inside this block only `groups` require gradients, they are float32, and dropout is disabled."""
    with ExitStack() as stack:
        for parameter in _iter_parameters(parts):
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for parameter in (parameter for group in groups for parameter in group.parameters):
            parameter.data, parameter.grad = parameter.data.float(), None
            parameter.requires_grad_(True)
        for module in (parts.require_encoder(), parts.connector, parts.lm):
            stack.enter_context(eval_mode(module))
        stack.enter_context(patch_attribute(parts.require_encoder(), "gradient_checkpointing", uses_checkpointing))
        yield
