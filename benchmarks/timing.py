"""Timing, and the hardware's matmul throughput."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

lazy import torch

lazy from vlm_encoder.ops.hardware import resolve_dtype


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_seconds(function, device, repeats=1):
    """Return the shortest of `repeats` runs."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_interleaved(functions, device, repeats):
    """Return each function's median time after a warmup round. Interleaving spreads background load evenly."""
    rounds = [[measure_seconds(function, device) for function in functions.values()] for _ in range(1 + repeats)]
    return dict(zip(functions, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def measure_matmul_gflops(dtype, device):
    row_count = 65536 if device == "cuda" else 784
    x, weight = (torch.randn(count, 768, dtype=dtype, device=device) for count in (row_count, 3072))
    return 2e-9 * row_count * 768 * 3072 / measure_seconds(lambda: x @ weight.T, device, 5)


def select_peer_dtypes(device):
    """Return the dtypes to time the peer in. One whose matmuls are 2.5 times slower cannot be its best."""
    gflops = {dtype: measure_matmul_gflops(dtype, device) for dtype in (torch.float32, torch.bfloat16)}
    summary = ", ".join(f"{dtype}: {value:,.0f} GFLOP/s" for dtype, value in gflops.items())
    print(f"{summary}; ours runs in {resolve_dtype('auto', torch.device(device))}")
    return [dtype for dtype, value in gflops.items() if 2.5 * value > max(gflops.values())]
