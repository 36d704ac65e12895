"""The C code without Python: under sanitizers, and on emulated CPUs. `make test-kernels` runs these."""

import ctypes
import itertools
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from hf_quant_plugin.formats.grids import rounding_constants
from hf_quant_plugin.kernels import layout
from hf_quant_plugin.kernels.column_loop import in_torch
from hf_quant_plugin.kernels.reference import ReferenceKernel

from .cases import (
    GRIDS,
    NATIVE_SCHEMES,
    attention_case,
    random_columns,
    random_input,
    random_layer,
    repack_in_whole_words,
    rotary_case,
)

pytestmark = pytest.mark.skipif(not os.environ.get("HF_QUANT_SLOW_TESTS"), reason="set HF_QUANT_SLOW_TESTS=1")

HERE = Path(__file__).parent / "standalone"
SOURCES = Path(layout.__file__).parent / "csrc"
COMPILE = ["-std=gnu11", "-O2", "-fno-strict-aliasing", f"-I{SOURCES}", HERE / "driver.c"]
COMPILE += [path for path in sorted(SOURCES.glob("*.c")) if path.name != "module.c"]
LINEAR, NORM, ATTENTION, ROTARY, COLUMN_LOOP = 1, 2, 3, 4, 5
DTYPES = list(layout.FLOAT_TYPES)
#: Rows, columns and tokens that leave a remainder in every loop, on each path of each vector width.
SHAPES = [(9, 34, 1), (67, 386, 3), (33, 256, 7), (101, 130, 35), (13, 1090, 1), (10, 530, 67)]


def fields(tensor):
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes, layout.FLOAT_TYPES.get(tensor.dtype, 0))


def encode(kind, numbers, buffers, expected, dtype, reals=(0, 0)):
    """A `header` of driver.c, and what follows it."""
    addresses, sizes, types = zip(*buffers, *[(0, 0, 0)] * (11 - len(buffers)), strict=True)
    tolerance = 5e-4 + torch.finfo(dtype).eps / 2
    result = layout.FLOAT_TYPES[dtype], expected.shape[-1], expected.numel()
    head = struct.pack(
        "10q3d25q", kind, *numbers, *[0] * (9 - len(numbers)), *reals, tolerance, *result, *sizes, *types
    )
    return head + b"".join(map(ctypes.string_at, addresses, sizes)) + expected.contiguous().numpy().tobytes()


def linear_case(described, reference, tokens, dtype):
    rows, columns, *_ = numbers = described.fields()
    x, bias = random_input(tokens, columns, dtype), torch.linspace(-1, 1, rows, dtype=dtype) if tokens > 1 else None
    if tokens > 3 and dtype == torch.float32:
        x[1, -1], x[2] = torch.nan, 0
    buffers = [*zip(numbers[9::3], numbers[10::3], numbers[11::3], strict=True), fields(x), fields(bias)]
    return encode(LINEAR, numbers[:9], buffers, reference(x.float(), bias), dtype)


def linear_cases():
    dtypes = itertools.cycle([*DTYPES, torch.float32, torch.float32])
    for (name, scheme), (rows, columns, tokens) in itertools.product(NATIVE_SCHEMES.items(), SHAPES):
        inputs, dtype = scheme.input_activations, next(dtypes)
        if inputs is None or layout.quantizes_in_c(inputs):
            tensors = random_layer(scheme, rows, columns, dtype)
            if rows == 67:
                tensors = repack_in_whole_words(scheme, tensors, columns)
            described = layout.packed_layout(scheme, tensors, columns, inputs)
            yield f"{name} {rows} {dtype}", linear_case(described, ReferenceKernel(scheme, tensors), tokens, dtype)
    for dtype, (rows, columns, tokens) in itertools.product(DTYPES, SHAPES):
        weight = random_input(rows, columns, dtype, seed=1) / 8

        def reference(x, bias, weight=weight):
            return torch.nn.functional.linear(x, weight.float(), None if bias is None else bias.float())

        yield f"dense {rows} {dtype}", linear_case(layout.dense_layout(weight), reference, tokens, dtype)


def other_cases():
    for dtype, columns in itertools.product(DTYPES, (1, 77, 256)):
        x, weight = random_input(3, columns, dtype), random_input(1, columns, dtype, seed=1)[0]
        expected = torch.nn.functional.rms_norm(x.float(), [columns], weight.float() + 1, 0.01)
        yield f"norm {columns} {dtype}", encode(NORM, [], [fields(x), fields(weight)], expected, dtype, (0.01, 1))
    for dtype, (length, width) in itertools.product(DTYPES, [(1, 16), (37, 80), (16, 144)]):
        query, key, value, mask, expected = attention_case(2, 4, 2, length, width, dtype, masked=length > 16)
        numbers = [2, 4, 2, length, width, *key.stride()[:2], *value.stride()[:2]]
        buffers = [fields(tensor) for tensor in (query, key, value, mask)]
        yield f"attention {length} {dtype}", encode(ATTENTION, numbers, buffers, expected, dtype, (width**-0.5, 0))
    for dtype, width in itertools.product(DTYPES, (2, 38, 64)):
        *inputs, results = rotary_case(1, 5, width, dtype)
        expected = torch.cat([result.transpose(1, 2).reshape(-1, width) for result in results])
        yield f"rotary {width} {dtype}", encode(ROTARY, [15, width], [*map(fields, inputs)], expected, dtype)
    for grid, shape in itertools.product(GRIDS, [(1, 1), (9, 135)]):
        *inputs, args = random_columns(grid, *shape)
        (bottom, top, *reals), expected = rounding_constants(args), torch.cat(in_torch(*inputs, args))
        numbers, buffers = [*shape, int(bottom), int(top)], [*map(fields, inputs)]
        yield f"column loop {grid} {shape}", encode(COLUMN_LOOP, numbers, buffers, expected, torch.float32, reals)


@pytest.fixture(scope="module")
def cases():
    names, data = zip(*linear_cases(), *other_cases(), strict=True)
    return names, b"".join(data) + bytes(38 * 8)


def run(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, timeout=3000, **options)
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert not done.returncode, output[-4000:]
    return output


def passed(output, names):
    """The instruction sets that passed every case."""
    assert [(isa, names[int(index)]) for isa, index in re.findall(r"failed (\w+) (\d+)", output)] == []
    return re.findall(rf"passed (\w+) {len(names)}\b", output)


@pytest.mark.parametrize(("compiler", "checks"), [("gcc", "address,undefined,float-cast-overflow"), ("clang", "")])
def test_this_cpu(cases, tmp_path, compiler, checks):
    flags = [f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-O1"] if checks else []
    run(compiler, *COMPILE, *flags, "-pthread", "-lm", "-o", tmp_path / "driver")
    assert "portable" in passed(run(tmp_path / "driver", input=cases[1]), cases[0])


def test_arm_in_qemu(cases, tmp_path):
    run("aarch64-linux-gnu-gcc", *COMPILE, "-static", "-pthread", "-lm", "-o", tmp_path / "driver")
    for cpu, sets in {"neoverse-n1": ["neon_dot", "neon", "portable"], "cortex-a53": ["neon", "portable"]}.items():
        assert passed(run("qemu-aarch64", "-cpu", cpu, tmp_path / "driver", input=cases[1]), cases[0]) == sets
