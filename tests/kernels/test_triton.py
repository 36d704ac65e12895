"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.grids import fake_quantize_activations
from hf_quant_plugin.kernels import column_loop, select_kernel
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference

from .cases import GRIDS, SCHEMES, error, random_columns, random_input, random_layer

triton_kernel = pytest.importorskip("hf_quant_plugin.kernels.triton_kernel")
pytestmark = pytest.mark.filterwarnings("error::hf_quant_plugin.errors.FallbackWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RUNS_HERE = DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
ODD_WIDTHS = [f"int{bits}-zeros" for bits in (2, 3, 5, 6, 7)]
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def layer(name, rows, columns, dtype=torch.float32):
    tensors = {key: value.to(DEVICE) for key, value in random_layer(SCHEMES[name], rows, columns, dtype).items()}
    return triton_kernel.TritonKernel(SCHEMES[name], tensors, columns, True), ReferenceKernel(SCHEMES[name], tensors)


@pytest.mark.skipif(RUNS_HERE, reason="the tests run in this process")
def test_in_the_interpreter():
    """It has to be chosen before Triton is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestKernels"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]


class TestKernels:
    __test__ = RUNS_HERE

    @pytest.mark.parametrize("name", [name for name in SCHEMES if name not in ODD_WIDTHS])
    def test_every_scheme_on_each_path(self, name):
        # Token by token, split columns, and the dense or the integer product.
        for rows, columns, tokens in [(7, 2090, 2), (21, 530, 5), (70, 162, triton_kernel.MANY_TOKENS)]:
            kernel, reference = layer(name, rows, columns)
            x, bias = random_input(tokens, columns).to(DEVICE), torch.linspace(-1, 1, rows, device=DEVICE)
            assert error(kernel.run(x, bias), reference(x, bias)) < 1e-4, tokens

    @pytest.mark.parametrize("name", ["int4-g32-zeros", "int4-g_idx", "W8A8", "NVFP4"])
    @pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)])
    def test_16_bit_inputs(self, name, dtype):
        kernel, reference = layer(name, 20, 128, dtype)
        x = random_input(6, 128, dtype).view(2, 3, 128).to(DEVICE)
        out = kernel(x, None)
        assert (out.dtype, kernel.name) == (dtype, "triton")
        assert error(out, reference(x.float(), None)) < 2 * torch.finfo(dtype).eps

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("name", ["W8A8", "w8a8-static", "NVFP4"])
    def test_a_nan_stays_in_its_token(self, name):
        x = random_input(3, 64).to(DEVICE)
        x[0], x[1, 5] = 0, torch.nan
        out = layer(name, 9, 64)[0].run(x, None)
        assert out[0].eq(0).all() and out[1].isnan().all() and out[2].isfinite().all()

    @pytest.mark.parametrize(("fault", "words"), [(lambda out: out * 1.01, "differs"), (lambda out: 1 / 0, "failed")])
    def test_a_faulty_kernel_is_dropped_with_a_warning(self, monkeypatch, fault, words):
        kernel, reference = layer("int4-g64", 11, 64)
        run, x = kernel.run, random_input(1, 64).to(DEVICE)
        monkeypatch.setattr(kernel, "run", lambda *args: fault(run(*args)))
        monkeypatch.setattr(triton_kernel, "_verdicts", {})
        warn_of_reference.cache_clear()
        with pytest.warns(FallbackWarning, match=words):
            assert torch.equal(kernel(x, None), reference(x, None))
        assert torch.equal(kernel(x, None), reference(x, None)) and kernel.name == "reference"

    @pytest.mark.parametrize("change", ["g_idx", "zero point dtype", "alignment", "bias dtype"])
    def test_another_program_is_checked_again(self, monkeypatch, change):
        checked, scheme = [], SCHEMES["int4-g32-zeros"]
        monkeypatch.setattr(triton_kernel, "_verdicts", {})
        monkeypatch.setattr(triton_kernel.TritonKernel, "_check", lambda *call: checked.append(call))
        tensors = {key: value.to(DEVICE) for key, value in random_layer(scheme, 8, 64).items()}
        scale, bias = tensors["weight_scale"], torch.zeros(8, device=DEVICE)
        changed = {
            "g_idx": {"weight_g_idx": torch.arange(64, dtype=torch.int32, device=DEVICE) % 2},
            "zero point dtype": {"weight_zero_point": torch.zeros_like(scale, dtype=torch.int8)},
            "alignment": {"weight_scale": scale.new_ones(17)[1:].view(8, 2)},
        }.get(change, {})
        x, other_bias = random_input(3, 64).to(DEVICE), bias if changed else bias.half()
        for stored, added, count in [(tensors, bias, 1), (tensors, bias, 1), (tensors | changed, other_bias, 2)]:
            triton_kernel.TritonKernel(scheme, stored, 64, True)(x, added)
            assert len(checked) == count

    @pytest.mark.parametrize("grid", GRIDS)
    def test_the_column_loop(self, grid):
        for columns, rows in [(5, 11), (column_loop.MAX_BLOCK_COLUMNS, 200) if DEVICE == "cuda" else (1, 1)]:
            arguments = random_columns(grid, columns, rows, DEVICE)
            assert all(map(torch.equal, column_loop.in_triton(*arguments), column_loop.in_torch(*arguments)))

    @pytest.mark.parametrize("name", ["int4-g64", "W8A8", "NVFP4"])
    def test_later_calls_may_differ_in_alignment_and_strides(self, name):
        kernel, reference = layer(name, 16, 128)
        values, biases = random_input(16, 257).to(DEVICE), torch.linspace(-1, 1, 17, device=DEVICE)
        for tokens in (1, 3, 16, 7):
            shifted = values.flatten()[1 : 1 + tokens * 128].view(-1, 128)
            for x, bias in [(shifted.clone(), biases[:16]), (shifted, biases[1:]), (values[:tokens, 1::2], None)]:
                assert error(kernel.run(x, bias), reference(x, bias)) < 1e-4

    def test_what_it_cannot_read_is_refused(self):
        with pytest.raises(ValueError, match="4 or 8 bits"):
            layer("int3-zeros", 9, 64)
        tensors = random_layer(SCHEMES["int4-g32"], 9, 64)
        with pytest.raises(ValueError, match="do not match"):
            triton_kernel.TritonKernel(SCHEMES["int4-g32"], tensors, 128, True)

    @on_gpu
    @pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if scheme.input_activations])
    def test_the_reference_quantizes_inputs_as_on_the_cpu(self, name):
        scheme, x = SCHEMES[name], random_input(200, 128)
        tensors = random_layer(scheme, 9, 128)
        there = fake_quantize_activations(x.cuda(), scheme.input_activations, {k: v.cuda() for k, v in tensors.items()})
        assert torch.equal(there.cpu(), fake_quantize_activations(x, scheme.input_activations, tensors))

    @on_gpu
    @pytest.mark.parametrize("name", ["int4-g128", "W8A8", "NVFP4"])
    @pytest.mark.parametrize("tokens", [1, 64, 2048])
    def test_layers_of_a_real_size(self, name, tokens):
        scheme = SCHEMES[name]
        tensors = {key: value.cuda() for key, value in random_layer(scheme, 8192, 2048).items()}
        kernel, x = select_kernel(scheme, tensors, 2048), random_input(tokens, 2048, torch.bfloat16).cuda()
        assert error(kernel(x, None), ReferenceKernel(scheme, tensors)(x.float(), None)) < 2e-2
        assert kernel.name == "triton"


class Compiler:
    """Stands in for a program, and compiles what would have been launched."""

    def __init__(self, program, built):
        self.program, self.built, self.arg_names = program, built, program.arg_names

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **options):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        names, values = self.arg_names, dict(zip(self.arg_names, args, strict=True))
        # As at a launch, None and 1 become constants, and the compiler learns what is a multiple of 16.
        types, hints = {}, {}
        for index, parameter in enumerate(self.program.params):
            value = values[parameter.name]
            is_number = isinstance(value, int) and not parameter.do_not_specialize
            is_constant = parameter.is_constexpr or value is None or (is_number and value == 1)
            types[parameter.name] = "constexpr" if is_constant else mangle_type(value)
            if not is_constant and (torch.is_tensor(value) or (is_number and value % 16 == 0)):
                hints[index,] = [["tt.divisibility", 16]]
        constants = {name: values[name] for name in names if types[name] == "constexpr"}
        source = triton.compiler.ASTSource(self.program, types, constants, hints)
        for architecture in (80, 90):
            binary = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
            assert binary.asm["cubin"] and binary.metadata.shared < 99 * 1024
            self.built.append(binary.asm["ptx"])


@pytest.mark.skipif(not os.environ.get("HF_QUANT_SLOW_TESTS"), reason="set HF_QUANT_SLOW_TESTS=1")
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile and run it")
@pytest.mark.parametrize("name", ["int4-g128", "int4-g_idx-zeros", "W8A8", "NVFP4", "MXFP4A16", "fp8-weights"])
def test_it_compiles_for_sm_80_and_sm_90(monkeypatch, name):
    built, programs = [], triton_kernel.programs
    for program in ("gemv", "gemm", "dequantize", "quantize_token", "quantize_nvfp4"):
        monkeypatch.setattr(programs, program, Compiler(getattr(programs, program), built))
    kernel, _ = layer(name, 128, 512, torch.bfloat16)
    for tokens in (1, 8, triton_kernel.MANY_TOKENS):
        kernel.run(torch.zeros(tokens, 512, dtype=torch.bfloat16, device=DEVICE), None)
    assert sum("mma" in ptx and (".s8.s8" if name == "W8A8" else ".bf16.bf16") in ptx for ptx in built) >= 2
