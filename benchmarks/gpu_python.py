"""Time the Python that a packed layer runs on a GPU for each decoded token. This needs Triton, but no GPU.

    python benchmarks/gpu_python.py [--rows 1 16] [PRESET ...]

A 4096 x 4096 layer's `forward` is timed on the CPU, with a function that does nothing in place of each compiled
program. So a figure includes the allocation of the output and of scratch tensors, and leaves out Triton's launcher
and the driver. It is the least CPU time of many short runs, which other processes disturb least.
"""

import argparse
import time
import timeit
from collections import defaultdict
from functools import partial
from unittest import mock

import torch

from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.kernels import first_use
from hf_quant_plugin.kernels.devices.cpu import Cpu
from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.linear import TritonKernel
from hf_quant_plugin.nn.linear import PackedLinear

WIDTH = 4096
CALLS, RUNS = 200, 200


def pretend_to_launch(launcher: launch.Launcher, *arguments: object) -> None:
    """Leave a launcher as its first launch on a GPU does, but with a program that does nothing."""
    launcher._compiled = defaultdict(lambda: lambda *arguments: None)


def microseconds(preset: str, rows: int) -> float:
    """The time of one call of a preset's layer, on this many rows of bfloat16."""
    scheme = PRESETS[preset]
    specs = tensor_specs(scheme, WIDTH, WIDTH, torch.bfloat16)
    layer = PackedLinear(scheme, {name: torch.empty(size, dtype=dtype) for name, (size, dtype) in specs.items()}, WIDTH)
    call = partial(layer.forward, torch.empty(rows, 1, WIDTH, dtype=torch.bfloat16))
    with (
        mock.patch.object(Cpu, "kernels", lambda *_, **__: [TritonKernel]),
        mock.patch.object(first_use, "run_trial", lambda *_: None),
        mock.patch.object(launch, "hardware", lambda _: launch.Hardware(132, 90)),
        mock.patch.object(launch.Launcher, "__call__", pretend_to_launch),
        torch.no_grad(),
    ):
        call()
        return min(timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=RUNS)) / CALLS * 1e6


def main() -> None:
    """Print the times of the presets on the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=["W4A16", "W8A8", "FP8_DYNAMIC", "NVFP4"], metavar="PRESET")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    args = parser.parse_args()
    if unknown := set(args.presets) - PRESETS.keys():
        parser.error(f"there is no preset {min(unknown)}; choose from {', '.join(PRESETS)}")
    print(f"| Preset | {' | '.join(f'µs for {rows} x {WIDTH}' for rows in args.rows)} |")
    print(f"|{'---|' * (1 + len(args.rows))}")
    for preset in args.presets:
        print(f"| {preset} | {' | '.join(f'{microseconds(preset, rows):.1f}' for rows in args.rows)} |")


if __name__ == "__main__":
    main()
