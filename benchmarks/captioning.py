"""Captioning files, against transformers' batched `generate` on the same model, exported.

python -m benchmarks.captioning [MODEL IMAGE_DIRECTORY] [--device cuda] [--beams 3] [--compile] [--gguf DIRECTORY]

Without a model, the weights are random, of the default shapes, and every caption runs to `--tokens`.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.llama_cpp import serve_model
from benchmarks.models import (
    create_lm_and_tokenizer,
    create_random_samples,
    create_vision_tower,
)
from benchmarks.timing import measure_interleaved, select_peer_dtypes
from vlm_encoder import VisionLanguageModel, defaults, export
from vlm_encoder.ops.hardware import resolve_dtype


def caption_with_transformers(model, processor, prompt, batch_size, paths, max_new_tokens, **options):
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    text, captions = processor.apply_chat_template([message], add_generation_prompt=True), []
    for start in range(0, len(paths), batch_size):
        images = [Image.open(path) for path in paths[start : start + batch_size]]
        inputs = processor(images=images, text=[text] * len(images), return_tensors="pt").to(model.device, model.dtype)
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
        captions += processor.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return captions


def create_random_model(arguments, directory):
    lm, tokenizer = create_lm_and_tokenizer(
        arguments.shapes, resolve_dtype("auto", torch.device(arguments.device)), arguments.device
    )
    tower = create_vision_tower(arguments.shapes)
    create_random_samples(directory, arguments.count)
    return VisionLanguageModel.from_parts(tower, lm, tokenizer=tokenizer), directory


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("images", nargs="?", type=Path)
    parser.add_argument("--shapes", choices=["tiny", "default"], default="default")
    parser.add_argument("--count", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=defaults.CAPTION_MAX_NEW_TOKENS)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64], help="the sizes to try for the peer")
    parser.add_argument("--compile", action="store_true", help="also time the peer with a static, compiled cache")
    parser.add_argument("--gguf", type=Path, help="the model's converted GGUF export, to time llama.cpp's first token")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
    if arguments.model and not arguments.images:
        parser.error("pass a directory of images with the model")
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.model:
            vlm, images = (
                VisionLanguageModel.from_pretrained(arguments.model, device=arguments.device),
                arguments.images,
            )
        else:
            vlm, images = create_random_model(arguments, Path(temporary_directory))
        paths, directory = sorted(images.glob("*.jpg"))[-arguments.count :], Path(temporary_directory, "peer")
        runs = {"ours": partial(vlm.caption, num_beams=arguments.beams)}
        export(vlm, directory)
        processor = transformers.AutoProcessor.from_pretrained(directory)
        for dtype in select_peer_dtypes(arguments.device):
            model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=dtype).to(
                arguments.device
            )
            peer = partial(caption_with_transformers, model, processor, vlm.prompt, num_beams=arguments.beams)
            runs |= {f"{dtype}, {batch_size} per batch": partial(peer, batch_size) for batch_size in arguments.batches}
            if arguments.compile:
                runs[f"{dtype}, compiled"] = partial(peer, arguments.batches[-1], cache_implementation="static")

        def measure_sides(sides, images, max_new_tokens, repeats):
            return measure_interleaved(
                {name: partial(run, images, max_new_tokens) for name, run in sides.items()}, arguments.device, repeats
            )

        with ExitStack() as stack:
            llama_cpp_runs = (
                {"llama.cpp": stack.enter_context(serve_model(arguments.gguf, vlm))} if arguments.gguf else {}
            )
            for name, time in measure_sides(runs | llama_cpp_runs, paths[:1], 1, 9).items():
                print(f"{name}: first token of one image after {1000 * time:.0f} ms")
        durations = measure_sides(runs, paths, arguments.tokens, arguments.repeats)
    for name, time in durations.items():
        print(f"{name}: {len(paths) / time:.1f} images/s, {time / durations['ours']:.2f}x our duration")


if __name__ == "__main__":
    main()
