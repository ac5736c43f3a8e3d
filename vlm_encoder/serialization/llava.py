"""Importing a LlavaForConditionalGeneration checkpoint."""

from dataclasses import replace

import torch
lazy import transformers

from vlm_encoder.connectors import Connector, ConnectorConfig
from vlm_encoder.errors import InputError, summarize_error
from vlm_encoder.language.limits import get_max_position_count
from vlm_encoder.language.loading import load_tokenizer
from vlm_encoder.processing.chat_tokenizer import ChatTokenizer
from vlm_encoder.processing.image_processor import ResizeMode
from vlm_encoder.processing.processor import Processor
from vlm_encoder.serialization.assembly import LoadOptions
from vlm_encoder.serialization.parts import ModelParts
from vlm_encoder.storage.model_source import ModelSource
from vlm_encoder.vision.encoder import VisionEncoder
from vlm_encoder.vision.vit import ViT


def is_llava(source: ModelSource) -> bool:
    return (source.read_json("config.json") or {}).get("model_type") == "llava"


def read_llava(source: ModelSource, options: LoadOptions) -> ModelParts:
    hub_options = {"revision": source.revision, "trust_remote_code": False}
    try:
        llava, loading_info = transformers.LlavaForConditionalGeneration.from_pretrained(
            source.name, dtype=options.dtype, use_safetensors=True, output_loading_info=True, **hub_options
        )
        if missing_keys := [name for name in loading_info["missing_keys"] if "vision_tower" not in name]:
            raise ValueError(f"it lacks the tensor {min(missing_keys)}")
        llava_processor = transformers.AutoProcessor.from_pretrained(source.name, **hub_options)
    except Exception as error:  # transformers, safetensors and the Hub client each have their own exception types
        raise InputError(f"{source.name} cannot be loaded as Llava: {summarize_error(error)}") from error
    config, image_processor = llava.config, llava_processor.image_processor
    resize_mode: ResizeMode = "crop" if getattr(image_processor, "do_center_crop", False) else "squash"
    resize_mode = "pad" if getattr(image_processor, "do_pad", False) else resize_mode
    encoder = VisionEncoder.from_pretrained(
        source, config.vision_feature_layer, options.precision, options.device, fit=resize_mode
    )
    tower, drops_class_token = encoder.towers[0], config.vision_feature_select_strategy == "default"
    projects_patches = isinstance(tower, ViT) and tower.config.prefix_token_count == drops_class_token
    if not projects_patches or config.projector_hidden_act != "gelu":
        raise InputError(f"{source.name}: only a Llava that passes a ViT's patches alone to a GELU MLP is supported")

    projector = llava.model.multi_modal_projector
    connector_config = ConnectorConfig.from_defaults(
        encoder.hidden_size, projector.linear_2.out_features, encoder.grid, connector_type="mlp"
    )
    connector = Connector(replace(connector_config, hidden_size=projector.linear_1.out_features))
    for target, original in ((connector.hidden, projector.linear_1), (connector.output, projector.linear_2)):
        target.load_state_dict({"bias": torch.zeros(original.out_features)} | original.state_dict())

    with torch.device("meta"):
        lm = transformers.AutoModelForCausalLM.from_config(config.text_config)
    setattr(lm, lm.base_model_prefix, llava.model.language_model)
    lm.set_output_embeddings(llava.lm_head)
    lm.config.tie_word_embeddings = llava.lm_head.weight is lm.get_input_embeddings().weight
    lm.name_or_path, lm.generation_config = "", llava.generation_config
    tokenizer = load_tokenizer(source)
    tokenizer.chat_template = llava_processor.chat_template or tokenizer.chat_template
    processor = Processor(
        ChatTokenizer(tokenizer, llava_processor.image_token if llava_processor.chat_template else None),
        encoder.image_processor,
        connector_config.visual_token_count,
        max_position_count=get_max_position_count(lm),
    )
    return ModelParts(
        encoder, connector.to(options.device), lm.to(options.device).requires_grad_(False).eval(), processor
    )
