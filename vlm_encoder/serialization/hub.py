"""Uploading a model to the Hugging Face Hub."""

import tempfile
from pathlib import Path

lazy from huggingface_hub import HfApi

from vlm_encoder.errors import InputError
from vlm_encoder.serialization.model_card import write_model_card
from vlm_encoder.serialization.parts import ModelParts
from vlm_encoder.serialization.saving import save_model


def push_model(parts: ModelParts, repo_id: str, private: bool, token: str | None) -> str:
    """Upload a new save. A run directory is never uploaded, because it contains samples and local paths."""
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "model")
        save_model(parts, directory, portable=True)
        write_model_card(directory)
        repository = api.create_repo(repo_id, private=private, exist_ok=True)
        if private and not api.repo_info(repository.repo_id).private:
            raise InputError(f"{repository.repo_id} already exists and is public; pass private=False to upload to it")
        api.upload_folder(repo_id=repository.repo_id, folder_path=directory, delete_patterns="weights-1/*")
    return str(repository)
