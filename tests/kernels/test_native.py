"""The C kernels of this CPU against the torch reference."""

import copy
import runpy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_cases import NATIVE_SCHEMES as SCHEMES
from support.kernel_cases import error, random_input, random_layer, repack_in_whole_words

from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.formats.storage import decode
from hf_quant_plugin.kernels import c_structs, native, select_kernel
from hf_quant_plugin.kernels.native import native_kernel
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference

#: Weight-only kernels hold the input in 16 bits.
TOLERANCE = 5e-4
INT4 = SCHEMES["int4-g32-zeros"]
each_isa = pytest.mark.parametrize("isa", native.instruction_sets())


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def both(scheme, tensors, columns, isa=None, quantize_activations=True):
    kernel = native_kernel(scheme, tensors, columns, quantize_activations, isa or native.choose_isa())
    return kernel, ReferenceKernel(scheme, tensors, quantize_activations)


def test_the_extension_is_built_and_chosen():
    tensors = random_layer(INT4, 16, 64)
    assert select_kernel(INT4, tensors, 64).name == native.choose_isa()
    assert select_kernel(INT4, tensors, 64, "reference").name == "reference"


@each_isa
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_on_awkward_shapes(name, isa):
    for rows, columns in [(9, 34), (101, 386), (37, 1090)]:
        kernel, reference = both(SCHEMES[name], random_layer(SCHEMES[name], rows, columns), columns, isa)
        for tokens in (1, 2, 7, 15, 41):
            x, bias = random_input(tokens, columns), torch.linspace(-1, 1, rows)
            assert error(kernel(x, bias), reference(x, bias)) < TOLERANCE, (rows, columns, tokens)


@given(st.sampled_from(sorted(SCHEMES)), st.integers(9, 150), st.integers(1, 300), st.integers(1, 40), st.booleans())
def test_random_shapes(name, rows, pairs, tokens, quantize_activations):
    kernel, reference = both(
        SCHEMES[name],
        random_layer(SCHEMES[name], rows, 2 * pairs),
        2 * pairs,
        quantize_activations=quantize_activations,
    )
    x = random_input(tokens, 2 * pairs)
    assert error(kernel(x, None), reference(x, None)) < TOLERANCE


@pytest.mark.slow
@each_isa
@pytest.mark.parametrize("name", SCHEMES)
def test_bfloat16_prompts(name, isa):
    """These may take the CPU's bfloat16 products."""
    kernel, reference = both(SCHEMES[name], random_layer(SCHEMES[name], 50, 642), 642, isa)
    x = random_input(35, 642, torch.bfloat16)
    assert error(kernel(x, None), reference(x.float(), None)) < TOLERANCE + 2**-8


def rounded_in_blocks(x, size):
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    largest = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * (127 / largest)).round() * largest / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.slow
@each_isa
@pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if not scheme.has_channel_scale])
def test_the_int8_backend_rounds_blocks_of_many_rows_or_nothing(name, isa):
    scheme, tensors = SCHEMES[name], random_layer(SCHEMES[name], 37, 1090)
    exact, reference = both(scheme, tensors, 1090, isa)
    kernel, x = native_kernel(scheme, tensors, 1090, True, isa, int8=True), random_input(41, 1090)
    assert torch.equal(kernel(x[:2], None), exact(x[:2], None))
    is_rounded = not torch.equal(kernel(x, None), exact(x, None))
    if is_rounded:
        size = 16 if (scheme.weights.group_size or 0) % 32 else 32
        assert scheme.input_activations is None
        order = tensors.get("weight_g_idx", torch.zeros(1090)).argsort(stable=True)
        rounded = rounded_in_blocks(x[:, order], size)[:, order.argsort()]
        assert error(kernel(x, None), reference(rounded, None)) < TOLERANCE
    if name in ("int2-zeros", "int4-g128", "int4-g32-zeros", "int5-g64", "NVFP4A16"):
        assert is_rounded == (isa not in ("neon", "portable"))


@each_isa
@pytest.mark.parametrize("name", ["int4-channel-zeros", "int5-g64", "int7-channel-zeros", "W8A16"])
@pytest.mark.parametrize("fill", [0, 255])
def test_int8_prompts_do_not_overflow(isa, name, fill):
    tensors = random_layer(SCHEMES[name], 9, 1024)
    tensors["weight_packed"].view(torch.uint8).fill_(fill)
    if "weight_zero_point" in tensors:
        tensors["weight_zero_point"].fill_(0 if fill else -1)
    kernel, x = native_kernel(SCHEMES[name], tensors, 1024, True, isa, int8=True), torch.ones(30, 1024)
    x[::2], x[5, 7] = -1, torch.nan
    actual, expected = kernel(x, None), ReferenceKernel(SCHEMES[name], tensors)(x, None)
    assert actual[5].isnan().all()
    assert error(actual[6:], expected[6:]) < 1e-5


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_the_older_packing(bits):
    scheme = SCHEMES[f"int{bits}-zeros"]
    tensors = random_layer(scheme, 128, 200)
    kernel, _ = both(scheme, repack_in_whole_words(scheme, tensors, 200), 200)
    for x in random_input(6, 200).split([1, 5]):
        assert error(kernel(x, None), ReferenceKernel(scheme, tensors)(x, None)) < 1e-5


@each_isa
@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("code", [-128, 127])
def test_w8a8_is_exact_where_byte_instructions_would_saturate(isa, tokens, code):
    tensors = {"weight": torch.full((9, 512), code, dtype=torch.int8), "weight_scale": torch.ones(9, 1)}
    kernel, _ = both(SCHEMES["W8A8"], tensors, 512, isa)
    # The scale is 1, so the codes are -128 and 127.
    assert kernel(torch.full((tokens, 512), -127.5), None).unique().tolist() == [-128 * code * 512]
    assert kernel(torch.full((tokens, 512), 127.5), None).unique().tolist() == [127 * code * 512]


@each_isa
@pytest.mark.parametrize(
    "name", [*(f"int{bits}-channel-zeros" for bits in (2, 3, 4, 7)), "int4-g128", "int8-zeros", "W8A16", "NVFP4A16"]
)
def test_the_largest_codes_and_inputs_do_not_overflow(isa, name):
    tensors = random_layer(SCHEMES[name], 9, 1024)
    tensors["weight_packed"].view(torch.uint8).fill_(0x77 if name == "NVFP4A16" else 0xFF)
    if "weight_zero_point" in tensors:
        tensors["weight_zero_point"].zero_()
    kernel, reference = both(SCHEMES[name], tensors, 1024, isa)
    for x in (torch.full((1, 1024), -1e30), torch.full((30, 1024), 1e30), torch.full((1, 1024), 1e-20)):
        assert error(kernel(x, None), reference(x, None)) < 1e-5


@pytest.mark.parametrize("name", ["int4-g128", "int4-g_idx", "W8A8", "w8a8-static", "NVFP4", "FP8_DYNAMIC"])
@pytest.mark.parametrize("tokens", [3, 30])
def test_a_nan_stays_in_its_token(name, tokens):
    kernel, _ = both(SCHEMES[name], random_layer(SCHEMES[name], 20, 256), 256)
    x = random_input(tokens, 256)
    x[0], x[1, 77] = 0, torch.nan
    out = kernel(x, None)
    assert out[0].eq(0).all()
    assert out[1].isnan().all()
    assert out[2:].isfinite().all()


@each_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_output_is_the_float32_one_rounded(isa, dtype):
    kernel, _ = both(INT4, random_layer(INT4, 45, 96, torch.float16), 96, isa)
    x, bias = random_input(5, 96, dtype), torch.linspace(-1, 1, 45, dtype=dtype)
    assert torch.equal(kernel(x, bias), kernel(x.float(), bias.float()).to(dtype))


def test_inputs_of_any_layout():
    kernel, reference = both(INT4, random_layer(INT4, 20, 64), 64)
    x = random_input(1030, 64)
    for view in (x, x[0], x[:6].view(2, 3, 64), x[:64].T, x[:1].expand(4, 64), x[::100]):
        assert error(kernel(view, None), reference(view, None)) < TOLERANCE
    assert kernel(x[:0].view(2, 0, 64), None).shape == (2, 0, 20)


def test_wrong_inputs_are_refused():
    kernel, _ = both(INT4, random_layer(INT4, 20, 64), 64)
    for x in (torch.ones(2, 32), torch.ones(2, 64, dtype=torch.int32), torch.ones(2, 64, device="meta")):
        with pytest.raises(RuntimeError, match="Expected floats"):
            kernel(x, None)
    with pytest.raises(ValueError, match="bias"):
        kernel(torch.ones(64), torch.ones(19))


@pytest.mark.parametrize("name", ["int4-g_idx-zeros", "int4-teq", "NVFP4", "w8a8-static-asymmetric"])
def test_a_tensor_of_the_wrong_size_is_never_read(name):
    scheme = SCHEMES[name]
    tensors = random_layer(scheme, 40, 128)
    for key in set(tensors) - {"weight_shape"}:
        damaged = {**tensors, key: torch.cat([tensors[key], tensors[key][..., :1]], -1)}
        with pytest.raises(ValueError, match=r"match|not one"):
            both(scheme, damaged, 128)


def test_a_damaged_g_idx_stays_inside_the_scales():
    scheme = SCHEMES["int4-g_idx"]
    tensors = random_layer(scheme, 20, 128)
    tensors["weight_g_idx"][:2] = torch.tensor([2**31 - 1, -(2**31)])
    clamped = ReferenceKernel(scheme, {**tensors, "weight_g_idx": tensors["weight_g_idx"].clamp(0, 3)})
    for x in random_input(31, 128).split([1, 30]):
        assert error(both(scheme, tensors, 128)[0](x, None), clamped(x, None)) < TOLERANCE


def test_tensors_that_move_are_followed():
    tensors = random_layer(INT4, 20, 64)
    kernel, reference = both(INT4, tensors, 64)
    twin, x = copy.deepcopy(kernel), random_input(1, 64)
    before = kernel(x, None)
    tensors["weight_packed"].share_memory_()
    tensors["weight_scale"].data = 2 * tensors["weight_scale"]
    assert torch.equal(kernel(x, None), 2 * before)
    assert torch.equal(twin(x, None), before)
    assert error(kernel(x, None), reference(x, None)) < TOLERANCE


def test_a_trace_records_the_product():
    tensors = random_layer(INT4, 20, 64)
    kernel, _ = both(INT4, tensors, 64)
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda x: kernel(x, None))(torch.zeros(2, 64))
    x = random_input(2, 64)
    assert error(traced(x), x @ decode(INT4, tensors, 64).dequantize().T) < TOLERANCE


@pytest.mark.parametrize("pool", ["torch's", "own"])
def test_results_do_not_depend_on_threads(pool):
    layers = [both(SCHEMES[name], random_layer(SCHEMES[name], 500, 512), 512)[0] for name in ("int4-g_idx", "W8A8")]
    jobs = [(kernel, random_input(tokens, 512)) for kernel in layers for tokens in (1, 30)] * 4
    expected = [kernel(x, None) for kernel, x in jobs]

    def call(job):
        torch.set_num_threads(3)
        return job[0](job[1], None)

    try:
        if pool == "own":
            native.extension.use_openmp(0)
        with ThreadPoolExecutor(4) as callers:
            assert all(map(torch.equal, callers.map(call, jobs), expected))
    finally:
        native.share_torch_threads.__wrapped__()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_runs_on_the_threads_that_torch_has():
    code = """
import os, torch
from hf_quant_plugin.kernels import c_dense
count = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
x, weight = torch.ones(512), torch.ones(2048, 512)
torch.set_num_threads(3)
before = count()
c_dense.linear(x, weight, None)
ours = count()
weight.add_(1)
print(ours - before, count() - ours)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == ["2", "0"]


def test_the_structs_can_be_imported_without_the_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_quant_plugin.kernels._native", None)
    assert "_native" in runpy.run_path(c_structs.__file__)["MISSING"]


def test_without_the_extension_it_warns_once(monkeypatch):
    monkeypatch.setattr(native, "MISSING", "No module")
    warn_of_reference.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [select_kernel(INT4, random_layer(INT4, 16, 64), 64).name for _ in range(2)]
    assert names == ["reference"] * 2
    assert [warning.category for warning in caught] == [FallbackWarning]
    assert "compiler" in str(caught[0].message)


def test_an_unreadable_layer_falls_back_with_the_reason():
    tensors = random_layer(INT4, 16, 64)
    tensors["weight_scale"] = tensors["weight_scale"].to(torch.float8_e5m2)
    warn_of_reference.cache_clear()
    with pytest.warns(FallbackWarning, match="weight_scale"):
        assert select_kernel(INT4, tensors, 64).name == "reference"


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, "portable")
    assert native.choose_isa.__wrapped__() == "portable"
    monkeypatch.setenv(native.ISA_VARIABLE, "mmx")
    with pytest.raises(HfQuantError, match=r"mmx.*portable"):
        native.choose_isa.__wrapped__()
