"""Run the GPU's tests and its most telling benchmarks, and print one table to paste into a report.

    make test-gpu

It takes up to 8 minutes, and leaves out what would take longer. Weights are random, so nothing is downloaded.
The goals are those for an H100. The exit status is 1 if a test or a benchmark fails, and not if a goal is missed.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import gpu
import psutil
import torch

from hf_quant_plugin import FallbackWarning, quantize
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.make.options import Options

TESTS = ["tests/gpu", "tests/kernels/test_triton.py"]
#: The least speedup over bfloat16 that is aimed at, by scheme and number of rows.
GOALS = {("W4A16", 1): 2.5, ("W4A16", 16): 2.0, ("W8A8", 1): 1.6, ("FP8_DYNAMIC", 1): 1.6}
LEAST_SPEEDUP, MODEL_SPEEDUP, MOST_MINUTES = 0.85, 1.8, 15
BLOCKS = gpu.LLAMA["num_hidden_layers"]


class Row(NamedTuple):
    """One line of the table."""

    figure: str
    measured: str
    goal: str = ""
    #: "yes" or "no" for a goal, and "failed" for an error.
    met: str = ""


def speedup_row(figure: str, speedup: float, detail: str, goal: float | None) -> Row:
    """The row of a speedup, with its goal if it has one."""
    if goal is None:
        return Row(figure, f"{speedup:.2f}x ({detail})")
    return Row(figure, f"{speedup:.2f}x ({detail})", f"{goal}x", "yes" if speedup >= goal else "no")


def run_tests(arguments: list[str], seconds: float) -> Iterator[Row]:
    """Run pytest for at most this long, and give the count of its results and the first failures."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *arguments]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    root = Path(__file__).parents[1]
    with tempfile.NamedTemporaryFile("w", prefix="hf-quant-gpu-tests-", suffix=".log", delete=False) as log:
        process = psutil.Popen(command, cwd=root, env=offline, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            status = None
            for member in [*process.children(recursive=True), process]:
                member.kill()
    # Each test has one line with its name and its result, in either order. The summary below repeats the failures.
    lines = Path(log.name).read_text().partition(" short test summary ")[0].splitlines()
    results = [
        (found[0], line) for line in lines if "::" in line and (found := re.search(r"\b(PASSED|FAILED|ERROR)\b", line))
    ]
    failures = [re.search(r"tests/\S+", line)[0] for result, line in results if result != "PASSED"]
    counts = f"{len(results) - len(failures)} passed, {len(failures)} failed"
    if failures or status not in (0, None):
        yield Row("Tests", f"{counts}; see {log.name}", "all pass", "failed")
    elif status is None:
        yield Row("Tests", f"{counts}; the rest were left out for lack of time", "all pass", "no")
    else:
        yield Row("Tests", counts, "all pass", "yes")
    yield from (Row("Failed test", name.replace("|", "/")) for name in failures[:10])


def time_layers(args: argparse.Namespace, dense: list[float], name: str) -> Iterator[Row]:
    """One Linear against bfloat16, whose times `dense` holds once they are measured."""
    dense[:] = dense or gpu.time_layer(args, gpu.DENSE)
    *times, eager = gpu.time_layer(args, name)
    speedups = {}
    for rows, own, base in zip(args.rows, times, dense, strict=False):
        speedups[rows] = base / own
        if (name, rows) in GOALS:
            figure = f"{name}, {rows} row{'' if rows == 1 else 's'}"
            yield speedup_row(figure, base / own, f"{own:.1f} against {base:.1f} µs", GOALS[name, rows])
    each = ", ".join(f"{rows}: {speedup:.2f}" for rows, speedup in speedups.items())
    yield speedup_row(f"{name}, the worst number of rows", min(speedups.values()), each, LEAST_SPEEDUP)
    yield speedup_row(f"{name}, 1 row without a graph", dense[-1] / eager, f"{eager:.1f} µs", None)


def time_decoding(args: argparse.Namespace, way: str) -> Iterator[Row]:
    """A whole model in W4A16 against bfloat16."""
    dense, packed = (gpu.time_model(args, name, way)[0] for name in (gpu.DENSE, "W4A16"))
    figure = f"Decoding with {args.blocks} of {BLOCKS} blocks, {way}"
    goal = None if way == "eager" else MODEL_SPEEDUP
    yield speedup_row(figure, packed / dense, f"{packed:.0f} against {dense:.0f} tokens/s", goal)


def time_quantizing(args: argparse.Namespace) -> Iterator[Row]:
    """The default recipe for the whole model, extrapolated from runs on one block and on two. No file is read."""
    shape = (2, 16) if args.toy else (Options().rows, Options().length)
    rows = list(torch.randint(3, 60, shape, generator=torch.Generator().manual_seed(0)))

    def seconds(blocks: int, data: list[torch.Tensor]) -> float:
        model, start = gpu.make_llama(args, blocks), gpu.wait(args.device)
        quantize(model, dataset=data, general_text=False, progress=False)
        return gpu.wait(args.device) - start

    if not args.toy:
        seconds(1, rows[:1])  # This run compiles the column loop.
    one, two = seconds(1, rows), seconds(2, rows)
    minutes = (one + (BLOCKS - 1) * (two - one)) / 60
    measured = f"{minutes:.1f} minutes ({one:.1f} s for one block, {two:.1f} s for two)"
    yield Row("The default recipe", measured, f"{MOST_MINUTES} minutes", "yes" if minutes <= MOST_MINUTES else "no")


def benchmark(args: argparse.Namespace, deadline: float) -> Iterator[Row]:
    """The rows of each benchmark that can be expected to finish in time, most telling first."""
    dense: list[float] = []
    device = device_for(torch.device(args.device))
    presets = [name for name in ("W4A16", "W8A8", "FP8_DYNAMIC") if not device.refusal([PRESETS[name].weights])]
    # Each part has a guess at its seconds, most of which go to compiling.
    parts: list[tuple[str, float, Callable[[], Iterator[Row]]]] = [
        *((name, 25, partial(time_layers, args, dense, name)) for name in presets),
        ("Decoding, recorded", 45, partial(time_decoding, args, "recorded")),
        ("The default recipe", 70, partial(time_quantizing, args)),
        ("Decoding, eager", 30, partial(time_decoding, args, "eager")),
        ("Decoding, compiled", 150, partial(time_decoding, args, "compiled")),
    ]
    for name, seconds, measure in parts:
        if name.endswith(("recorded", "compiled")) and not device.has_graphs:
            continue
        if time.monotonic() + seconds > deadline:
            yield Row(name, "left out for lack of time")
            continue
        print(f"Measuring: {name}", file=sys.stderr)
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always", FallbackWarning)
            try:
                rows = list(measure())
            except Exception as error:  # One failure must not cost the other figures.
                rows = [Row(name, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", "", "failed")]
        yield from rows
        fallbacks = dict.fromkeys(str(each.message) for each in caught if each.category is FallbackWarning)
        yield from (Row(f"{name}: fallback", " ".join(message.split())[:200]) for message in fallbacks)


def versions() -> str:
    """The versions of the packages that decide the figures."""
    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    names = ("hf-quant-plugin", "torch", "triton", "triton-windows", "transformers")
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)


def main(arguments: list[str] | None = None) -> int:
    """Print the table, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=8, help="for the whole run; the tests get up to 45%% of it")
    parser.add_argument("--tests", nargs="+", default=["-n=auto", "--maxprocesses=8", *TESTS], help="for pytest")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, whose times mean nothing")
    args = parser.parse_args(arguments)
    deadline = time.monotonic() + 60 * args.minutes - 15  # Starting Python has taken some of the time.
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        parser.error("torch finds no GPU. `make test-devices` runs the tests on a simulated one")
    device = device_for(torch.device(accelerator.type, 0))
    args.device = accelerator.type
    print("Running the tests", file=sys.stderr)
    rows = [Row("Machine", f"{device}, {platform.platform(terse=True)}"), Row("Versions", versions())]
    rows += run_tests(args.tests, 0.45 * 60 * args.minutes)
    if args.toy:
        vars(args).update(shape=[32, 128], rows=[1, 16], seconds=0, blocks=1)
    else:
        # The dense model takes 0.44 GB for each block, and 2.1 GB for its embedding and its head.
        blocks = min(max(int((device.free_memory() / 1e9 - 5) / 0.44), 1), BLOCKS)
        vars(args).update(shape=[14336, 4096], rows=[1, 2, 4, 8, 16, 64, 256, 512, 2048], seconds=0.05, blocks=blocks)
    rows.append(Row("Shapes", f"A Linear of {args.shape[0]} x {args.shape[1]} and Llama 3 8B, against bfloat16"))
    rows += benchmark(args, deadline)
    print("| Figure | Measured | Goal on an H100 | Met |\n|---|---|---|---|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return int(any(row.met == "failed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
