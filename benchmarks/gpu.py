"""Time packed layers and a model shaped like Llama 3 8B on a GPU, beside dense weights and torch's own kernels.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --toy    # only to try this script

Weights are random, so nothing is downloaded. Whatever would not finish within --minutes is left out, and says so.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable
from functools import partial

import torch
from gpu_peers import PEERS
from speed_layers import SCHEMES, milliseconds, print_head, print_row, random_layer, replace_linears, rotation
from torch import nn
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.graphs import use_graphs

DENSE = "torch, bfloat16"
LAYERS = [DENSE, "W4A16", *PEERS, "W8A8", "FP8_DYNAMIC", "NVFP4", "W3A16", "W4A16, g_idx"]
MODELS = [DENSE, "W4A16", "torch int4", "W8A8", "FP8_DYNAMIC", "NVFP4"]
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TOY_LLAMA = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
TOY_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOY_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


def make_layer(name: str, device: str, rows: int, columns: int) -> nn.Module:
    """A Linear with random weights: dense, one of torch's quantized products, or packed in the scheme of this name."""
    if name == DENSE:
        return nn.Linear(columns, rows, bias=False, device=device, dtype=torch.bfloat16)
    return PEERS[name](rows, columns, device) if name in PEERS else random_layer(SCHEMES[name], rows, columns, device)


def wait(device: str) -> float:
    """Wait until the device has finished its work, and return the time."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def microseconds(calls: list[Callable], arguments: list, args: argparse.Namespace, in_graph: bool = True) -> float:
    """The mean time of one call, in the median of several rounds of all `calls`.

    On a GPU with `in_graph`, a round is replayed from a CUDA graph, so that Python's time does not count.
    """
    if not args.toy:
        calls = calls * -(-20 // len(calls))  # A round has at least 20 calls.

    def run() -> None:
        for call in calls:
            call(*arguments)

    run()
    if in_graph and (device := device_for(torch.device(args.device))).has_graphs:
        _, run = device.record(run)
    return 1e3 * milliseconds([lambda: (run(), wait(args.device))], list, args.seconds) / len(calls)


def print_table(
    title: str, heads: list, names: list[str], measure: Callable, deadline: float, faster: Callable
) -> None:
    """Print a table with a row of `measure(name)` for each name, and each figure's speedup over the first row."""
    print_head(title, heads)
    first = None
    longest = 0.0
    for name in names:
        if (start := time.perf_counter()) + longest > deadline:
            print_row(name, ["left out: no time"])
            continue
        try:
            figures = measure(name)
        except RuntimeError as error:  # For example, this GPU lacks a peer's kernel.
            print_row(name, [f"failed: {str(error).splitlines()[0][:200]}"])
            continue
        if name == names[0]:
            first = figures
        cells = [f"{figure:.1f}" for figure in figures]
        if first:
            cells = [f"{figure:.1f} ({faster(figure, base):.2f}x)" for figure, base in zip(figures, first, strict=True)]
        print_row(name, cells)
        longest = max(longest, time.perf_counter() - start)


def time_layer(args: argparse.Namespace, name: str) -> list[float]:
    """The microseconds that one Linear takes for each number of rows, and then for one row without a CUDA graph."""
    layers = rotation(make_layer(name, args.device, *args.shape))[: 2 if args.toy else None]
    figures = []
    for count, in_graph in [*((count, True) for count in args.rows), (1, False)]:
        x = torch.randn(count, args.shape[1], dtype=torch.bfloat16, device=args.device)
        arguments = layers[0].arguments(x) if hasattr(layers[0], "arguments") else [x]
        figures.append(microseconds(layers, arguments, args, in_graph))
    return figures


def time_method(args: argparse.Namespace, counts: list[int], name: str) -> list[float]:
    """The microseconds that a W4A16 Linear takes by one method, which show where another should take over."""
    from hf_quant_plugin.kernels.gpu.product import Method, TritonProduct

    layers = rotation(make_layer("W4A16", args.device, *args.shape))[: 1 if args.toy else None]
    products = [TritonProduct(one.scheme, one.stored_tensors(), one.in_features, None) for one in layers]
    figures = []
    for count in counts:
        x = torch.randn(count, args.shape[1], dtype=torch.bfloat16, device=args.device)
        method = products[0].gemm_for(count, x.dtype) if name == "gemm" else Method(name)
        figures.append(microseconds([product.run for product in products], [method, x, None], args))
    return figures


def time_experts(args: argparse.Namespace, counts: list[int], name: str) -> list[float]:
    """The microseconds that a mixture of experts takes for each number of tokens."""
    config = Qwen3MoeConfig(**(TOY_EXPERTS if args.toy else EXPERTS))
    config._experts_implementation = "grouped_mm"
    with torch.device(args.device):
        experts = Qwen3MoeExperts(config).bfloat16()
    figures = []
    for parameter in experts.parameters():
        parameter.normal_(std=0.02)
    if name != DENSE:
        experts = replace_linears(SplitExperts(experts), partial(make_layer, name, args.device))
    for count in counts:
        x = torch.randn(count, config.hidden_size, dtype=torch.bfloat16, device=args.device)
        calls = []
        for _ in range(2 if args.toy else 20):  # Each call chooses other experts, so that they come from memory.
            weights, chosen = torch.rand(count, config.num_experts, device=args.device).topk(config.num_experts_per_tok)
            calls.append(partial(experts, x, chosen, weights.bfloat16()))
        figures.append(microseconds(calls, [], args))
    return figures


def make_llama(args: argparse.Namespace, blocks: int) -> nn.Module:
    """A dense model with random weights and this many blocks, otherwise shaped like Llama 3 8B."""
    gc.collect()
    with torch.device(args.device):
        config = LlamaConfig(**(TOY_LLAMA if args.toy else LLAMA) | {"num_hidden_layers": blocks})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def time_model(args: argparse.Namespace, name: str, way: str = "compiled") -> list[float]:
    """The tokens per second of decode and of the prompt, through `generate`.

    `way` is "eager", "recorded" for the CUDA graph that the commands use, or "compiled" for torch.compile's.
    """
    torch.compiler.reset()
    model = make_llama(args, args.blocks)
    if name != DENSE:
        replace_linears(model.model.layers, partial(make_layer, name, args.device))
    length, new = (8, 6) if args.toy else (512, 128)
    prompt = torch.randint(3, 60, (1, length), device=args.device)
    compiled = CompileConfig(fullgraph=True)
    if args.device != "cuda":
        compiled = CompileConfig(fullgraph=True, backend="eager", mode=None)
        compiled._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": compiled, "max_cache_len": length + new}
    if way != "compiled":
        options = {}
    if way == "recorded" and not use_graphs(model):
        raise RuntimeError("this device has no graphs")

    def seconds(tokens: int) -> float:
        start = wait(args.device)
        model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0, **options)
        return wait(args.device) - start

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    seconds(new)
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] > skips:
        raise RuntimeError("CUDA graphs were not used")
    # The first four tokens include recording and checking a graph.
    first, start, whole = (min(seconds(tokens) for _ in range(1 if args.toy else 2)) for tokens in (1, 4, new))
    if way == "recorded" and "generate" not in vars(model):
        raise RuntimeError("the model could not be recorded")
    return [(new - 4) / max(whole - start, 1e-9), length / first]


def main() -> None:
    """Print the tables that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["layers", "methods", "experts", "model"]
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--shape", type=int, nargs=2, default=[14336, 4096], metavar=("OUT", "IN"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256, 512, 2048])
    parser.add_argument("--blocks", type=int, default=LLAMA["num_hidden_layers"], help="of the whole model")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each cell, which takes at least two rounds")
    parser.add_argument("--minutes", type=float, default=9, help="for the whole run")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, whose times mean nothing")
    args = parser.parse_args()
    start = time.perf_counter()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. To try the script without one, pass --device cpu --toy")
    if args.toy:
        args.shape = [32, 128]
        args.rows = [1, 32]
        args.seconds = 0
        args.blocks = 1
    print(f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'CPU'}, torch {torch.__version__}")

    def table(part: str, title: str, heads: list, names: list[str], measure: Callable, share: float) -> None:
        """Print one part's table if it was asked for. The part may run until `share` of the time is gone."""
        if part in args.only:
            deadline = start + 60 * args.minutes * (share if "model" in args.only else 1)
            faster = (lambda rate, first: rate / first) if part == "model" else (lambda time, first: first / time)
            if args.toy:
                title += ", at toy size"
            print_table(title, heads, names, measure, deadline, faster)

    shape = " x ".join(map(str, args.shape))
    few = [count for count in args.rows if count <= 512]
    with torch.no_grad():
        heads = [*args.rows, "1, without a graph"]
        table("layers", f"Microseconds for a Linear of {shape}", heads, LAYERS, partial(time_layer, args), 0.25)
        if args.device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
            measure = partial(time_method, args, few)
            table("methods", "Microseconds for W4A16 by each method", few, ["dequantize", "gemv", "gemm"], measure, 0.3)
        measure = partial(time_model, args)
        table("model", "Tokens per second for Llama 3 8B", ["Decode", "Prompt"], MODELS, measure, 0.93)
        measure = partial(time_experts, args, few)
        table("experts", "Microseconds for the experts of Qwen3-30B-A3B", few, [DENSE, "W4A16"], measure, 1)


if __name__ == "__main__":
    main()
