"""Count the instructions per weight in the main loop of each GPU kernel. This compiles them, and needs no GPU.

    python benchmarks/gpu_instructions.py [--json] [--rows 16] [PRESET ...]

The program counted is the one that a layer launches: Triton specializes it on the layer's own arguments.
A count is a floor on the time, and says nothing of latency.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_quant_plugin.formats.grids import GGML_GRIDS
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.product import TritonProduct

#: The number of streaming multiprocessors of a T4, an A100 and an H100.
PROCESSORS = {75: 40, 80: 108, 90: 132}
NAMES = [*(f"W{bits}A16" for bits in range(2, 9)), "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK"]
NAMES += ["NVFP4", "MXFP4", "MXFP8", *GGML_GRIDS]
SCHEMES = {**PRESETS, **{name: Scheme(weights=QuantArgs(type=name)) for name in GGML_GRIDS}}
#: A line of disassembly: an address, an opcode and its operands.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


@contextmanager
def compiling_for(architecture: int) -> Iterator[list]:
    """A context in which a launch only compiles, for this architecture. It yields the launchers and their binaries."""
    built = []
    target = GPUTarget("cuda", architecture, 32)
    # Triton keeps its binaries by device, so each architecture poses as one.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: architecture, get_current_stream=lambda _: 0
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(launch, "hardware", lambda _: launch.Hardware(PROCESSORS[architecture], architecture)),
        mock.patch.object(
            launch.Launcher, "__call__", lambda self, _, *args: built.append((self, self.compile(*args)))
        ),
    ):
        yield built


def disassemble(binary) -> tuple[list[tuple[int, str, str]], dict[str, int]]:
    """A binary's instructions, and its resources, such as REG and STACK."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}
    return [(int(address, 16), *rest) for address, *rest in INSTRUCTION.findall(text)], resources


def main_loop(instructions: list[tuple[int, str, str]]) -> Counter:
    """The count of each opcode in a program's main loop: the longest span from a backward branch to its target."""
    branches = [(int(operands.split()[-1], 16), at) for at, opcode, operands in instructions if opcode == "BRA"]
    first, last = max(branches, key=lambda span: span[1] - span[0])
    return Counter(opcode for at, opcode, _ in instructions if first <= at <= last)


def count(preset: str, architecture: int, shape: tuple[int, int] = (14336, 4096), tokens: int = 1) -> dict:
    """Compile the program that a preset's layer launches for this many tokens, and return its instruction counts."""
    scheme = SCHEMES[preset]
    rows, columns = shape
    specs = tensor_specs(scheme, rows, columns, torch.bfloat16)
    tensors = {name: torch.empty(size, dtype=dtype) for name, (size, dtype) in specs.items()}
    with compiling_for(architecture) as built:
        product = TritonProduct(scheme, tensors, columns, scheme.input_activations)
        method = product.methods(tokens, torch.bfloat16)[0]
        product.run(method, torch.empty(tokens, columns, dtype=torch.bfloat16), None)
    launcher, binary = next(pair for pair in built if pair[1].name == method.name)
    instructions, resources = disassemble(binary)
    tile = launcher.bound
    loop = main_loop(instructions)
    # One thread decodes this many weights in a step. If the compiler unrolled the loop, the result would be too high.
    weights = 32 * tile["ROWS"] if method.name == "gemv" else tile["BLOCK_N"] * 128 // (32 * binary.metadata.num_warps)
    outside = sum(opcode != "NOP" for _, opcode, _ in instructions) - loop.total()
    byte_loads = sum(n for opcode, n in loop.items() if re.match(r"LDG\S*\.[US]8", opcode))
    byte_scales = 0 if product.format.scales == "float" else weights // product.format.run
    return {
        "method": method.name,
        "instructions_per_weight": round(loop.total() / weights, 3),
        "with_the_code_outside_the_loop": round((loop.total() + outside / tile["steps"]) / weights, 3),
        "byte_loads_of_weights": max(byte_loads - byte_scales, 0),
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"] + resources["LOCAL"],
        "barriers": sum(n for opcode, n in loop.items() if opcode.startswith("BAR")),
        "opcodes": loop,
    }


def main() -> None:
    """Print the counts for the presets on the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=NAMES, metavar="PRESET")
    parser.add_argument("--json", action="store_true", help="print only the instructions per weight, for sm_90")
    parser.add_argument("--opcodes", action="store_true", help="list each loop's opcodes too")
    parser.add_argument("--shape", type=int, nargs=2, default=[14336, 4096], metavar=("OUT", "IN"))
    parser.add_argument("--rows", type=int, default=1, choices=range(1, 257), metavar="1..256")
    args = parser.parse_args()
    if unknown := set(args.presets) - SCHEMES.keys():
        parser.error(f"there is no preset {min(unknown)}; choose from {', '.join(SCHEMES)}")
    if args.json:
        key = "instructions_per_weight"
        print(json.dumps({name: {key: count(name, 90, args.shape, args.rows)[key]} for name in args.presets}))
        return
    for index, (name, architecture) in enumerate((name, sm) for name in args.presets for sm in PROCESSORS):
        result = {"preset": name, "target": f"sm_{architecture}", **count(name, architecture, args.shape, args.rows)}
        opcodes = result.pop("opcodes")
        if args.opcodes:
            result["opcodes"] = ", ".join(f"{n} {opcode}" for opcode, n in opcodes.most_common())
        if not index:
            print(f"| {' | '.join(key.replace('_', ' ').capitalize() for key in result)} |\n|{'---|' * len(result)}")
        print(f"| {' | '.join(map(str, result.values()))} |", flush=True)


if __name__ == "__main__":
    main()
