"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import dataclasses
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import models
from support.kernel_cases import (
    GGML_SCHEMES,
    GRIDS,
    SCHEMES,
    error,
    random_columns,
    random_input,
    random_layer,
    repack_in_whole_words,
)

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.kernels import first_use, select_experts_kernel, select_kernel
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference
from hf_quant_plugin.make.algorithms import column_loop
from hf_quant_plugin.nn import grouped_experts
from hf_quant_plugin.nn.experts import SplitExperts, split_experts
from hf_quant_plugin.nn.linear import PackedLinear

pytest.importorskip("triton")

from hf_quant_plugin.kernels.gpu import launch
from hf_quant_plugin.kernels.gpu.experts import TritonExperts
from hf_quant_plugin.kernels.gpu.linear import TritonKernel
from hf_quant_plugin.kernels.gpu.product import DEQUANTIZE, GEMV, INT_MM, SCALED_MM, Method, TritonProduct

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hf_quant_plugin.errors.FallbackWarning")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RUNS_HERE = DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
GEMM = Method("gemm", 16)
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
#: These differ from another scheme only in group size or by unquantized inputs, so only a GPU runs them.
LIKE_ANOTHER = {"int4-g64", "int4-g16-zeros", "int4-g128-zeros", "NVFP4A16", "MXFP4A16", "MXFP8A16"}
ALL = SCHEMES | GGML_SCHEMES


def stored(name, rows, columns, dtype=torch.float32, seed=0):
    return {key: value.to(DEVICE) for key, value in random_layer(ALL[name], rows, columns, dtype, seed).items()}


def layer(name, rows, columns, dtype=torch.float32, seed=0):
    return TritonKernel(ALL[name], stored(name, rows, columns, dtype, seed), columns, True)


def error_of(kernel, method, tokens, dtype=torch.float32):
    """The error of a method against the reference, on random tokens and with a bias."""
    format = kernel.product.format
    x, bias = random_input(tokens, format.K, dtype).to(DEVICE), torch.linspace(-1, 1, format.N, device=DEVICE)
    return error(kernel.product.run(method, x, bias), kernel.reference(x.float(), bias))


def packed_experts(architecture, name="int4-g32"):
    """Four experts on the Triton kernels, and the same on the reference."""
    model = models.tiny(architecture, models.NARROW, intermediate_size=32, hidden_size=16, num_hidden_layers=1)
    split_experts(model)
    experts = next(module for module in model.modules() if isinstance(module, SplitExperts)).to(DEVICE)
    for seed, (path, dense) in enumerate(list(experts.named_modules())):
        if isinstance(dense, torch.nn.Linear):
            tensors = stored(name, *dense.weight.shape, seed=seed)
            experts.set_submodule(path, PackedLinear.replacing(dense, SCHEMES[name], tensors))
    reference = copy.deepcopy(experts)
    for module in reference.modules():
        if isinstance(module, PackedLinear):
            module.backend = "reference"
            module.warm_up()
    return experts, reference


@pytest.fixture
def accesses(monkeypatch):
    """Fails a test whose programs touch memory outside their tensors. Lists the first byte of each tensor touched."""
    if DEVICE == "cuda":
        return None
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    touched, spans, in_tables = set(), [], []
    call, join = launch.Launcher.__call__, TritonExperts.__init__

    def span(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    def joining(self, *arguments):
        join(self, *arguments)
        in_tables.extend(tensor for row in self._rows for tensor in row)

    def launching(self, grid, *arguments):
        tensors = [value for value in (*arguments, *self.bound.values(), *in_tables) if torch.is_tensor(value)]
        spans[:] = np.array(sorted({span(tensor) for tensor in tensors}), np.uint64).T
        call(self, grid, *arguments)
        spans.clear()

    def watching(original, mask_at):
        def access(self, pointers, *arguments, **options):
            addresses = pointers.data[np.broadcast_to(arguments[mask_at].data, pointers.data.shape).astype(bool)]
            if spans and addresses.size:
                index = np.searchsorted(spans[0], addresses.min(), side="right") - 1
                last = int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8
                assert index >= 0, "out of bounds"
                assert last <= spans[1][index], "out of bounds"
                touched.add(int(spans[0][index]))
            return original(self, pointers, *arguments, **options)

        return access

    # The interpreter ignores this option of a launch, and would spend a quarter of its time on it.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=launch.OPTIONS["sanitize_overflow"])
    monkeypatch.setattr(interpreter_builder, "options", options)
    monkeypatch.setattr(TritonExperts, "__init__", joining)
    monkeypatch.setattr(launch.Launcher, "__call__", launching)
    for name, mask_at in [("create_masked_load", 0), ("create_masked_store", 1)]:
        monkeypatch.setattr(InterpreterBuilder, name, watching(getattr(InterpreterBuilder, name), mask_at))
    return touched


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Packed modules take the Triton kernels, and skip the first-use checks, which other tests cover."""

    def select(scheme, tensors, columns, backend, quantize_activations):
        triton = backend == "auto"
        return TritonKernel(scheme, tensors, columns, True) if triton else ReferenceKernel(scheme, tensors)

    monkeypatch.setattr("hf_quant_plugin.nn.linear.select_kernel", select)
    monkeypatch.setattr(grouped_experts, "has_kernels", lambda x: True)
    monkeypatch.setattr(first_use, "verdicts", {})
    monkeypatch.setattr(first_use, "run_trial", lambda *arguments: None)
    with torch.no_grad():
        yield


@pytest.mark.skipif(RUNS_HERE, reason="the tests run in this process")
def test_in_the_interpreter(subtests, tmp_path):
    """Runs this file in a new process, since the interpreter has to be chosen before Triton is imported.

    Each test there is reported as a subtest here. To run only some, set TRITON_INTERPRET=1.
    """
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", __file__]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), (done.stdout + done.stderr)[-4000:]
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.find("skipped") is None]
    assert cases
    for case in cases:
        with subtests.test(case.get("name")):
            for failure in (*case.iter("failure"), *case.iter("error")):
                pytest.fail(failure.text, pytrace=False)


@pytest.mark.usefixtures("accesses")
class TestSchemes:
    __test__ = RUNS_HERE

    @pytest.mark.parametrize(
        "name", [pytest.param(name, marks=on_gpu) if name in LIKE_ANOTHER else name for name in SCHEMES]
    )
    def test_every_scheme_by_each_method(self, name):
        """The shapes take turns: rows that end inside a word, and rows of whole vectors."""
        turn = list(SCHEMES).index(name)
        calls = [(GEMV, 1 + (turn % 4 == 0), 1), (GEMM, 21, 5), (DEQUANTIZE, 13, 2)]
        for index, (method, rows, tokens) in enumerate(calls):
            if method == DEQUANTIZE and turn % 3 and DEVICE == "cpu":
                continue  # it decodes with the GEMM's code
            assert error_of(layer(name, rows, (162, 224)[(turn + index) % 2]), method, tokens) < 1e-4, method

    @pytest.mark.parametrize("name", GGML_SCHEMES)
    def test_llamacpps_grids(self, name):
        """A row ends inside its second block, and with groups of 16 inside a chunk."""
        columns = 256 + 3 * ALL[name].weights.group_size
        calls = [(GEMV, 2, 1), (DEQUANTIZE, 5, 2) if DEVICE == "cpu" and name != "Q4_K" else (GEMM, 21, 5)]
        for method, rows, tokens in calls:
            assert error_of(layer(name, rows, columns), method, tokens) < 1e-4, method


@pytest.mark.usefixtures("accesses")
class TestKernels:
    __test__ = RUNS_HERE

    @pytest.mark.parametrize(
        ("name", "method", "rows", "columns", "tokens"),
        [
            ("int3-zeros", GEMV, 11, 96, 1),  # blocks of rows that overlap
            ("int4-g128", GEMV, 1, 4096 + 1024, 1),  # several warps and steps
            ("int5-zeros", GEMV, 1, 1024, 2),  # no masks
            ("W8A8", GEMV, 1, 33, 8),
            ("NVFP4", GEMV, 1, 18, 2),
            ("int4-g32-zeros", GEMM, 70, 530, 3),  # split columns
            ("W8A8", GEMM, 7, 1024, 19),
            ("int6-zeros", Method("gemm", 64 if DEVICE == "cpu" else 16), 5, 128, 70),
            ("MXFP4A16", Method("gemm", 128 if DEVICE == "cpu" else 16), 130, 96, 3),
            ("Q4_1", GEMM, 3, 32, 3),  # one group in a row
            ("Q3_K", GEMM, 3, 16, 3),
            ("int7-zeros", DEQUANTIZE, 70, 100, 1),
            ("W8A8", INT_MM, 16, 48, 17),
            ("w8a8-static", INT_MM, 16, 48, 17),
        ],
        ids=str,
    )
    def test_awkward_shapes(self, name, method, rows, columns, tokens):
        assert error_of(layer(name, rows, columns), method, tokens) < 1e-4

    @pytest.mark.parametrize("name", ["FP8", "FP8_DYNAMIC"])
    def test_torchs_fp8_product(self, name):
        kernel = layer(name, 16, 48)
        if SCALED_MM not in kernel.product.methods(300, torch.bfloat16):
            pytest.skip("needs sm_90")
        assert error_of(kernel, SCALED_MM, 3, torch.bfloat16) < 2e-2

    @pytest.mark.parametrize("name", ["int3-zeros", "int4-g_idx", "W8A8", "NVFP4", "MXFP8"])
    @pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)])
    def test_16_bit_inputs(self, name, dtype):
        for method, rows, tokens in [(GEMV, 1, 1), (GEMM, 20, 6)]:
            assert error_of(layer(name, rows, 160, dtype), method, tokens, dtype) < 2 * torch.finfo(dtype).eps

    @pytest.mark.parametrize("name", ["int8-zeros", "MXFP4A16", "fp8-weights"])
    def test_huge_and_tiny_inputs(self, name):
        """The GEMV multiplies by denormals."""
        kernel = layer(name, 1, 70)
        x = (random_input(3, 70) * torch.tensor([[1e-28], [1e15], [1e34]])).to(DEVICE)
        assert error(kernel.product.run(GEMV, x, None), kernel.reference(x, None)) < 1e-4

    @pytest.mark.parametrize("columns", [33, 70, 1024])
    def test_the_gemv_reads_bfloat16(self, columns):
        assert error_of(layer("int4-g32", 2, columns, torch.bfloat16), GEMV, 1, torch.bfloat16) < 2**-6

    @pytest.mark.parametrize("has_fp8", [False, True])
    def test_every_fp8_code(self, monkeypatch, has_fp8):
        if has_fp8 and launch.hardware(torch.device(DEVICE)).architecture < 89:
            pytest.skip("needs sm_89")
        monkeypatch.setattr(launch, "hardware", lambda _: launch.Hardware(4, 90 if has_fp8 else 80))
        codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(8, 32)
        weight = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        tensors = {"weight": weight, "weight_scale": torch.ones(8, 1, device=DEVICE)}
        found = TritonProduct(SCHEMES["fp8-weights"], tensors, 32, None).run(GEMM, torch.eye(32, device=DEVICE), None)
        assert torch.equal(found.T, weight.float())

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("name", ["int4-g32", "W8A8", "w8a8-static", "NVFP4", "MXFP4"])
    def test_a_nan_stays_in_its_token(self, name):
        x = random_input(3, 64).to(DEVICE)
        x[0], x[1, 5] = 0, torch.nan
        for method in (GEMV, GEMM) if name == "int4-g32" else (GEMM,):
            out = layer(name, 1, 64).product.run(method, x, None)
            assert out[0].eq(0).all()
            assert out[1].isnan().all()
            assert out[2].isfinite().all()

    @pytest.mark.parametrize(("fault", "words"), [(lambda out: out * 1.01, "differs"), (lambda out: 1 / 0, "failed")])
    def test_a_faulty_method_is_dropped_with_a_warning(self, monkeypatch, fault, words):
        kernel, x, faulty = layer("int4-g64", 1, 64), random_input(1, 64).to(DEVICE), {GEMV}
        run, expected = kernel.product.run, kernel.reference(x, None)
        monkeypatch.setattr(
            kernel.product, "run", lambda how, *rest, **_: (fault if how in faulty else abs)(run(how, *rest))
        )
        monkeypatch.setattr(kernel.product, "only_launches", lambda *_: False)
        monkeypatch.setattr(kernel, "reference", lambda *arguments, exact=kernel.reference: abs(exact(*arguments)))
        monkeypatch.setattr(first_use, "verdicts", {})
        with pytest.warns(FallbackWarning, match=f"gemv.*{words}"):
            assert error(kernel(x, None), abs(expected)) < 1e-4
        assert error(kernel(x, None), abs(expected)) < 1e-4
        assert kernel.name == "triton"
        faulty.update({GEMM, DEQUANTIZE})
        first_use.verdicts.clear()
        warn_of_reference.cache_clear()
        with pytest.warns(FallbackWarning) as caught:
            assert torch.equal(kernel(x, None), abs(expected))
            assert kernel.name == "reference"
        assert "slow torch reference" in str(caught[-1].message)

    @pytest.mark.parametrize("change", ["g_idx", "zero point dtype", "alignment", "bias dtype"])
    def test_another_program_is_checked_again(self, monkeypatch, change):
        checked, scheme, tensors = [], SCHEMES["int4-g32-zeros"], stored("int4-g32-zeros", 8, 64)
        monkeypatch.setattr(first_use, "verdicts", {})
        monkeypatch.setattr(first_use, "run_trial", lambda *call: checked.append(call))
        scale, bias = tensors["weight_scale"], torch.zeros(8, device=DEVICE)
        changed = {
            "g_idx": {"weight_g_idx": torch.arange(64, dtype=torch.int32, device=DEVICE) % 2},
            "zero point dtype": {"weight_zero_point": torch.zeros_like(scale, dtype=torch.int8)},
            "alignment": {"weight_scale": scale.new_ones(17)[1:].view(8, 2)},
        }.get(change, {})
        x, other_bias = random_input(3, 64).to(DEVICE), bias if changed else bias.half()
        for held, added, count in [(tensors, bias, 1), (tensors, bias, 1), (tensors | changed, other_bias, 2)]:
            kernel = TritonKernel(scheme, held, 64, True)
            assert error(kernel(x, added), kernel.reference(x, added)) < 1e-4
            assert len(checked) == count

    @pytest.mark.usefixtures("as_on_a_gpu")
    def test_a_capture_needs_no_check_after_warming_up(self, monkeypatch):
        module, used = PackedLinear(SCHEMES["W8A8"], stored("W8A8", 16, 32), 32), set()
        monkeypatch.setattr(TritonProduct, "run", lambda _, method, x, bias, **__: used.add(method) or x[:, :16])
        monkeypatch.setattr(TritonProduct, "only_launches", lambda *_: False)
        x = torch.ones(600, 32, dtype=torch.float16, device=DEVICE)
        with monkeypatch.context() as capture, pytest.warns(FallbackWarning) as caught:
            capture.setattr(launch, "is_capturing", lambda _: True)
            module(x[:1])
        assert "not checked before" in str(caught[0].message)
        assert not first_use.verdicts
        assert not used
        module.warm_up(torch.float16)
        monkeypatch.setattr(launch, "is_capturing", lambda _: True)
        for tokens in range(1, 600):
            module(x[:tokens])
        assert used >= {GEMV, GEMM, Method("gemm", 64), INT_MM}

    @pytest.mark.parametrize(
        ("name", "columns", "tokens"), [("int4-g64", 64, 1), ("W8A8", 64, 2), ("W8A8", 512, 3), ("NVFP4", 64, 1)]
    )
    def test_a_second_token_only_repeats_the_launches(self, monkeypatch, name, columns, tokens):
        if name == "NVFP4":  # A later torch may lack the quick allocator.
            monkeypatch.delattr(torch._C._dynamo.guards, f"_empty_strided_{DEVICE}")
        monkeypatch.setattr(first_use, "verdicts", {})
        monkeypatch.setattr(first_use, "run_trial", lambda *arguments: None)
        kernel, bias = layer(name, 3, columns), torch.arange(3.0, device=DEVICE)
        first, second = (random_input(tokens, columns, seed=seed).to(DEVICE)[:, None] for seed in (0, 1))
        earlier = kernel(first, bias)
        with monkeypatch.context() as patch:
            patch.setattr(kernel.product, "run", None)
            repeated, last = kernel(second, bias), kernel(first, bias)
        for x, output in [(first, earlier), (second, repeated), (first, last)]:
            assert (output.shape, output.is_contiguous()) == ((tokens, 1, 3), True)
            assert error(output, kernel.reference(x, bias)) < 1e-4
        assert error(kernel(second, -bias), kernel.reference(second, -bias)) < 1e-4

    @pytest.mark.usefixtures("as_on_a_gpu")
    def test_the_backward_pass_expands_the_weight_in_triton(self, monkeypatch):
        module, expanded = PackedLinear(SCHEMES["int4-teq"], stored("int4-teq", 5, 64), 64), []
        expand = TritonProduct.expand
        monkeypatch.setattr(TritonProduct, "expand", lambda self, dtype: expanded.append(dtype) or expand(self, dtype))
        module.warm_up()
        x, grad = random_input(1, 64).to(DEVICE).requires_grad_(), random_input(1, 5).to(DEVICE)
        with torch.enable_grad(), torch.autocast(DEVICE, torch.float16):
            output = module(x)
        output.backward(grad)
        assert expanded == [torch.float16]
        assert error(x.grad, grad @ module.dequantize()) < 2e-3

    @pytest.mark.parametrize("grid", GRIDS)
    def test_the_column_loop(self, grid):
        for columns, rows in [(5, 11), (column_loop.MAX_BLOCK_COLUMNS, 200) if DEVICE == "cuda" else (1, 1)]:
            arguments = random_columns(grid, columns, rows, DEVICE)
            assert all(map(torch.equal, column_loop.in_triton(*arguments), column_loop.in_torch(*arguments)))

    @pytest.mark.parametrize("name", ["int4-g64", "W8A8", "NVFP4"])
    def test_later_calls_may_differ_in_alignment_and_strides(self, name):
        kernel, values = layer(name, 16, 128), random_input(16, 257).to(DEVICE)
        biases = torch.linspace(-1, 1, 17, device=DEVICE)
        for tokens in (1, 3, 16, 7) if DEVICE == "cuda" else (3,):
            shifted = values.flatten()[1 : 1 + tokens * 128].view(-1, 128)
            for x, bias in [(shifted.clone(), biases[:16]), (shifted, biases[1:]), (values[None, :tokens, 1::2], None)]:
                assert error(kernel(x, bias), kernel.reference(x, bias)) < 1e-4

    def test_a_g_idx_out_of_range_reads_nothing_else(self):
        tensors = stored("int4-g_idx", 3, 64)
        tensors["weight_g_idx"][:2] = torch.tensor([-5, 1000])
        kernel, x = TritonKernel(SCHEMES["int4-g_idx"], tensors, 64, True), random_input(1, 64).to(DEVICE)
        found = kernel.product.run(DEQUANTIZE, x, None)
        tensors["weight_g_idx"].clamp_(0, 1)
        assert error(found, kernel.reference(x, None)) < 1e-4

    def test_what_it_cannot_read_is_refused(self):
        int3, tensors = SCHEMES["int3-zeros"], stored("int3-zeros", 9, 64)
        static = {name: tensor for name, tensor in stored("w8a8-static", 9, 64).items() if name != "input_scale"}
        for scheme, held, words in [
            (int3, repack_in_whole_words(int3, random_layer(int3, 9, 64), 64), "older packing"),
            (int3, stored("int3-zeros", 9, 32), "do not match"),
            (int3, tensors | {"weight_scale": tensors["weight_scale"].to(torch.uint8)}, "weight_scale is torch.uint8"),
            (int3, tensors | {"weight_global_scale": tensors["weight_scale"][0]}, "does not match its scheme"),
            (int3, tensors | {"weight_table": tensors["weight_scale"]}, "no GPU kernel"),
            (int3.model_copy(update={"format": "later-quantized"}), tensors, "no GPU kernel"),
            (SCHEMES["w8a8-static"], static, "no input scale"),
        ]:
            with pytest.raises(ValueError, match=words):
                TritonKernel(scheme, held, 64, True)

    @on_gpu
    @pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if scheme.input_activations])
    def test_the_reference_quantizes_inputs_as_on_the_cpu(self, name):
        scheme, x = SCHEMES[name], random_input(200, 128)
        tensors = random_layer(scheme, 9, 128)
        there = fake_quantize_activations(x.cuda(), scheme.input_activations, {k: v.cuda() for k, v in tensors.items()})
        assert torch.equal(there.cpu(), fake_quantize_activations(x, scheme.input_activations, tensors))

    @on_gpu
    @pytest.mark.parametrize("name", ["int4-g128", "int3-zeros", "W8A8", "FP8_DYNAMIC", "NVFP4"])
    @pytest.mark.parametrize("tokens", [1, 8, 64, 200, 2048])
    def test_layers_of_a_real_size(self, name, tokens):
        scheme = SCHEMES[name]
        tensors = {key: value.cuda() for key, value in random_layer(scheme, 8192, 2048).items()}
        kernel, x = select_kernel(scheme, tensors, 2048), random_input(tokens, 2048, torch.bfloat16).cuda()
        assert error(kernel(x, None), ReferenceKernel(scheme, tensors)(x.float(), None)) < 2e-2
        assert kernel.name == "triton"


@pytest.mark.usefixtures("accesses")
class TestExperts:
    __test__ = RUNS_HERE

    @pytest.mark.parametrize("name", ["int3-zeros", "int4-g_idx", "w8a8-static", "w8a8-asymmetric", "NVFP4", "Q2_K"])
    def test_only_the_chosen_experts_are_read(self, name, accesses):
        columns = 80 if name in GGML_SCHEMES else 70
        kernels = [layer(name, 1, columns, seed=seed) for seed in range(3)]
        for index, kernel in enumerate(kernels):
            for key in {"input_scale", "input_global_scale", "weight_global_scale"} & kernel.product.tensors.keys():
                kernel.product.tensors[key].mul_(1 + index)
        biases = [torch.full((1,), 100.0 + index, device=DEVICE) for index in range(3)]
        experts = select_experts_kernel(kernels, biases)
        for method, choices in [(GEMV, [[2, 3], [-1, 0]]), (GEMM, [[2, 0], [3, 2], [-1, 2]] * 6)]:
            x = random_input(len(choices), columns).to(DEVICE)
            each = {index: kernel.reference(x, biases[index]) for index, kernel in enumerate(kernels)}
            expected = [each.get(index, x[:, :1] * 0)[token] for token, row in enumerate(choices) for index in row]
            assert error(experts.run(method, x, torch.tensor(choices, device=DEVICE)), torch.stack(expected)) < 1e-4
        if accesses is not None:
            read = [kernel.product.layout.tensors["weight"].data_ptr() in accesses for kernel in kernels]
            assert read == [True, False, True]

    def test_a_faulty_kernel_is_dropped_with_a_warning(self, monkeypatch):
        experts = select_experts_kernel([layer("int4-g32", 1, 32, seed=seed) for seed in range(2)], [None, None])
        x, chosen, run = random_input(1, 32).to(DEVICE), torch.tensor([[1]], device=DEVICE), experts.run
        monkeypatch.setattr(first_use, "verdicts", {})
        assert experts(x, chosen).shape == (1, 1)
        first_use.verdicts.clear()
        monkeypatch.setattr(experts, "run", lambda method, x, chosen: run(GEMM, x, chosen * 0))
        with pytest.warns(FallbackWarning, match="differs"):
            assert experts(x, chosen) is None

    @pytest.mark.parametrize("names", [["int4-teq"] * 2, ["w8a8-dynamic-tensor"] * 2, ["int4-g32", "int4-g16"]])
    def test_what_cannot_be_joined_is_reported(self, names):
        with pytest.warns(FallbackWarning, match="one by one"):
            assert select_experts_kernel([layer(name, 2, 32) for name in names], [None, None]) is None

    @pytest.mark.usefixtures("as_on_a_gpu")
    @pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "llama4"])
    def test_a_mixture_calls_no_single_expert(self, monkeypatch, architecture):
        experts, reference = packed_experts(architecture)
        before = {name: tensor.data_ptr() for name, tensor in experts.state_dict().items()}
        arguments = [random_input(3, 16), torch.tensor([[3, 0], [4, 3], [0, 3]]), torch.linspace(0.1, 1, 6).view(3, 2)]
        if architecture == "llama4":
            arguments = [random_input(8, 16) * torch.tensor([1, 0, 0, 0, 0, 0, 1, 1])[:, None]]
        arguments = [tensor.to(DEVICE) for tensor in arguments]
        expected = reference(*arguments)
        monkeypatch.setattr(PackedLinear, "forward", None)
        for method in ("tolist", "item", "nonzero", "bincount", "__bool__"):
            monkeypatch.setattr(torch.Tensor, method, None)
        found = experts(*arguments)
        monkeypatch.undo()
        assert error(found, expected) < 1e-4
        assert {name: tensor.data_ptr() for name, tensor in experts.state_dict().items()} == before

    @pytest.mark.usefixtures("as_on_a_gpu")
    @pytest.mark.parametrize("change", ["hook", "forward", "adapter", "tensors", "bias", "backend", "gradient", "copy"])
    def test_later_changes_to_an_expert_count(self, monkeypatch, change):
        """The reference does the arithmetic here."""
        launches = []

        def run(self, method, x, chosen):
            launches.append(method)
            pairs = zip(x.repeat_interleave(chosen.shape[1], 0), chosen.flatten(), strict=True)
            return torch.stack([self._references[index](row, self._rows[index][-1]) for row, index in pairs])

        monkeypatch.setattr(TritonExperts, "run", run)
        monkeypatch.setattr(TritonKernel, "__call__", lambda self, x, bias: self.reference(x, bias))
        pair = packed_experts("gpt_oss")
        x, routing = random_input(1, 16).to(DEVICE), [torch.tensor(t, device=DEVICE) for t in ([[1, 2]], [[0.4, 0.6]])]
        before, results = pair[0](x, *routing), []
        assert len(launches) == 3
        for experts in pair:
            down = experts[1].down_proj
            if change == "hook":
                down.register_forward_hook(lambda _, inputs, output: 2 * output)
            elif change == "forward":
                experts[1].forward = torch.tanh
            elif change == "adapter":
                experts[1].down_proj = torch.nn.Sequential(down, torch.nn.Tanh())
            elif change == "tensors":
                down.load_state_dict(experts[0].down_proj.state_dict(), assign=True)
            elif change == "bias":
                down.bias.data = down.bias + 1
            elif change == "backend":
                down.backend = "reference"
            with torch.set_grad_enabled(change == "gradient"):
                module = copy.deepcopy(experts) if change == "copy" else experts
                results.append(module(x.requires_grad_(change == "gradient"), *routing))
        assert error(*results) < 1e-5
        assert results[0].requires_grad == (change == "gradient")
        assert (error(results[0], before) < 1e-5) == (change in ("backend", "gradient", "copy"))
        assert len(launches) == (6 if change in ("tensors", "bias", "copy") else 3)

    @pytest.mark.usefixtures("as_on_a_gpu")
    def test_a_compiled_graph_finds_the_grouped_kernels(self, monkeypatch):
        (experts, reference), launches = packed_experts("gpt_oss"), []
        run = TritonExperts.run
        monkeypatch.setattr(TritonExperts, "run", lambda *arguments: launches.append(1) or run(*arguments))
        arguments = random_input(3, 16), torch.tensor([[3, 0]] * 3), torch.ones(3, 2)
        arguments = [tensor.to(DEVICE) for tensor in arguments]
        found = torch.compile(experts, backend="eager", fullgraph=True)(*arguments)
        assert error(found, reference(*arguments)) < 1e-4
        assert len(launches) == 3
