"""The default encoder at `auto` and `int8`, against OpenVINO's defaults on the same weights and all twelve blocks.

pip install openvino
python -m benchmarks.runtimes IMAGE_DIRECTORY [--curve]
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.models import (
    create_vision_tower,
)
from benchmarks.timing import measure_interleaved
from vlm_encoder import VisionEncoder, defaults
from vlm_encoder.ops.int8 import Int8Linear
from vlm_encoder.ops.linear import PrepackedLinear


class LastHiddenState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = create_vision_tower("pretrained")

    def forward(self, pixels):
        return self.tower(pixels).last_hidden_state


class UnrotatedInt8Linear(Int8Linear):
    hadamard_block_size = 1

    def rotate_input(self, x):
        return x.to(self.dtype, copy=True)


class WideRotationInt8Linear(Int8Linear):
    hadamard_block_size = 128


class FloatDownProjectionLinear(Int8Linear):
    def __call__(self, x, activation=None):
        is_down_projection = len(self.weight) < x.shape[-1]
        return PrepackedLinear.__call__(self, x, activation) if is_down_projection else super().__call__(x, activation)


INT8_VARIANTS = {
    "int8, no rotation": UnrotatedInt8Linear,
    "int8, Hadamard blocks of 128": WideRotationInt8Linear,
    "int8, MLP's second layer in float": FloatDownProjectionLinear,
}


def run_ours(encoder, linear_class, pixels):
    with mock.patch("vlm_encoder.vision.encoder.Int8Linear", linear_class):
        return encoder(pixels).patches


def run_openvino(compiled, pixels):
    return torch.from_numpy(compiled(pixels.numpy())[0])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--curve", action="store_true", help="also time other accuracy and speed trade-offs of int8")
    arguments = parser.parse_args()
    sys.modules["openvino_telemetry"] = None  # it then sends no usage reports
    import openvino

    precisions = {"auto": "auto", "int8": "int8"} | dict.fromkeys(INT8_VARIANTS if arguments.curve else (), "int8")
    encoders = {name: VisionEncoder.from_pretrained(defaults.ENCODER, None, p, "cpu") for name, p in precisions.items()}
    image_processor = encoders["auto"].image_processor
    crops = [image_processor.load_pixels(path) for path in sorted(arguments.images.glob("*.jpg"))[-16:]]
    pixels, reference = (
        image_processor.normalize(image_processor.stack_crops(crops)).contiguous(),
        LastHiddenState().eval(),
    )
    expected = reference(pixels)
    for count in (16, 1):
        converted = openvino.convert_model(torch.export.export(reference, (pixels[:count],)))
        converted.reshape([count, *pixels.shape[1:]])
        runs = {"OpenVINO": partial(run_openvino, openvino.compile_model(converted, "CPU"), pixels[:count])}
        for name, encoder in encoders.items():
            runs[name] = partial(run_ours, encoder, INT8_VARIANTS.get(name, Int8Linear), pixels[:count])
        times = measure_interleaved(runs, "cpu", arguments.repeats * (1 if count > 1 else 6))
        for name, run in runs.items():
            cosine = torch.cosine_similarity(run(), expected[:count], dim=-1).mean()
            ratio = times["OpenVINO"] / times[name]
            print(f"{count} per batch, {name}: {count / times[name]:.1f} images/s, {ratio:.2f}x, cosine {cosine:.4f}")


if __name__ == "__main__":
    main()
