"""The C code without Python: under sanitizers, and on emulated CPUs. `make test-kernels` runs these."""

import copy
import ctypes
import itertools
import os
import re
import shutil
import struct
import subprocess
from array import array
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from support import fusing, models, packing
from support.kernel_cases import (
    GGML_SCHEMES,
    GRIDS,
    NATIVE_SCHEMES,
    attention_case,
    prompt_case,
    random_columns,
    random_input,
    random_layer,
    repack_in_whole_words,
)

from hf_quant_plugin.kernels import c_layer, c_structs, native
from hf_quant_plugin.kernels.reference import ReferenceKernel
from hf_quant_plugin.make.algorithms.column_loop import in_torch, scores_in_torch
from hf_quant_plugin.nn.block import block_statuses

pytestmark = pytest.mark.skipif(not os.environ.get("HF_QUANT_SLOW_TESTS"), reason="set HF_QUANT_SLOW_TESTS=1")

HERE = Path(__file__).parent / "standalone"
SOURCES = Path(c_layer.__file__).parent / "csrc"
INSTRUCTION_SETS = [SOURCES / "cpu.c", *sorted(SOURCES.glob("isa_*.c"))]
COMPILE = ["-std=gnu11", "-O2", "-fno-strict-aliasing", f"-I{SOURCES}", HERE / "driver.c"]
COMPILE += [path for path in sorted(SOURCES.glob("*.c")) if path.name != "module.c" and path not in INSTRUCTION_SETS]
LINEAR, NORM, ATTENTION, BLOCK, COLUMN_LOOP, DECODER = 1, 2, 3, 4, 5, 6
#: The lengths of the arrays in a `header` of driver.c.
NUMBERS, BUFFERS = 11, 15
HEADER = struct.Struct(f"{1 + NUMBERS}q3d{3 + 2 * BUFFERS}q")
DTYPES = list(c_layer.FLOAT_TYPES)
#: Rows, columns and tokens that leave a remainder in every loop, on each path of each vector width.
SHAPES = [(9, 34, 1), (67, 386, 3), (33, 256, 7), (101, 130, 35), (13, 1090, 1), (10, 530, 67)]
#: The same for llama.cpp's grids, with a row's groups in place of its columns.
GROUP_SHAPES = [(9, 1, 1), (67, 19, 3), (33, 16, 7), (101, 5, 35), (45, 147, 1), (16, 35, 67)]


def fields(tensor):
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes, c_layer.FLOAT_TYPES.get(tensor.dtype, 0))


def struct_bytes(kind, value):
    """The bytes that the C code makes of a struct or a number from c_structs.py."""
    if kind not in c_structs.LAYOUTS:
        return struct.pack("d" if kind == "double" else "q", value or 0)
    size, layout = c_structs.LAYOUTS[kind]
    data = bytearray(size)
    if value is not None:
        for (element, offset, count), given in zip(layout.values(), value, strict=True):
            items = given if count > 1 and given is not None else [given]
            encoded = b"".join(struct_bytes(element, item) for item in items)
            data[offset : offset + len(encoded)] = encoded
    return bytes(data)


def encode(kind, numbers, buffers, expected, dtype, reals=(0, 0), tolerance=5e-4):
    """A `header` of driver.c, and what follows it."""
    addresses, sizes, types = zip(*buffers, *[(0, 0, 0)] * (BUFFERS - len(buffers)), strict=True)
    tolerance += torch.finfo(dtype).eps / 2
    result = c_layer.FLOAT_TYPES[dtype], expected.shape[-1], expected.numel()
    head = HEADER.pack(kind, *numbers, *[0] * (NUMBERS - len(numbers)), *reals, tolerance, *result, *sizes, *types)
    return head + b"".join(map(ctypes.string_at, addresses, sizes)) + expected.contiguous().numpy().tobytes()


def linear_case(described, reference, tokens, dtype, tolerance=5e-4):
    rows, columns = described.rows, described.columns
    numbers = array("q", struct_bytes("hfq_layer", described.to_struct()))
    x, bias = random_input(tokens, columns, dtype), torch.linspace(-1, 1, rows, dtype=dtype) if tokens > 1 else None
    if tokens > 3 and dtype == torch.float32:
        x[1, -1], x[2] = torch.nan, 0
    buffers = [*(numbers[NUMBERS + 3 * index :][:3] for index in range(BUFFERS - 2)), fields(x), fields(bias)]
    return encode(LINEAR, numbers[:NUMBERS], buffers, reference(x.float(), bias), dtype, tolerance=tolerance)


def linear_cases():
    dtypes = itertools.cycle([*DTYPES, torch.float32, torch.float32])
    layers = [*itertools.product(NATIVE_SCHEMES.items(), SHAPES)]
    for (name, scheme), (rows, groups, tokens) in itertools.product(GGML_SCHEMES.items(), GROUP_SHAPES):
        layers.append(((name, scheme), (rows, groups * scheme.weights.group_size, tokens)))
    for (name, scheme), (rows, columns, tokens) in layers:
        inputs, dtype = scheme.input_activations, next(dtypes)
        if inputs is None or c_layer.quantizes_in_c(inputs):
            tensors = random_layer(scheme, rows, columns, dtype)
            if rows == 67:
                tensors = repack_in_whole_words(scheme, tensors, columns)
            described = c_layer.packed_layout(scheme, tensors, columns, inputs)
            yield f"{name} {rows} {dtype}", linear_case(described, ReferenceKernel(scheme, tensors), tokens, dtype)
        if inputs is None and tokens > 30:
            described = c_layer.packed_layout(scheme, tensors, columns, None, roundable=True)
            reference = ReferenceKernel(scheme, tensors)
            yield f"{name} {rows} int8", linear_case(described, reference, tokens, dtype, 0.1)
    for dtype, (rows, columns, tokens) in itertools.product(DTYPES, SHAPES):
        weight = random_input(rows, columns, dtype, seed=1) / 8

        def reference(x, bias, weight=weight):
            return torch.nn.functional.linear(x, weight.float(), None if bias is None else bias.float())

        yield f"dense {rows} {dtype}", linear_case(c_layer.dense_layout(weight), reference, tokens, dtype)


def other_cases():
    for dtype, columns in itertools.product(DTYPES, (1, 77, 256)):
        x, weight = random_input(3, columns, dtype), random_input(1, columns, dtype, seed=1)[0]
        expected = torch.nn.functional.rms_norm(x.float(), [columns], weight.float() + 1, 0.01)
        yield f"norm {columns} {dtype}", encode(NORM, [], [fields(x), fields(weight)], expected, dtype, (0.01, 1))
    for dtype, (length, head_dim) in itertools.product(DTYPES, [(1, 16), (37, 80), (16, 144)]):
        query, key, value, mask, expected = attention_case(2, 4, 2, length, head_dim, dtype, masked=length > 16)
        numbers = [2, 4, 2, length, head_dim, *key.stride()[:2], *value.stride()[:2]]
        buffers = [fields(tensor) for tensor in (query, key, value, mask)]
        yield f"attention {length} {dtype}", encode(ATTENTION, numbers, buffers, expected, dtype, (head_dim**-0.5, 0))
        *inputs, expected = prompt_case(2, 4, 2, 2 * length + 1, head_dim, dtype)
        numbers = [2, 4, 2, 2 * length + 1, head_dim, *inputs[1].stride()[:2] * 2]
        case = encode(ATTENTION, numbers, [*map(fields, inputs)], expected, dtype, (head_dim**-0.5, 1))
        yield f"prompt attention {length} {dtype}", case
    for grid, shape in itertools.product(GRIDS, [(1, 1), (9, 135)]):
        wanted, reference, feedback, scale, zero_point, rounding = random_columns(grid, *shape)
        bottom, top, *reals = rounding.rounding_constants
        levels = struct.unpack("2q", struct.pack("16b", *(rounding.levels or [0] * 16)))
        inputs = [wanted, reference, feedback, scale, zero_point]
        numbers, expected = [*shape, int(2 * bottom), int(2 * top), *levels], torch.cat(in_torch(*inputs, rounding))
        case = encode(COLUMN_LOOP, numbers, [*map(fields, inputs)], expected, torch.float32, reals)
        yield f"column loop {grid} {shape}", case
        # Each column's scales serve as one trial.
        costs = wanted.abs()
        losses = scores_in_torch(wanted, reference, feedback, costs, scale, zero_point, rounding)
        case = encode(
            COLUMN_LOOP, [*numbers, len(scale)], [*map(fields, [*inputs, costs])], losses, torch.float32, reals
        )
        yield f"trial scales {grid} {shape}", case


def record_calls(model, ids):
    """Each C call of a generation, as a case. What is expected is this CPU's result, which tests/nn checks."""
    real = {
        name: getattr(native.extension, name) for name in ("plan_block", "run_block", "plan_decoder", "run_decoder")
    }
    descriptions, recorded = {}, []

    def plan_block(isa, block, experts):
        made = real["plan_block"](isa, block, experts)
        descriptions[made] = struct_bytes("hfq_block", block) + b"".join(struct_bytes("hfq_mlp", e) for e in experts)
        return made

    def plan_decoder(isa, decoder, blocks, memories):
        made = real["plan_decoder"](isa, decoder, blocks, memories)
        own = struct_bytes("hfq_decoder", decoder) + b"".join(struct_bytes("hfq_block_memory", m) for m in memories)
        descriptions[made] = [descriptions[block] for block in blocks], own, decoder.batch
        return made

    def record(kind, blocks, call, result, rows, run):
        # Only addresses are numbers of this size, and each is followed by its tensor's size.
        places = {a: n for a, n in itertools.pairwise(array("q", b"".join([*blocks, call]))) if 2**22 < a < 2**48}
        table = array("q", itertools.chain(*places.items()))
        contents = b"".join(map(ctypes.string_at, places, places.values()))
        parts = [torch.frombuffer(bytearray(p), dtype=torch.uint8) for p in (b"".join(blocks), call, table, contents)]
        done = run()
        output = torch.frombuffer(bytearray(ctypes.string_at(result, places[result])), dtype=model.dtype)
        expected, tolerance = output.float().view(rows, -1), 2e-3 + 8 * torch.finfo(model.dtype).eps
        recorded.append(
            encode(kind, [result, len(blocks)], [*map(fields, parts)], expected, model.dtype, tolerance=tolerance)
        )
        return done

    def run_block(made, confirm, call):
        result, _, _ = call.queries if call.steps == c_structs.CONSTANTS["STEP_PROJECT"] else call.out
        run = partial(real["run_block"], made, confirm, call)
        return record(
            BLOCK, [descriptions[made]], struct_bytes("hfq_block_call", call), result, call.batch * call.tokens, run
        )

    def run_decoder(made, confirm, call):
        blocks, own, batch = descriptions[made]
        run = partial(real["run_decoder"], made, confirm, call)
        return (
            record(DECODER, blocks, struct_bytes("hfq_decoder_call", call) + own, call.out[0], batch, run)
            if blocks
            else run()
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native.extension, "plan_block", plan_block)
        patch.setattr(native.extension, "plan_decoder", plan_decoder)
        assert set(block_statuses(model)) == {"fused"}
        patch.setattr(native.extension, "run_block", run_block)
        patch.setattr(native.extension, "run_decoder", run_decoder)
        fusing.generate(model, ids, 3)
    assert len(recorded) > 3
    return recorded


def block_cases():
    sizes = {"hidden_size": 54, "intermediate_size": 70, "num_attention_heads": 6, "num_key_value_heads": 2}
    kinds = [
        ("gemma3_text", torch.bfloat16, {"head_dim": 80}),
        ("phi3", torch.float16, {"partial_rotary_factor": 0.375}),
    ]
    kinds += [("qwen3_moe", torch.float32, {"num_experts": 9}), ("qwen3_5_text", torch.bfloat16, {})]
    kinds += [("qwen3_5_moe_text", torch.float32, {"linear_value_head_dim": 80}), ("gpt_oss", torch.float32, {})]
    kinds += [("gemma4_text/experts", torch.float32, {}), ("gemma4_text/shared", torch.float32, {})]
    for index, (kind, dtype, changes) in enumerate(kinds):
        # Two of the prompts are longer than the part that a block takes at once.
        for shape in [(1, 2), (3, 173) if kind in ("qwen3_moe", "qwen3_5_text") else (3, 19)]:
            model, _ = fusing.pair(kind, packing.int_scheme(3, 32, symmetric=False), dtype, **sizes, **changes)
            if index % 2:
                adapter = peft.LoraConfig(r=3 + 5 * index, target_modules=r".*attn\..*proj.*", init_lora_weights=False)
                model = peft.get_peft_model(model, adapter).eval()
            model, ids = copy.deepcopy(model), models.tokens(*shape, vocabulary=99)
            ids[1:, :2] = 0
            for step, case in enumerate(record_calls(model, ids)):
                yield f"block {kind} {shape} {step}", case


@pytest.fixture(scope="module")
def cases():
    names, data = zip(*linear_cases(), *other_cases(), *block_cases(), strict=True)
    return names, b"".join(data) + bytes(HEADER.size)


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
    run(compiler, *COMPILE, *INSTRUCTION_SETS, *flags, "-pthread", "-lm", "-o", tmp_path / "driver")
    assert "portable" in passed(run(tmp_path / "driver", input=cases[1]), cases[0])


@pytest.mark.parametrize("flags", [[], ["-DNEWEST"]], ids=["avx512", "avx512_bf16"])
def test_avx512_in_plain_c(cases, tmp_path, flags):
    flags = [*flags, "-O0", "-fsanitize=address", "-Wno-psabi"]
    run("gcc", *COMPILE, HERE / "emulated_avx512.c", *flags, "-pthread", "-lm", "-o", tmp_path / "driver")
    assert passed(run(tmp_path / "driver", input=cases[1]), cases[0]) == ["emulated"]


def test_arm_in_qemu(cases, tmp_path):
    run("aarch64-linux-gnu-gcc", *COMPILE, *INSTRUCTION_SETS, "-static", "-pthread", "-lm", "-o", tmp_path / "driver")
    for cpu, sets in {"neoverse-n1": ["neon_dot", "neon", "portable"], "cortex-a53": ["neon", "portable"]}.items():
        assert passed(run("qemu-aarch64", "-cpu", cpu, tmp_path / "driver", input=cases[1]), cases[0]) == sets
