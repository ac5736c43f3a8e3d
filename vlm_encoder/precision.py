"""The `precision` option. Does not import torch."""

from typing import Literal, get_args

from vlm_encoder.options import Option

Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
PRECISION_OPTION = Option(
    "auto, float32, bfloat16, float16, or int8 for the encoder on a CPU.", "Hardware", cli_type=str | None
)
