"""Reading large files, decoding large images, and rejecting input past the limits.

python -m benchmarks.data [rows] [start] [limits] [decoding --images DIRECTORY]
"""

import argparse
import io
import json
import random
import resource
import struct
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
lazy import torch
lazy import transformers

from benchmarks.timing import measure_seconds, run_in_subprocess
from vlm_encoder import InputError, defaults, load_image, read_samples
lazy from benchmarks.models import create_lm_and_tokenizer, create_vision_tower
lazy from vlm_encoder import VisionEncoder, VisionLanguageModel, train


def write_llava(path, rows, images):
    """Like LLaVA-1.5's mix of 665,000: five exchanges and 1.5 kB a row on average."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["a", "dog", "runs", "across", "grass"], k=rng.randint(3, 45))) for _ in range(999)]
    dialogues = []
    for _ in range(1000):
        turns = [{"from": speaker, "value": rng.choice(texts)} for speaker in ("human", "gpt") * rng.randint(1, 9)]
        turns[0]["value"] = "<image>\n" + turns[0]["value"]
        dialogues.append(json.dumps(turns))
    with path.open("w") as file:
        for row in range(rows):
            file.write(",\n" if row else "[")
            file.write(f'{{"id": {row}, "image": "{row % images:012}.jpg", "conversations": {dialogues[row % 1000]}}}')
        file.write("]")


def measure_reading(path):
    start = time.perf_counter()
    samples = read_samples(path)
    return len(samples), time.perf_counter() - start, psutil.Process().memory_info().rss / 1e6


def benchmark_rows(directory, arguments):
    for count in arguments.rows:
        write_llava(path := directory / "llava.json", count, count // 2)
        row_count, seconds, resident = run_in_subprocess(measure_reading, path)
        print(
            f"{row_count:,} rows, {path.stat().st_size / 1e6:,.0f} MB: {seconds:.1f} s, {resident:.0f} MB resident",
            flush=True,
        )


def measure_first_step(directory):
    create_vision_tower("tiny").save_pretrained(directory / "encoder")
    lm, tokenizer = create_lm_and_tokenizer("tiny", torch.float32, "cpu")
    vlm = VisionLanguageModel.from_parts(directory / "encoder", lm, tokenizer=tokenizer)
    summary = train(vlm, directory / "pairs.jsonl", directory / "run", steps=1, cache=False)
    return summary.seconds, resource.getrusage(0).ru_maxrss / 1e3


def benchmark_start(directory, arguments):
    for index in range(1000):
        Image.effect_noise((32, 32), 50).save(directory / f"{index}.jpg")
    with (directory / "pairs.jsonl").open("w") as file:
        for row in range(max(arguments.rows)):
            file.write(f'{{"image": "{row % 1000}.jpg", "caption": "Dog number {row} runs across the grass."}}\n')
    seconds, peak = run_in_subprocess(measure_first_step, directory)
    print(f"{max(arguments.rows):,} pairs of 1,000 images: first step done after {seconds:.0f} s, peak {peak:.0f} MB")


def measure_rejection(path):
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
    start = time.perf_counter()
    try:
        (load_image if path.suffix == ".png" else read_samples)(path)
    except InputError as error:
        return f"{time.perf_counter() - start:.2f} s: {str(error).replace(str(path.parent), '')}"
    return "NOT REJECTED"


def benchmark_limits(directory, arguments):
    Image.new("1", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    png = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + png[24:29]
    unterminated = {"row.jsonl": b'{"caption": "', "row.json": b'[{"caption": "', "row.csv": b"image,caption\na.jpg,"}
    small = {"deep.json": b"[" * 10**7, "deep.jsonl": b'{"a":' * 10**6}
    small["huge.png"] = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for name, prefix in (unterminated | small).items():
        with (directory / name).open("wb") as file:
            file.write(prefix)
            if name in unterminated:
                file.truncate(3 * 10**9)
        print(run_in_subprocess(measure_rejection, directory / name))


def benchmark_decoding(directory, arguments):
    """Mosaics of real images, which have detail at every scale, as 4000x3000 JPEGs."""
    sources, rng, paths = sorted(Path(arguments.images).iterdir()), random.Random(0), []
    for index, tiles_per_side in enumerate((1, 1, 1, 2, 2, 4, 8, 16)):
        mosaic = Image.new("RGB", (4000, 3000))
        size = 4000 // tiles_per_side, 3000 // tiles_per_side
        for cell in range(tiles_per_side**2):
            mosaic.paste(
                load_image(rng.choice(sources)).resize(size),
                (cell % tiles_per_side * size[0], cell // tiles_per_side * size[1]),
            )
        noise = np.random.default_rng(index).integers(-4, 5, (3000, 4000, 1), dtype=np.int16)
        Image.fromarray((np.asarray(mosaic) + noise).clip(0, 255).astype(np.uint8)).save(
            directory / f"{index}.jpg", quality=90
        )
        paths.append(directory / f"{index}.jpg")
    encoder = VisionEncoder.from_pretrained(defaults.ENCODER, precision="float32")
    processor = transformers.SiglipImageProcessorPil.from_pretrained(defaults.ENCODER)

    def preprocess(path):
        image_processor = encoder.image_processor
        return image_processor.normalize(image_processor.stack_crops([image_processor.load_pixels(path)]))

    our_seconds = measure_seconds(lambda: [preprocess(path) for path in paths], "cpu", 2)
    peer_seconds = measure_seconds(
        lambda: [processor(Image.open(path), return_tensors="pt") for path in paths], "cpu", 2
    )
    small, full = encoder.encode(paths).patches, encoder.encode([load_image(path) for path in paths]).patches
    cosines = torch.cosine_similarity(small, full, dim=-1).mean(1)
    our_ms, peer_ms = (1e3 * seconds / len(paths) for seconds in (our_seconds, peer_seconds))
    print(f"12 megapixels: {our_ms:.0f} ms; transformers {peer_ms:.0f} ms; {peer_ms / our_ms:.1f}x")
    print(f"cosine to a full decode: mean {cosines.mean():.4f}, worst image {cosines.min():.4f}")


def main(argv=None):
    parts = {
        "rows": benchmark_rows,
        "start": benchmark_start,
        "limits": benchmark_limits,
        "decoding": benchmark_decoding,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 665_000, 1_000_000])
    parser.add_argument("--images", help="a directory of images")
    arguments = parser.parse_args(argv)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory), arguments)


if __name__ == "__main__":
    main()
