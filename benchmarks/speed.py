"""Tokens per second and memory through `model.generate`, beside dense transformers and llama.cpp.

    python benchmarks/speed.py --chart docs/images/speed.png

Checkpoints are made on the first run and kept under --work. docs/speed.md explains the method and the peer.
"""

import argparse
import json
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import speed_runs as runs
from huggingface_hub import snapshot_download

DENSE = ("float32", "bfloat16")
#: Each scheme, and llama.cpp's nearest format.
SCHEMES = {"W4A16": "Q4_0", "W8A8": "Q8_0", "NVFP4": None}
PEERS = [kind for kind in SCHEMES.values() if kind]


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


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


def measure(name: str, path: Path, settings: runs.Settings) -> dict:
    print(f"Timing {name}", file=sys.stderr)
    if name in PEERS:
        return apart(runs.time_llama_cpp, path, settings)
    return apart(runs.time_transformers, path, name if name in DENSE else "bfloat16", settings)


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
    add("--new-tokens", type=int, default=33)
    add("--repeats", type=int, default=3, help="at most, for each row")
    add("--seconds", type=float, default=20, help="after this long, a row starts no further repeat")
    add("--work", type=Path, default=Path("out/speed"), help="where checkpoints and results.json are kept")
    add("--prepare", action="store_true", help="make the checkpoints and stop")
    add("--chart", type=Path, help="draw the results in this PNG file")
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or min(arguments.prompt, arguments.threads, arguments.repeats) < 1:
        parser.error("--new-tokens must be at least 2, and the other counts at least 1")
    return arguments


def main() -> None:
    args = parse_arguments()
    settings = runs.Settings(args.threads, args.prompt, args.new_tokens, args.repeats, args.seconds, args.device)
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
    report = {"version": 1, "model": Path(args.model).name, "hardware": hardware(settings), "settings": vars(settings)}
    report["bandwidth"] = apart(runs.bandwidth, settings)
    report["results"] = {name: {"label": label(name), **measure(name, path, settings)} for name, path in paths.items()}
    work.mkdir(parents=True, exist_ok=True)
    (work / "results.json").write_text(json.dumps(report, indent=2))
    print_table(report)
    if args.chart:
        from speed_chart import draw

        draw(report, args.chart)


if __name__ == "__main__":
    main()
