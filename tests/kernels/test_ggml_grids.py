"""llama.cpp's grids in the C kernels, against the torch reference and against the formula of their weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models, packing
from support.kernel_cases import GGML_SCHEMES, error, random_input, random_layer

from hf_quant_plugin.formats.packing import pack_fields
from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import CLayer, packed_layout
from hf_quant_plugin.kernels.native import NativeProduct, native_kernel
from hf_quant_plugin.kernels.reference import ReferenceKernel
from hf_quant_plugin.nn.block import block_statuses

TOLERANCE = 5e-4
each_isa = pytest.mark.parametrize("isa", native.instruction_sets())
each_grid = pytest.mark.parametrize("name", GGML_SCHEMES)


def both(scheme, tensors, columns, isa, int8=False):
    return native_kernel(scheme, tensors, columns, True, isa, int8), ReferenceKernel(scheme, tensors)


@each_isa
@each_grid
def test_rows_that_end_inside_a_block(name, isa):
    scheme = GGML_SCHEMES[name]
    for rows, groups in [(9, 1), (101, 19), (37, 147)]:
        columns = groups * scheme.weights.grid.group_size
        kernel, reference = both(scheme, random_layer(scheme, rows, columns), columns, isa)
        for tokens in (1, 7, 41):
            x, bias = random_input(tokens, columns), torch.linspace(-1, 1, rows)
            assert error(kernel(x, bias), reference(x, bias)) < TOLERANCE, (rows, columns, tokens)


@given(
    st.sampled_from(native.instruction_sets()),
    st.sampled_from([(bits, kind) for bits in range(2, 8) for kind in ("plain", "offset")] + [(4, "levels")] * 4),
    st.sampled_from([16, 32]),
    st.sampled_from([0, 4, 6, 8]),
    st.booleans(),
    st.tuples(st.integers(16, 70), st.integers(1, 40), st.sampled_from([1, 3, 6, 33])),
)
def test_any_mix_of_codes_and_scales_follows_the_formula(isa, codes, group, scale_bits, signed, shape):
    (bits, kind), (rows, groups, tokens) = codes, shape
    noise, columns = torch.Generator().manual_seed(rows), groups * group
    fields = torch.randint(2**bits, (rows, columns), generator=noise)
    tensors, values = {"weight": pack_fields(fields, bits)}, {"offset": 0}
    levels = fields if kind == "offset" else fields - 2 ** (bits - 1)
    if kind == "levels":
        tensors["levels"] = torch.randint(-128, 128, (16,), dtype=torch.int8, generator=noise)
        levels = tensors["levels"][fields]
    for part in ("scale", "offset") if kind == "offset" else ("scale",):
        if scale_bits:
            integers = torch.randint(2**scale_bits, (rows, groups), generator=noise)
            blocks = torch.randn(rows, -(-columns // 256), generator=noise).half()
            tensors |= {f"weight_{part}": pack_fields(integers, scale_bits), f"weight_block_{part}": blocks}
            integers -= 2 ** (scale_bits - 1) if signed and part == "scale" else 0
            values[part] = integers.repeat_interleave(group, 1) * blocks.double().repeat_interleave(256, 1)[:, :columns]
        else:
            tensors[f"weight_{part}"] = torch.randn(rows, groups, generator=noise)
            values[part] = tensors[f"weight_{part}"].double().repeat_interleave(group, 1)
    formats = {"bits": bits, "height": 1, "group": group, "input_bits": 8, "scale_bits": scale_bits}
    kernel = NativeProduct(
        CLayer(rows, columns, {**formats, "signed_scales": signed and scale_bits > 0}, tensors), isa, None
    )
    x = random_input(tokens, columns)
    assert error(kernel(x, None), x.double() @ (levels * values["scale"] - values["offset"]).T) < TOLERANCE


@each_isa
@pytest.mark.parametrize("bits", [4, 5, 8])
def test_integer_grids_take_the_negative_and_zero_scales_of_gguf_files(bits, isa):
    scheme = packing.int_scheme(bits, 32)
    tensors = random_layer(scheme, 37, 608, torch.float16)
    tensors["weight_scale"] *= torch.arange(37 * 19).view(37, 19) % 3 - 1
    kernel, reference = both(scheme, tensors, 608, isa)
    for x in random_input(31, 608).split([1, 30]):
        assert error(kernel(x, None), reference(x, None)) < TOLERANCE


@each_isa
@each_grid
@pytest.mark.parametrize("fill", [0, -1])
def test_the_largest_codes_scales_and_inputs_do_not_overflow(name, isa, fill):
    tensors = random_layer(GGML_SCHEMES[name], 9, 1024)
    for tensor in tensors.values():
        if tensor.dtype == torch.int32 and tensor.dim() == 2:
            tensor.fill_(fill)
    for int8 in (False, True):
        kernel, reference = both(GGML_SCHEMES[name], tensors, 1024, isa, int8)
        for x in (torch.full((1, 1024), -1e30), torch.full((30, 1024), 1e30), torch.full((30, 1024), -1e-20)):
            assert error(kernel(x, None), reference(x, None)) < TOLERANCE


@each_isa
@each_grid
def test_the_int8_backend_is_exact_on_inputs_that_are_bytes_already(name, isa):
    kernel, reference = both(GGML_SCHEMES[name], random_layer(GGML_SCHEMES[name], 37, 608), 608, isa, int8=True)
    x = torch.randint(-127, 128, (30, 608), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::16] = 127
    assert error(kernel(x, None), reference(x, None)) < TOLERANCE


@each_grid
@pytest.mark.parametrize("tokens", [3, 30])
def test_a_nan_stays_in_its_token(name, tokens):
    kernel, _ = both(GGML_SCHEMES[name], random_layer(GGML_SCHEMES[name], 20, 288), 288, native.choose_isa())
    x = random_input(tokens, 288)
    x[0], x[1, 77] = 0, torch.nan
    out = kernel(x, None)
    assert out[0].eq(0).all()
    assert out[1].isnan().all()
    assert out[2:].isfinite().all()


@each_grid
def test_a_tensor_that_is_missing_or_of_the_wrong_size_is_never_read(name):
    scheme = GGML_SCHEMES[name]
    tensors = random_layer(scheme, 40, 288)
    for key in set(tensors) - {"weight_shape", "weight_packed"}:
        missing = {other: tensor for other, tensor in tensors.items() if other != key}
        for damaged in (missing, {**tensors, key: tensors[key][1:]}, {**tensors, key: tensors[key].repeat(1, 2)}):
            with pytest.raises(ValueError, match=r"match|only block scales"):
                both(scheme, damaged, 288, "portable")


def test_a_description_that_the_kernels_would_misread_is_refused():
    layout = packed_layout(GGML_SCHEMES["IQ4_XS"], random_layer(GGML_SCHEMES["IQ4_XS"], 40, 256), 256, None)
    layer = layout.to_struct()
    address, _, kind = layer.levels
    changes = [{"scale_bits": 5}, {"signed_scales": 2}, {"group": 64}, {"height": 2}, {"columns": 250}]
    changes += [{"levels": (address, 15, kind)}, {"levels": (0, 16, kind)}, {"zero_point": layer.scale}]
    changes += [{"offset": layer.scale, "block_offset": layer.block_scale}, {"g_idx": (address, 1024, kind)}]
    for change in changes:
        with pytest.raises(ValueError):
            native.extension.plan("portable", layer._replace(**change))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fused_blocks_and_their_experts_run_a_mix_of_the_grids(kind):
    def logits(backend):
        # Neighbouring layers get one grid twice and then another, since equal ones share their prepared input.
        schemes = iter([scheme for scheme in GGML_SCHEMES.values() for _ in range(2)] * 20)
        model = packing.pack(models.tiny(kind), lambda name: next(schemes), backend=backend)
        output = model.generate(
            models.tokens(1, 20), max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        return torch.cat(output.logits), model

    (ours, model), (expected, _) = logits("auto"), logits("reference")
    assert set(block_statuses(model)) == {"fused"}
    assert error(ours, expected) < 2e-3
