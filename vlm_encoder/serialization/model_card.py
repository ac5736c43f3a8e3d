"""The model card. It contains no sample and no local path, so it is safe to publish."""

from pathlib import Path

from vlm_encoder.storage.atomic import write_text
from vlm_encoder.storage.manifest import MODEL_MANIFEST


def _describe_source(source: dict[str, str] | None) -> str:
    return "saved with this model" if source is None else source["name"] if source["revision"] else "a local model"


def write_model_card(directory: Path, training_summary: str = "") -> None:
    config = MODEL_MANIFEST.read(directory)
    encoder_sources, lm_source = config["encoder"]["sources"] or [None], config["lm"]["source"]
    hub_names = [source["name"] for source in [*encoder_sources, lm_source] if source and source["revision"]]
    lines = [
        "---",
        "library_name: vlm-encoder",
        "pipeline_tag: image-text-to-text",
        *([f"base_model: [{', '.join(hub_names)}]"] if hub_names else []),
        "---",
        "# A vision-language model made with vlm-encoder",
        "",
        "| part | |",
        "|---|---|",
        f"| encoder | {' + '.join(map(_describe_source, encoder_sources))} |",
        f"| connector | {config['connector']['kind']}, {config['connector']['tokens']} tokens |",
        f"| language model | {_describe_source(lm_source)} |",
        f"| LoRA | {', '.join(config['adapters']) or 'none'} |",
        "",
        *([training_summary, ""] if training_summary else []),
        "```python",
        "from vlm_encoder import VisionLanguageModel",
        "",
        'vlm = VisionLanguageModel.from_pretrained("this directory or Hub id")',
        'print(vlm.caption(["photo.jpg"]))',
        "```",
        "",
        "The licenses of the base models and of the training data apply.",
    ]
    write_text(directory / "README.md", "\n".join(lines) + "\n")
