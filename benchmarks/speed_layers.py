"""Time one Linear and one mixture of experts on a CPU, from one row of input to many. Weights are random.

python benchmarks/speed_layers.py
"""

import argparse
import copy
import itertools
import math
import os
import time
from functools import partial

import speed_runs
import torch
from torch import nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import Scheme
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
    for name, (shape, dtype) in tensor_specs(scheme, rows, columns, torch.bfloat16).items():
        if name == "weight_g_idx":
            tensors[name] = (torch.randperm(columns, device=device) // args.group_size).int()
        elif "scale" in name or name == "weight_shape":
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
    """Print the memory bandwidth and all three tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--shape", type=int, nargs=2, default=[8192, 2048], metavar=("OUT", "IN"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 512, 2048])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each cell, which takes at least two calls")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    settings = speed_runs.Settings(args.threads, 0, 0, 0, "cpu")
    print(f"Memory is read at {speed_runs.bandwidth(settings) / 1e9:.1f} GB/s")
    with torch.no_grad():
        time_linears(args)
        time_experts(args)
        time_overhead(args)


if __name__ == "__main__":
    main()
