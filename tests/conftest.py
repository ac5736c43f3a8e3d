import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HOME

from tests import tiny
from vlm_encoder import VisionLanguageModel, train
from vlm_encoder.cli.app import main
from vlm_encoder.data.synthetic import generate_shape_images

transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def isolated_process_state(tmp_path, monkeypatch, request):
    """Use a temporary feature cache, and one thread, on which tiny models run fastest."""
    cache_directory = tmp_path / "default-cache"
    monkeypatch.setattr("vlm_encoder.storage.cache_directory.get_default_cache_directory", lambda: cache_directory)
    thread_count = torch.get_num_threads()
    if not request.node.get_closest_marker("hub"):
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The directories of a tiny encoder and a tiny LM."""
    directory = tmp_path_factory.mktemp("bases")
    tiny.create_siglip().save_pretrained(directory / "encoder")
    tiny.create_lm().save_pretrained(directory / "lm")
    tiny.create_tokenizer().save_pretrained(directory / "lm")
    return directory / "encoder", directory / "lm"


@pytest.fixture(scope="session")
def create_vlm(bases):
    def create_model(encoder=bases[0], lm=bases[1], **options):
        defaults = {"precision": "float32", "device": "cpu", "tokenizer": bases[1]}
        return VisionLanguageModel.from_parts(encoder, lm, **defaults | options)

    return create_model


@pytest.fixture
def vlm(create_vlm):
    return create_vlm()


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A JSON Lines file of 16 synthetic images with two captions each."""
    directory = tmp_path_factory.mktemp("pairs")
    rows = []
    for index, item in enumerate(generate_shape_images(16, seed=0)):
        item.image.resize((48, 40)).save(directory / f"{index}.png")
        captions = item.caption, f"It is a {item.shape} in {item.color}" + ", really" * (index % 3)
        rows += [{"image": f"{index}.png", "caption": caption} for caption in captions]
    (directory / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory / "pairs.jsonl"


@pytest.fixture(scope="session")
def images(pairs):
    return [pairs.parent / f"{index}.png" for index in range(16)]


@pytest.fixture(scope="session")
def trained(create_vlm, pairs, tmp_path_factory):
    """The directory of a finished run."""
    directory = tmp_path_factory.mktemp("trained") / "model"
    train(create_vlm(), pairs, directory, steps=20, cache=False)
    return directory


@pytest.fixture
def environment(tmp_path):
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path / "xdg"), "HF_HOME": HF_HOME, "OMP_NUM_THREADS": "1"}


@pytest.fixture
def run_python(environment):
    """Run Python in a new process, and return its stdout."""

    def run_process(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, **options)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run_process


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line in this process, and return (exit code, stdout, stderr)."""

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["vlm-encoder", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        return (1, stdout, stderr + code) if isinstance(code, str) else (code or 0, stdout, stderr)

    return run_command
