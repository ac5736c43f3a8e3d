"""Pixels to features, against transformers on the same weights and the same blocks.

python -m benchmarks.encoding [--device cuda] [--cases base:224 large:448] [--compile]
"""

import argparse
from functools import partial

import torch
import transformers

from benchmarks.models import (
    SHAPES,
    create_vision_config,
)
from benchmarks.timing import measure_interleaved, select_peer_dtypes
from vlm_encoder import VisionEncoder

SIZES = {
    "tiny": SHAPES["tiny"][0],
    "base": SHAPES["default"][0],
    "large": create_vision_config(1024, 24, 16, 4096, 16, 224),
}


def run_in_batches(model, pixels, size):
    return [model(batch) for batch in pixels.split(size)]


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", nargs="+", default=["base:224", "base:448", "large:224", "large:448"])
    parser.add_argument("--images", type=int, help="at 224 pixels; default 16, or 256 on a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time the peer under torch.compile")
    arguments = parser.parse_args(argv)
    device, dtypes = arguments.device, select_peer_dtypes(arguments.device)
    for case in arguments.cases:
        size, side = case.split(":")
        side = int(side)
        peer = transformers.SiglipVisionModel(
            transformers.SiglipVisionConfig(**SIZES[size] | {"image_size": side}, vision_use_head=False)
        )
        ours = VisionEncoder.from_module(peer, layer=None, device=device)
        count = max(1, (arguments.images or (256 if device == "cuda" else 16)) * 224**2 // max(side, 224) ** 2)
        pixels = torch.randn(count, 3, side, side, device=device)
        runs = {"ours": (ours, pixels, count)}
        for dtype in dtypes:
            model = transformers.SiglipVisionModel(peer.config).eval().to(device, dtype)
            model.load_state_dict(peer.state_dict())
            for batch in {count, max(count // 4, 1)}:
                runs[f"{dtype}, {batch} per batch"] = model, pixels.to(dtype), batch
            if arguments.compile:
                runs[f"{dtype}, compiled"] = torch.compile(model), pixels.to(dtype), count
        times = measure_interleaved(
            {name: partial(run_in_batches, *run) for name, run in runs.items()}, device, arguments.repeats
        )
        rates = {name: count / time for name, time in times.items()}
        our_rate = rates.pop("ours")
        best = max(rates, key=rates.get)
        print(
            f"{case}: {our_rate:.2f} images/s; transformers {rates[best]:.2f} ({best}); {our_rate / rates[best]:.2f}x"
        )


if __name__ == "__main__":
    main()
