"""Tokens per second and memory through `model.generate`, beside dense transformers and llama.cpp.

    python benchmarks/speed.py --chart docs/images/speed.png

Checkpoints are made on the first run and kept under --work. docs/speed.md explains the method and the peer.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import speed_runs as runs
from huggingface_hub import snapshot_download

DENSE = ("bfloat16", "float32")
#: Each scheme, and llama.cpp's nearest format.
SCHEMES = {"W4A16": "Q4_0", "W8A8": "Q8_0", "NVFP4": None}
PEERS = [kind for kind in SCHEMES.values() if kind]
#: A model this slow, as dense bfloat16 is without instructions for it, is timed once.
SLOW_PROMPT_SECONDS = 30


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *args).result()


def prepare(name: str, source: Path, work: Path) -> Path:
    if name in DENSE:
        return source
    target, partial = work / name, work / f"{name}.partial"
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        work.mkdir(parents=True, exist_ok=True)
        apart(runs.make_gguf if name in PEERS else runs.make_checkpoint, source, partial, name)
        partial.rename(target)
    return target


def measure(paths: dict[str, Path], settings: runs.Settings) -> dict:
    """The best repeat of each model. They take turns, so that a change in the machine's speed reaches all of them."""
    print(f"Timing {' and '.join(paths)}", file=sys.stderr)
    with ExitStack() as stack:
        processes, results = {name: stack.enter_context(new_process()) for name in paths}, {}
        for name, path in paths.items():
            dtype = name if name in DENSE else "bfloat16"
            load = (runs.load_llama_cpp, path) if name in PEERS else (runs.load_transformers, path, dtype)
            results[name] = {"label": label(name), **processes[name].submit(*load, settings).result()}
        for _, name in itertools.product(range(settings.repeats), paths):
            if results[name].get("prompt", math.inf) < settings.prompt / SLOW_PROMPT_SECONDS:
                continue
            for key, rate in processes[name].submit(runs.time_once, settings).result().items():
                results[name][key] = max(rate, results[name].get(key, 0))
    return results


def measure_all(paths: dict[str, Path], settings: runs.Settings) -> dict:
    results: dict = {}
    for name in paths:
        if name not in results:
            group = {other: paths[other] for other in (name, SCHEMES.get(name)) if other in paths}
            results |= measure(group, settings)
    return results


def label(name: str) -> str:
    return f"Dense {name}" if name in DENSE else f"llama.cpp {name}" if name in PEERS else name


def print_table(report: dict) -> None:
    results = report["results"]

    def ratio(name: str, measure: str, others: Any) -> str:
        rates = [results[other][measure] for other in others if other in results]
        return f"{results[name][measure] / max(rates):.2f}x" if rates and name not in (*DENSE, *PEERS) else ""

    print(f"{report['model']}, {report['hardware']}, memory read at {report['bandwidth'] / 1e9:.1f} GB/s\n")
    heads = ["", "Decode, tokens/s", "Over dense", "Over llama.cpp", "Bandwidth limit, tokens/s"]
    heads += ["Prompt, tokens/s", "Over dense", "Over llama.cpp", "Weights, MB", "Of bfloat16", "Peak over file size"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name, result in results.items():
        cells = [result["label"]]
        for measure in ("decode", "prompt"):
            cells += [f"{result[measure]:.1f}", ratio(name, measure, DENSE), ratio(name, measure, [SCHEMES.get(name)])]
        cells.insert(4, f"{report['bandwidth'] / result['bytes']:.1f}")
        cells += [f"{result['bytes'] / 1e6:,.0f}"]
        cells += [f"{result['bytes'] / results['bfloat16']['bytes']:.2f}" if "bfloat16" in results else ""]
        cells += [f"{result['peak']:.2f}" if result.get("kernel") else ""]
        print(f"| {' | '.join(cells)} |")
    print("\nKernels:", ", ".join(f"{name} {r['kernel']}" for name, r in results.items() if r.get("kernel")))


def hardware(settings: runs.Settings) -> str:
    if settings.device != "cpu":
        import torch

        return torch.cuda.get_device_name(settings.device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{settings.threads} threads of {name}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a Hub id or a folder")
    add("--only", nargs="+", metavar="NAME", help=f"any of {', '.join([*DENSE, *PEERS])} and the presets")
    add("--device", default="cpu")
    add("--threads", type=int, default=os.cpu_count())
    add("--prompt", type=int, default=256, help="tokens")
    add("--new-tokens", type=int, default=25)
    add("--repeats", type=int, default=2, help="llama.cpp uses flash attention in every other one")
    add("--work", type=Path, default=Path("out/speed"), help="where checkpoints and results.json are kept")
    add("--prepare", action="store_true", help="make the checkpoints and stop")
    add("--chart", type=Path, help="draw the results in this PNG file")
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or min(arguments.prompt, arguments.threads, arguments.repeats) < 1:
        parser.error("--new-tokens must be at least 2, and the other counts at least 1")
    return arguments


def main() -> None:
    args = parse_arguments()
    settings = runs.Settings(args.threads, args.prompt, args.new_tokens, args.repeats, args.device)
    names = args.only or [*DENSE, *(name for pair in SCHEMES.items() for name in pair if name)]
    if set(names) & set(PEERS) and not (find_spec("llama_cpp") and find_spec("gguf") and args.device == "cpu"):
        print("Leaving out llama.cpp: it is timed on the CPU, with llama-cpp-python and gguf.", file=sys.stderr)
        names = [name for name in names if name not in PEERS]
    source = Path(args.model)
    if not source.is_dir():
        source = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    work = args.work / Path(args.model).name
    paths = {name: prepare(name, source, work) for name in names}
    if args.prepare:
        return
    # One core for each thread, in torch and llama.cpp alike. Otherwise a busy machine may put two on one.
    os.environ.setdefault("OMP_PROC_BIND", "true")
    report = {"version": 1, "model": Path(args.model).name, "hardware": hardware(settings), "settings": vars(settings)}
    report["bandwidth"] = apart(runs.bandwidth, settings)
    report["results"] = measure_all(paths, settings)
    report["bandwidth"] = max(report["bandwidth"], apart(runs.bandwidth, settings))
    work.mkdir(parents=True, exist_ok=True)
    (work / "results.json").write_text(json.dumps(report, indent=2))
    print_table(report)
    if args.chart:
        from speed_chart import draw

        draw(report, args.chart)


if __name__ == "__main__":
    main()
