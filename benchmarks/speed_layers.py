"""Time one Linear and one mixture of experts on a CPU, from one row of input to many. Weights are random.

python benchmarks/speed_layers.py
python benchmarks/speed_layers.py --llamacpp --rows 1 16 512    # needs llama-cpp-python
"""

import argparse
import copy
import itertools
import math
import os
import statistics
import time
from functools import partial

import ggml_layer
import speed_runs
import torch
from torch import nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from hf_quant_plugin.formats.grids import GGML_GRIDS
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import PackedLinear

INT4 = PRESETS["W4A16"].weights
SCHEMES = {
    "W4A16": PRESETS["W4A16"],
    "W4A16, group 32, zero points": Scheme(weights=INT4.replace(group_size=32, symmetric=False)),
    "W4A16, g_idx": Scheme(weights=INT4.replace(actorder="group")),
    **{name: PRESETS[name] for name in ("W8A8", "W8A16", "NVFP4", "NVFP4A16", "FP8_DYNAMIC")},
    **{f"W{bits}A16": Scheme(weights=INT4.replace(num_bits=bits)) for bits in (2, 3, 5, 6)},
}
#: llama.cpp's types. Three of them are integer grids in groups of 32.
GGML_SCHEMES = {name: Scheme(weights=QuantArgs(type=name)) for name in GGML_GRIDS}
GGML_SCHEMES |= {f"Q{bits}_0": Scheme(weights=QuantArgs(num_bits=bits, group_size=32)) for bits in (4, 5, 8)}
SCHEMES |= {name: GGML_SCHEMES[name] for name in ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q6_K")}
#: Layers are used in turn until they fill this much, so that weights come from memory as they do in a model.
ROTATION_BYTES = 160e6


def random_layer(scheme: Scheme, rows: int, columns: int, device: str = "cpu") -> PackedLinear:
    """A packed Linear whose random weights lie within 0.02 of zero."""
    args = scheme.weights
    tensors = {}
    step = 0.02 / args.grid.code_range[1]
    scale = step
    if args.grid.has_global_scale:
        scale = 1.0
    elif args.grid.has_exponent_scales:
        scale = 127 + round(math.log2(step))
    values = {"weight_scale": scale, "weight_global_scale": 1 / step}
    values |= {"weight_offset": 0.01, "weight_block_scale": step / 64, "weight_block_offset": 0.01 / 64}
    for name, (shape, dtype) in tensor_specs(scheme, rows, columns, torch.bfloat16).items():
        if name == "weight_g_idx":
            tensors[name] = (torch.randperm(columns, device=device) // args.group_size).int()
        elif name == "weight_shape" or (name.endswith(("scale", "offset")) and dtype != torch.int32):
            tensors[name] = torch.full(shape, values.get(name, 1), device=device).to(dtype)
        else:
            noise = torch.randint(0, 256, (shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8, device=device)
            # Without the lowest bit, no byte is an FP8 NaN.
            tensors[name] = (noise & 254 if dtype.is_floating_point else noise).view(dtype)
    return PackedLinear(scheme, tensors, columns)


def replace_linears(module: nn.Module, make) -> nn.Module:
    """Replace every Linear in a module by `make(out_features, in_features)`, and return the module."""
    for path, linear in list(module.named_modules()):
        if isinstance(linear, nn.Linear):
            module.set_submodule(path, make(linear.out_features, linear.in_features))
    return module


def size_of(layer: nn.Module) -> int:
    """The bytes of a layer's tensors."""
    return sum(tensor.nbytes for tensor in layer.state_dict().values())


def rotation(layer: nn.Module) -> list[nn.Module]:
    """A layer and enough copies of it to fill ROTATION_BYTES, up to 64 in all."""
    return [layer, *(copy.deepcopy(layer) for _ in range(min(int(ROTATION_BYTES // size_of(layer)), 63)))]


def milliseconds(layers: list[nn.Module], make_arguments, budget: float) -> float:
    """The median time of a call, with the layers called in turn for `budget` seconds."""
    cycled = itertools.cycle(layers)
    samples = []
    deadline = time.perf_counter() + budget
    while len(samples) < 2 or time.perf_counter() < deadline:
        arguments = make_arguments()
        start = time.perf_counter()
        next(cycled)(*arguments)
        samples.append(time.perf_counter() - start)
    return 1e3 * sorted(samples)[(len(samples) - 1) // 2]


def cell_text(cell: object) -> str:
    """A table's cell as text. A float gets about three significant digits."""
    if not isinstance(cell, float):
        return str(cell)
    decimals = sum(cell < limit for limit in (0.2, 10, 100))
    return f"{cell:.{decimals}f}"


def print_row(name: str, cells: list) -> None:
    """Print one row of a Markdown table."""
    print(f"| {name} | {' | '.join(map(cell_text, cells))} |", flush=True)


def print_head(title: str, counts: list) -> None:
    """Print a table's title and its header, which has a column for each number of rows."""
    print(f"\n{title}\n")
    print_row("Rows", counts)
    print("|---" * (len(counts) + 1) + "|")


def time_linears(args: argparse.Namespace) -> None:
    """Print the times of one Linear, dense and in each scheme."""
    rows, columns = args.shape
    print_head(f"Milliseconds for a Linear of {rows} x {columns}", [*args.rows, "GB/s in the first column"])

    def row(name: str, layer: nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
        layers = rotation(layer)
        cells = []
        for count in args.rows:
            x = torch.randn(count, columns, dtype=dtype)
            cells.append(milliseconds(layers, lambda x=x: [x], args.seconds))
        print_row(name, [*cells, size_of(layer) / cells[0] / 1e6])

    dense = nn.Linear(columns, rows, bias=False)
    row("torch, float32", dense, torch.float32)
    row("torch, bfloat16", dense.bfloat16())
    accelerate_dense(dense, "auto")
    row("Unquantized bfloat16", dense)
    for name, scheme in SCHEMES.items():
        row(name, random_layer(scheme, rows, columns))
    layer = random_layer(SCHEMES["W4A16"], rows, columns)
    layer.backend = "int8"
    row("W4A16, int8 prompts", layer)


def cpu_seconds(*sides: list, budget: float) -> list[float]:
    """The median CPU time of a call, for each list of calls. The lists take turns, so all meet the same machine."""
    samples: list[list[float]] = [[] for _ in sides]
    deadline = time.process_time() + budget
    while len(samples[0]) < 3 or time.process_time() < deadline:
        for calls, times in zip(sides, samples, strict=True):
            for call in calls:
                start = time.process_time()
                call()
                times.append(time.process_time() - start)
    return [statistics.median(times) for times in samples]


def time_beside_llamacpp(args: argparse.Namespace) -> None:
    """Print the times of one Linear in each of llama.cpp's types, and how many times as long llama.cpp takes."""
    rows, columns = args.shape
    print_head(f"CPU milliseconds for a Linear of {rows} x {columns} on one thread (speed over llama.cpp's)", args.rows)
    for name in ggml_layer.TYPES:
        if GGML_SCHEMES[name].weights.grid.block_size and columns % 256:
            continue  # GGUF has only whole blocks
        ours = rotation(random_layer(GGML_SCHEMES[name], rows, columns))
        theirs = [ggml_layer.GgmlLinear(name, rows, columns) for _ in ours]
        cells = []
        for count in args.rows:
            # With many rows, the time to read the weights from memory no longer counts.
            x, used = torch.randn(count, columns), slice(None if count <= 4 else 1 if count > 32 else 4)
            sides = [partial(layer, x) for layer in ours[used]], [partial(layer, count) for layer in theirs[used]]
            our_time, their_time = cpu_seconds(*sides, budget=args.seconds)
            cells.append(f"{cell_text(1e3 * our_time)} ({their_time / our_time:.2f}x)")
        print_row(name, cells)
        for layer in theirs:
            layer.close()


def time_experts(args: argparse.Namespace) -> None:
    """Print the times of a mixture with the width and routing of Qwen3-30B-A3B, and a quarter of its 128 experts."""
    config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=32, num_experts_per_tok=8)
    config._experts_implementation = "eager"
    counts = [count for count in args.rows if count <= 512]
    print_head("Milliseconds for 8 of 32 experts of 2048 x 768", counts)

    def row(name: str, layer: nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
        def route(count: int) -> list[torch.Tensor]:
            weights, chosen = torch.rand(count, config.num_experts).topk(config.num_experts_per_tok)
            return [torch.randn(count, config.hidden_size, dtype=dtype), chosen, weights.to(dtype)]

        layers = rotation(layer)
        print_row(name, [milliseconds(layers, lambda n=n: route(n), args.seconds) for n in counts])

    fused = Qwen3MoeExperts(config)
    for parameter in fused.parameters():
        parameter.fill_(0.01)
    row("transformers, float32", fused, torch.float32)
    row("transformers, bfloat16", fused.bfloat16())
    for name in ("W4A16", "W8A8", "NVFP4"):
        row(name, replace_linears(SplitExperts(fused), partial(random_layer, SCHEMES[name])))


def time_overhead(args: argparse.Namespace) -> None:
    """Print the time of a Linear so small that Python's overhead is all of it."""
    x = torch.ones(1, 128, dtype=torch.bfloat16)
    options = {"dtype": torch.bfloat16, "bias": False}
    layers = {"W4A16": random_layer(SCHEMES["W4A16"], 8, 128), "torch": nn.Linear(128, 8, **options)}
    times = {name: milliseconds([layer], lambda: [x], args.seconds) for name, layer in layers.items()}
    print("\nMicroseconds for a call of 8 x 128:", ", ".join(f"{name} {1e3 * ms:.1f}" for name, ms in times.items()))


def main() -> None:
    """Print the memory bandwidth and all three tables, or else the comparison with llama.cpp."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--shape", type=int, nargs=2, default=[8192, 2048], metavar=("OUT", "IN"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 512, 2048])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each cell, which takes at least two calls")
    parser.add_argument("--llamacpp", action="store_true", help="only compare with llama.cpp, in each of its types")
    args = parser.parse_args()
    if args.llamacpp:
        if not ggml_layer.is_installed():
            parser.error("--llamacpp needs llama-cpp-python; docs/speed.md says how to build it for this CPU")
        torch.set_num_threads(1)
        with torch.no_grad():
            time_beside_llamacpp(args)
        return
    torch.set_num_threads(args.threads)
    settings = speed_runs.Settings(args.threads, 0, 0, 0, "cpu")
    print(f"Memory is read at {speed_runs.bandwidth(settings) / 1e9:.1f} GB/s")
    with torch.no_grad():
        time_linears(args)
        time_experts(args)
        time_overhead(args)


if __name__ == "__main__":
    main()
