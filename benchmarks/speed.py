"""Measure tokens per second and memory through `model.generate`, beside dense transformers and llama.cpp.

    python benchmarks/speed.py --chart docs/images/speed.png
    python benchmarks/speed.py --shapes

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
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import speed_runs as runs
import speed_shapes as shapes
from huggingface_hub import snapshot_download

DENSE = ("bfloat16", "float32")
#: Each scheme, and llama.cpp's nearest format. "size" is a size target as large as that format's file, and "gguf" is
#: that very file, loaded by the plugin.
SCHEMES = {"W4A16": "Q4_0", "W8A8": "Q8_0", "size": "Q4_K_M", "gguf": "Q4_K_M", "NVFP4": None}
#: A scheme's name with this ending is its checkpoint on the int8 backend.
INT8 = "+int8"
PEERS = list(dict.fromkeys(filter(None, SCHEMES.values())))
#: The models that llama.cpp makes, or whose size it sets.
NEED_LLAMA_CPP = {*PEERS, "size", "size+int8", "gguf"}
#: A model whose prompt takes longer than this is timed only once. Dense bfloat16 does, on CPUs that do not support it.
SLOW_PROMPT_SECONDS = 30
#: What --conditions adds to the results of W4A16 and its peer: the title, the prompt's length and the batch.
CONDITIONS = {
    "decode_long": ("After 2,048 tokens", 2048, 1),
    "decode_batch": ("Batch of 4", None, 4),
    "decode_busy": ("Beside a busy process", None, 1),
}


def new_process() -> ProcessPoolExecutor:
    """An executor with one fresh process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a fresh process, and return its result."""
    with new_process() as process:
        return process.submit(function, *args).result()


def prepare(name: str, source: Path, work: Path) -> Path:
    """The path of the model of this name, which is made from `source` and kept under `work` if it is not there yet."""
    if name in DENSE:
        return source
    name = name.removesuffix(INT8)
    name = SCHEMES[name] if name == "gguf" else name
    target, partial = work / (f"{name}.gguf" if name in PEERS else name), work / f"{name}.partial"
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        work.mkdir(parents=True, exist_ok=True)
        if name in shapes.SHAPES:
            in_new_process(shapes.make_checkpoint, partial, name)
        elif name == shapes.PEER_FILE:
            in_new_process(shapes.make_gguf, partial)
        elif name in PEERS:
            in_new_process(runs.make_gguf, source, partial, name)
        elif name == "size":
            size = prepare(SCHEMES[name], source, work).stat().st_size
            in_new_process(runs.make_checkpoint, source, partial, {"size": size, "num_samples": 1})
        else:
            in_new_process(runs.make_checkpoint, source, partial, {"recipe": name, "num_samples": 1})
        partial.rename(target)
    return target


def peer_of(name: str) -> str | None:
    """The llama.cpp format that is nearest to a scheme, or None."""
    return SCHEMES.get(name.removesuffix(INT8))


def measure_condition(key: str, process: ProcessPoolExecutor, settings: runs.Settings) -> float:
    """The decode speed of a process's model under one of the CONDITIONS."""
    _, prompt, batch = CONDITIONS[key]
    with ExitStack() as stack:
        if key == "decode_busy":
            (rival := multiprocessing.get_context("spawn").Process(target=runs.spin, daemon=True)).start()
            stack.callback(rival.join)
            stack.callback(rival.kill)
        changed = replace(settings, prompt=prompt or settings.prompt)
        return process.submit(runs.time_once, changed, batch).result()["decode"]


def measure(paths: dict[str, Path], settings: runs.Settings, conditions: bool) -> dict:
    """Time some models, and return the best repeat of each.

    The models take turns, so that a change in the machine's speed reaches all of them.
    """
    print(f"Timing {' and '.join(paths)}", file=sys.stderr)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in paths}
        results = {}
        for name, path in paths.items():
            dtype = name if name in DENSE else "bfloat16"
            backend = "int8" if name.endswith(INT8) else "auto"
            load = (runs.load_llama_cpp, path) if name in PEERS else (runs.load_transformers, path, dtype, backend)
            if name in shapes.CASES:
                load = shapes.load, path, name
            results[name] = {"label": label(name), **processes[name].submit(*load, settings).result()}
        for _, name in itertools.product(range(settings.repeats), paths):
            if results[name].get("prompt", math.inf) < settings.prompt / SLOW_PROMPT_SECONDS:
                continue
            for key, rate in processes[name].submit(runs.time_once, settings).result().items():
                results[name][key] = max(rate, results[name].get(key, 0))
        chosen = [name for name in paths if conditions and name in ("W4A16", peer_of("W4A16"))]
        # llama.cpp runs twice, for its two kinds of attention.
        for key, name in itertools.product(CONDITIONS, [*chosen, *(name for name in chosen if name in PEERS)]):
            results[name][key] = max(measure_condition(key, processes[name], settings), results[name].get(key, 0))
    return results


def measure_all(paths: dict[str, Path], settings: runs.Settings, conditions: bool) -> dict:
    """Time all models, each in turns with its int8 variant, its llama.cpp peer and the others of that peer."""
    results: dict = {}
    for name in paths:
        if name not in results:
            peer = peer_of(name) or name
            group = (other for other in paths if peer in (other, peer_of(other), other.removesuffix(INT8)))
            results |= measure({other: paths[other] for other in group}, settings, conditions)
    return results


def label(name: str) -> str:
    """The name that tables and charts show for a model."""
    name = name.replace("size", "Size target").replace("gguf", "Q4_K_M file").replace(INT8, ", int8 prompts")
    if name in DENSE:
        return f"Dense {name}"
    return f"llama.cpp {name}" if name in PEERS else name


def print_table(report: dict) -> None:
    """Print a report as Markdown tables."""
    results = report["results"]

    def ratio(name: str, measure: str, others: Any) -> str:
        rates = [results[other][measure] for other in others if other in results]
        return f"{results[name][measure] / max(rates):.2f}x" if rates and name not in (*DENSE, *PEERS) else ""

    print(f"{report['model']}, {report['hardware']}, memory read at {report['bandwidth'] / 1e9:.1f} GB/s\n")
    heads = ["", "Decode, tokens/s", "Over dense", "Over llama.cpp", "Of bandwidth"]
    heads += ["Prompt, tokens/s", "Over dense", "Over llama.cpp", "Weights, MB", "Of bfloat16", "Peak over file size"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name, result in results.items():
        cells = [result["label"]]
        for measure in ("decode", "prompt"):
            cells += [f"{result[measure]:.1f}", ratio(name, measure, DENSE), ratio(name, measure, [peer_of(name)])]
        cells.insert(
            4, "" if report["has_experts"] else f"{result['decode'] * result['bytes'] / report['bandwidth']:.0%}"
        )
        cells += [f"{result['bytes'] / 1e6:,.0f}"]
        cells += [f"{result['bytes'] / results['bfloat16']['bytes']:.2f}" if "bfloat16" in results else ""]
        cells += [f"{result['peak']:.2f}" if result.get("kernel") else ""]
        print(f"| {' | '.join(cells)} |")
    if stressed := [result for result in results.values() if CONDITIONS.keys() <= result.keys()]:
        print(f"\n| Decode, tokens/s | {' | '.join(title for title, *_ in CONDITIONS.values())} |\n|---|---|---|---|")
        for result in stressed:
            print(f"| {result['label']} |", " | ".join(f"{result[key]:.1f}" for key in CONDITIONS), "|")
    packed = {name: result for name, result in results.items() if result.get("kernel")}
    print(
        "\nKernels:",
        ", ".join(f"{name} {r['kernel']} ({r['fused_blocks']} fused blocks)" for name, r in packed.items()),
    )


def hardware(settings: runs.Settings) -> str:
    """A description of the GPU, or of the CPU and its threads, for the report."""
    if settings.device != "cpu":
        import torch

        return torch.cuda.get_device_name(settings.device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{settings.threads} threads of {name}"


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a Hub id or a folder")
    add(
        "--only",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join([*DENSE, *PEERS])}, gguf, size and the presets; {INT8} after the last two kinds",
    )
    add("--device", default="cpu")
    add("--threads", type=int, default=os.cpu_count())
    add("--prompt", type=int, default=256, help="tokens")
    add("--new-tokens", type=int, default=25)
    add("--repeats", type=int, default=2, help="llama.cpp uses flash attention in every other one")
    add("--conditions", action="store_true", help="also a long context, a batch and a busy core, for W4A16 and Q4_0")
    add("--shapes", action="store_true", help="instead of --model: a hybrid model, sampling and LoRA, in Qwen's shapes")
    add("--work", type=Path, default=Path("out/speed"), help="where checkpoints and results.json are kept")
    add("--prepare", action="store_true", help="make the checkpoints and stop")
    add("--chart", type=Path, help="draw the results in this PNG file")
    arguments = parser.parse_args()
    if arguments.new_tokens < 2 or min(arguments.prompt, arguments.threads, arguments.repeats) < 1:
        parser.error("--new-tokens must be at least 2, and the other counts at least 1")
    return arguments


def run(args: argparse.Namespace, work: Path, time_models: Callable[[runs.Settings], dict], **facts: Any) -> dict:
    """Time the models between two measurements of the memory's bandwidth, and write and return the report."""
    settings = runs.Settings(args.threads, args.prompt, args.new_tokens, args.repeats, args.device)
    # One core for each thread, in torch and llama.cpp alike. Otherwise a busy machine may put two on one.
    os.environ.setdefault("OMP_PROC_BIND", "true")
    report = {"version": 1, **facts, "hardware": hardware(settings), "settings": vars(settings)}
    report["bandwidth"] = in_new_process(runs.bandwidth, settings)
    report["results"] = time_models(settings)
    report["bandwidth"] = max(report["bandwidth"], in_new_process(runs.bandwidth, settings))
    work.mkdir(parents=True, exist_ok=True)
    (work / "results.json").write_text(json.dumps(report, indent=2))
    return report


def has_llama_cpp(args: argparse.Namespace) -> bool:
    """Whether llama.cpp can be timed. If it cannot, the reason is printed."""
    found = bool(find_spec("llama_cpp") and find_spec("gguf")) and args.device == "cpu"
    if not found:
        print("Leaving out llama.cpp: it is timed on the CPU, with llama-cpp-python and gguf.", file=sys.stderr)
    return found


def main_for_shapes(args: argparse.Namespace) -> None:
    """Make the models of `--shapes`, time them in turns, and write and print the report."""
    work = args.work / "shapes"
    paths = {case: prepare(shape, work, work) for case, (shape, *_) in shapes.CASES.items()}
    if has_llama_cpp(args):
        paths = {"Q4_0": prepare(shapes.PEER_FILE, work, work)} | paths
    if not args.prepare:
        shapes.print_table(run(args, work, lambda settings: measure(paths, settings, False)))


def main() -> None:
    """Make the models, time them, and write and print the report."""
    args = parse_arguments()
    if args.shapes:
        main_for_shapes(args)
        return
    names = args.only or [
        *DENSE,
        *SCHEMES,
        *PEERS,
        "W4A16+int8",
        "size+int8",
    ]
    if set(names) & NEED_LLAMA_CPP and not has_llama_cpp(args):
        names = [name for name in names if name not in NEED_LLAMA_CPP]
    if not names:
        sys.exit("Nothing is left to time. Install llama.cpp as docs/speed.md says, or name a preset after --only.")
    source = Path(args.model)
    if not source.is_dir():
        source = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    work = args.work / Path(args.model).name
    paths = {name: prepare(name, source, work) for name in names}
    if args.prepare:
        return
    has_experts = "num_experts_per_tok" in json.loads((source / "config.json").read_text())
    facts = {"model": Path(args.model).name, "has_experts": has_experts}
    report = run(args, work, lambda settings: measure_all(paths, settings, args.conditions), **facts)
    print_table(report)
    if args.chart:
        from speed_chart import draw

        draw(report, args.chart)


if __name__ == "__main__":
    main()
