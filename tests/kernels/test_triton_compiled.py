"""What Triton's compiler makes of the kernels for sm_80 and sm_90. It needs no GPU."""

import os
import runpy
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.kernel_cases import GGML_SCHEMES, SCHEMES, random_layer

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"),
]
on_request = pytest.mark.skipif(not os.environ.get("HF_QUANT_SLOW_TESTS"), reason="set HF_QUANT_SLOW_TESTS=1")

LIMITS = {"W4A16": 3.0, "NVFP4": 4.5, "W8A8": 3.5, "FP8_DYNAMIC": 3.5}
LIMITS |= {f"W{bits}A16": 3.5 for bits in (2, 3, 5, 6, 7, 8)}
LIMITS |= {"Q2_K": 3.8, "Q4_K": 3.6, "IQ4_XS": 5.3}


@pytest.fixture(scope="module")
def tools():
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "gpu_instructions.py"))


@pytest.mark.parametrize(
    "preset", [name if name == "W4A16" else pytest.param(name, marks=on_request) for name in LIMITS]
)
def test_instructions_per_weight(tools, preset):
    found = tools.count(preset, 90)
    assert found["instructions_per_weight"] <= LIMITS[preset]
    assert found["byte_loads_of_weights"] == 0
    assert found["spilled_bytes"] == 0
    assert found["barriers"] == 0
    # The loop that was counted holds one step's products, and keeps their denormals.
    assert 256 <= found["opcodes"]["FFMA"] < 300
    assert not any(opcode.startswith(("FFMA.FTZ", "FMUL.FTZ")) for opcode in found["opcodes"])


@on_request
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("name", "dtype", "shape", "counts", "grouped"),
    [
        ("int4-g128", torch.bfloat16, (2, 1024), (1, 16, 256), True),
        ("int4-g_idx-zeros", torch.bfloat16, (1, 512), (1, 16), False),
        ("int3-zeros", torch.float32, (1, 162), (1, 16, 300), False),
        ("W8A8", torch.bfloat16, (16, 1024), (16, 256, 300), False),
        ("w8a8-static", torch.float16, (1, 33), (1, 16), True),
        ("FP8_DYNAMIC", torch.bfloat16, (16, 512), (16, 300), False),
        ("NVFP4", torch.float16, (1, 512), (1, 64), True),
        ("MXFP8", torch.bfloat16, (1, 512), (300,), False),
        ("IQ4_XS", torch.bfloat16, (2, 544), (1, 16, 300), False),
        ("Q2_K", torch.float16, (2, 528), (1, 16), True),
    ],
    ids=str,
)
def test_every_method_compiles(tools, architecture, name, dtype, shape, counts, grouped):
    from hf_quant_plugin.kernels.gpu.product import TritonProduct
    from hf_quant_plugin.kernels.gpu.tiling import ARGUMENTS

    scheme, (rows, columns) = (SCHEMES | GGML_SCHEMES)[name], shape
    table = torch.zeros(5, len(ARGUMENTS) + 1, dtype=torch.int64) if grouped else None
    with tools.compiling_for(architecture) as built:
        product = TritonProduct(
            scheme, random_layer(scheme, rows, columns, dtype), columns, scheme.input_activations, table
        )
        methods = {product.methods(tokens, dtype)[0] for tokens in counts}
        for method in methods:
            x, chosen = torch.zeros(17, columns, dtype=dtype), torch.zeros(17, dtype=torch.int64) if grouped else None
            product.run(method, x, torch.zeros(rows, dtype=dtype), chosen)
    assert len(built) >= len(counts)
    for _, binary in built:
        instructions, resources = tools.disassemble(binary)
        assert binary.metadata.shared < 99 * 1024
        assert not any("FFMA.FTZ" in opcode for _, opcode, _ in instructions)
        if binary.name == "gemm" and dtype != torch.float32:
            assert any("MMA" in opcode for _, opcode, _ in instructions)
        if product.format.run > 1 and dtype != torch.float32:
            # The largest tile of sm_80 takes all of its registers.
            assert resources["STACK"] <= (64 if (architecture, binary.name) == (80, "gemm") else 0), binary.name


@pytest.mark.parametrize("name", ["int4-g128", "W8A8"])
@pytest.mark.parametrize("tokens", [pytest.param(3, marks=on_request), 17])
def test_a_t4_gets_methods_that_compile_and_no_gemm(tools, name, tokens):
    """Before sm_80, Triton's GEMM has no tensor cores, and the one for int8 does not compile."""
    from hf_quant_plugin.kernels.gpu.product import TritonProduct

    scheme = SCHEMES[name]
    with tools.compiling_for(75) as built:
        product = TritonProduct(scheme, random_layer(scheme, 16, 512, torch.float16), 512, scheme.input_activations)
        product.run(product.methods(tokens, torch.float16)[0], torch.zeros(tokens, 512, dtype=torch.float16), None)
    assert built
    assert "gemm" not in {binary.name for _, binary in built}
    assert not any(tools.disassemble(binary)[1]["STACK"] for _, binary in built)


def test_an_amd_gpu_is_not_taken_for_hopper():
    from hf_quant_plugin.kernels.gpu.launch import hardware_of

    mi250 = SimpleNamespace(major=9, minor=0, multi_processor_count=104, warp_size=64)
    assert hardware_of(mi250, is_amd=True) == (104, 0, 64)
    assert hardware_of(mi250, is_amd=True).suits_gemm


def test_a_slow_compilation_is_announced_once(monkeypatch, caplog):
    from hf_quant_plugin.kernels.gpu import launch

    def compile_until_announced(*arguments, **options):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()

    monkeypatch.setattr(launch, "_NOTICEABLE", 0)
    launch._announce_compiling.cache_clear()
    launcher = launch.Launcher(SimpleNamespace(arg_names=[], warmup=compile_until_announced), {})
    launcher.compile()
    launcher.compile()
    assert [record.message[:21] for record in caplog.records] == ["Compiling GPU kernels"]
