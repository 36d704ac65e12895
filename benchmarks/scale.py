"""Peak memory and time of `hf-quant quantize`, each run in a process of its own with one thread. Linux only.

python benchmarks/scale.py growth                       10x the depth, and 10x the rows
python benchmarks/scale.py budget                       10x the rows within a budget, and the dry run's estimate
python benchmarks/scale.py cap                          a model larger than the memory that the process may take
python benchmarks/scale.py large                        two blocks of an 8B model, and the estimates for all 32
python benchmarks/scale.py model ID                     a real model: round to nearest, then the W4A16 preset
python benchmarks/scale.py ranks ID --text FILE         one rank against two
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

NEAREST = Path(__file__).with_name("recipes") / "rtn_w4a16.yaml"
MB = 10**6


@dataclass
class Cost:
    """The peak memory and the time of one `hf-quant quantize` process."""

    peak_mb: int
    cpu_s: float
    wall_s: float
    #: The wall time of the run itself, without starting Python and importing.
    run_s: float


def environment() -> dict[str, str]:
    """The environment of a child process: one thread, with this folder and the package importable."""
    here = Path(__file__).resolve().parent
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": f"{here}:{here.parent}"}


def python(*arguments: object, cap_mb: int | None = None, quiet: bool = False) -> tuple[int, resource.struct_rusage]:
    """Run Python in a child process with at most `cap_mb` of memory, and return its exit status and resource usage.

    The parent never imports torch, since a child's peak memory starts at its parent's.
    """

    def limit() -> None:
        if cap_mb is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (cap_mb * MB, cap_mb * MB))

    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if quiet else None,
        preexec_fn=limit,
    )
    _, status, usage = os.wait4(child.pid, 0)
    return os.waitstatus_to_exitcode(status), usage


def make(statements: str) -> None:
    """Make a benchmark's inputs by running `statements` in a child process that has imported scale_models."""
    if python("-c", f"from scale_models import *\n{statements}")[0]:
        sys.exit("The inputs could not be made.")


def quantize(model: object, output: Path, *options: object, ranks: int = 1, cap_mb: int | None = None) -> Cost:
    """Run `hf-quant quantize`, under torchrun if there are several ranks, and return what it cost."""
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    started = time.perf_counter()
    command = ["-m", "hf_quant_plugin.cli", "quantize", model, "--output", output, "--quiet", *options]
    status, usage = python(*launcher, *command, cap_mb=cap_mb)
    if status:
        sys.exit(f"hf-quant failed with status {status}.")
    wall = time.perf_counter() - started
    # A GGUF file holds no report.
    run_s = json.loads((output / "hf_quant_report.json").read_text())["seconds"] if output.is_dir() else wall
    return Cost(usage.ru_maxrss * 1024 // MB, usage.ru_utime + usage.ru_stime, wall, run_s)


def row(*cells: object) -> None:
    """Print one row of a Markdown table, with numbers rounded to whole ones."""
    print("| " + " | ".join(f"{c:,.0f}" if isinstance(c, int | float) else str(c) for c in cells) + " |", flush=True)


def weights_mb(folder: Path) -> float:
    """The size of a folder's safetensors files in megabytes."""
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / MB


def growth(work: Path, args: argparse.Namespace) -> None:
    """Print how peak memory and CPU time grow with ten times the blocks, and with ten times the rows."""
    depths, counts = (2, 20), (8, 80)
    rows = work / "rows.jsonl"
    models = "; ".join(f"random_llama(Path({str(work / str(depth))!r}), {depth}, {args.width})" for depth in depths)
    make(f"{models}; random_rows(Path({str(rows)!r}), {counts[1]}, 512)")
    start = python("-m", "hf_quant_plugin.cli", "quantize", work / str(depths[0]), "--dry-run", "--dataset", rows)[1]
    start_s = start.ru_utime + start.ru_stime
    row("Blocks", "Rows of 512", "Model, MB", "Peak, MB", "CPU s past the start")
    row(*["---"] * 5)
    row("dry run", "", "", start.ru_maxrss * 1024 // MB, 0)
    for depth, count in ((depths[0], counts[0]), (depths[1], counts[0]), (depths[0], counts[1])):
        model = work / str(depth)
        cost = quantize(model, work / f"{depth}-{count}", "--dataset", rows, "--num-samples", count)
        row(depth, count, weights_mb(model), cost.peak_mb, cost.cpu_s - start_s)


def estimate(model: object, *options: object) -> tuple[float, float]:
    """The peak memory in megabytes and the seconds that a dry run predicts for these options."""
    command = [sys.executable, "-m", "hf_quant_plugin.cli", "quantize", model, "--dry-run", "--json", *options]
    found = json.loads(subprocess.check_output(list(map(str, command)), env=environment()))["estimate"]
    return found["memory_bytes"] / MB, found["seconds"]


def budget(work: Path, args: argparse.Namespace) -> None:
    """Print the peak memory for 64 and for 640 rows under one memory budget, beside the dry run's estimate."""
    model, rows = work / "model", work / "rows.jsonl"
    make(f"random_llama(Path({str(model)!r}), 2, 256); random_rows(Path({str(rows)!r}), 640, 256)")
    row("Rows of 256 tokens", "`quantize`, MB", "`hf-quant quantize`, MB", "Dry run's estimate, MB")
    row(*["---"] * 4)
    for count in (64, 640):
        keywords = {"dataset": str(rows), "num_samples": count, "memory_budget": args.budget, "progress": False}
        status, usage = python("-c", f"import hf_quant_plugin as q; q.quantize(q.load({str(model)!r}), **{keywords})")
        if status:
            sys.exit("quantize failed.")
        options = ["--dataset", rows, "--num-samples", count, "--memory-budget", args.budget]
        cost = quantize(model, work / str(count), *options)
        row(count, usage.ru_maxrss * 1024 // MB, cost.peak_mb, estimate(model, *options)[0])


def cap(work: Path, args: argparse.Namespace) -> None:
    """Quantize a model that is twice as large as the memory that the process may take, and print the cost."""
    model, rows = work / "model", work / "rows.jsonl"
    width = 1024
    blocks = 2 * args.cap_mb * MB // (2 * 13 * width**2)
    make(f"random_llama(Path({str(model)!r}), {blocks}, {width}); random_rows(Path({str(rows)!r}), 1, 64)")
    whole = f"import hf_quant_plugin as q; q.load({str(model)!r})"
    status, _ = python("-c", whole, cap_mb=args.cap_mb, quiet=True)
    print("Loading it whole under the cap", "fails." if status else "works.")
    # Static activation scales make the run calibrate, at little more than the cost of rounding.
    recipe = work / "fp8.yaml"
    recipe.write_text("a:\n  b_modifiers:\n    QuantizationModifier: {targets: Linear, ignore: lm_head, scheme: FP8}")
    cost = quantize(model, work / "out", "--recipe", recipe, "--dataset", rows, cap_mb=args.cap_mb)
    row("Model, MB", "Cap, MB", "Peak, MB", "CPU s")
    row(*["---"] * 4)
    row(weights_mb(model), args.cap_mb, cost.peak_mb, cost.cpu_s)


def large(work: Path, args: argparse.Namespace) -> None:
    """Print the memory and time of two blocks in the shape of Llama 3.1 8B, and the estimates for those and for 32."""
    model, whole = work / "model", work / "whole"
    make(f"llama_8b(Path({str(model)!r}), 2)")
    shutil.copytree(model, whole, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((whole / "config.json").read_text())
    (whole / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 32}))
    runs = {"default": [], "size": ["--bits", 4], "model.gguf": ["--recipe", "Q4_K_M"]}
    row("Run", "Peak, MB", "Wall s", "CPU s", "Estimated MB", "Estimated s", "For 32 blocks and 32 rows, MB", "s")
    row(*["---"] * 8)
    for name in args.only or runs:
        options = [*runs[name], "--num-samples", args.rows]
        estimates = (
            *estimate(model, "--output", work / name, *options),
            *estimate(whole, "--output", work / name, *runs[name]),
        )
        cost = quantize(model, work / name, *options)
        row(name, cost.peak_mb, cost.wall_s, cost.cpu_s, *estimates)


def real_model(work: Path, args: argparse.Namespace) -> str | Path:
    """The model named on the command line, or a copy of its first --blocks blocks."""
    if not args.blocks:
        return args.model
    make(f"first_blocks({args.model!r}, Path({str(work / 'source')!r}), {args.blocks})")
    return work / "source"


def model(work: Path, args: argparse.Namespace) -> None:
    """Print the peak memory and CPU time of a real model, rounded to nearest and with the W4A16 preset."""
    runs = {
        "nearest": ["--recipe", NEAREST],
        "preset": ["--recipe", "W4A16", "--num-samples", args.rows],
    }
    source = real_model(work, args)
    row("Recipe", "Peak, MB", "CPU s", "Run, s", "Estimated MB", "Estimated s")
    row(*["---"] * 6)
    for name in args.only or runs:
        estimates = estimate(source, *runs[name])
        cost = quantize(source, work / name, *runs[name])
        row(name, cost.peak_mb, cost.cpu_s, cost.run_s, *estimates)
        if args.keep:
            shutil.move(work / name, args.keep / name)


def ranks(work: Path, args: argparse.Namespace) -> None:
    """Print the time and the KL divergence of quantizing a real model on one rank and on two."""
    source = real_model(work, args)
    options = ["--dataset", args.text, "--num-samples", args.rows, "--max-length", 512]
    costs = {count: quantize(source, work / f"ranks{count}", *options, ranks=count) for count in (1, 2)}
    row("Ranks", "Run, s", "Speed-up", "With start-up, s", "KL")
    row(*["---"] * 5)
    for count, cost in costs.items():
        command = ["eval", work / f"ranks{count}", "--base-model", source, "--dataset", args.eval_text, "--json"]
        scores = json.loads(subprocess.check_output([sys.executable, "-m", "hf_quant_plugin.cli", *command]))
        row(count, f"{cost.run_s:.1f}", f"{costs[1].run_s / cost.run_s:.2f}", cost.wall_s, f"{scores['kl']:.4f}")


def main() -> None:
    """Run the benchmark that the command line names, in a temporary folder."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for function in (growth, budget, cap, large, model, ranks):
        parsers[function] = commands.add_parser(function.__name__)
        parsers[function].set_defaults(function=function)
    parsers[growth].add_argument("--width", type=int, default=512)
    parsers[budget].add_argument("--budget", default="100MB")
    parsers[cap].add_argument("--cap-mb", type=int, default=1200, help="the model is twice as large")
    parsers[large].add_argument("--rows", type=int, default=32)
    parsers[large].add_argument("--only", nargs="+", choices=["default", "size", "model.gguf"])
    parsers[ranks].add_argument("--text", type=Path, required=True, help="calibration text")
    for function in (model, ranks):
        parsers[function].add_argument("model")
        parsers[function].add_argument("--blocks", type=int, help="cut the model to its first blocks")
        parsers[function].add_argument("--rows", type=int, default=32)
    parsers[model].add_argument("--only", nargs="+", choices=["nearest", "preset"])
    parsers[model].add_argument("--keep", type=Path, help="an existing folder for the checkpoints")
    parsers[ranks].add_argument("--eval-text", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        args.function(Path(work), args)


if __name__ == "__main__":
    main()
