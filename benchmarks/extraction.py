"""`extract` from JPEG files against the encoder alone, and its memory on few and many images.

python -m benchmarks.extraction IMAGE_DIRECTORY
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import measure_seconds, run_in_subprocess
from vlm_encoder import VisionEncoder, VisionLanguageModel, defaults, extract


def measure_peak_megabytes(paths):
    """Layer 0 gives features of the full size without the time that the blocks take."""
    with tempfile.TemporaryDirectory() as directory:
        extract(VisionEncoder.from_pretrained(defaults.ENCODER, layer=0), paths, directory)
    return resource.getrusage(0).ru_maxrss / 1e3


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--timed", type=int, default=96)
    arguments = parser.parse_args()
    paths = sorted(arguments.images.glob("*.jpg"))
    for count in (len(paths) // 10, len(paths)):
        print(f"{count:,} images: peak {run_in_subprocess(measure_peak_megabytes, paths[:count]):.0f} MB")
    vlm, timed = VisionLanguageModel.from_parts(), paths[: arguments.timed]
    encoder = vlm.encoder
    pixel_values = encoder.image_processor.stack_crops([vlm.processor.load_pixels(path) for path in timed])
    encoder(pixel_values[: encoder.batch_size])
    encoder_seconds = measure_seconds(lambda: encoder(pixel_values), vlm.device)
    with tempfile.TemporaryDirectory() as directory:
        extract_seconds = measure_seconds(lambda: extract(vlm, timed, directory), vlm.device)
    encoder_rate, extract_rate = len(timed) / encoder_seconds, len(timed) / extract_seconds
    print(f"encoder alone {encoder_rate:.2f} images/s; extract {extract_rate:.2f}; {extract_rate / encoder_rate:.0%}")


if __name__ == "__main__":
    main()
