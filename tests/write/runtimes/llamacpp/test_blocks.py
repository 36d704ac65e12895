"""Our blocks, decoded by the gguf package."""

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.packing import int_scheme, quantize_weight

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats import storage
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types

TILES = [{"group_size": size} for size in (32, 64, 128)] + [{"strategy": "channel"}, {"strategy": "tensor"}]
TILES += [{"strategy": "block", "block_structure": (2, 64)}]


def matrix(rows=5, columns=128, dtype=torch.bfloat16):
    return (torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 0.05).to(dtype)


def repacked(scheme, tensors, columns=128):
    """The type, the weight that its blocks hold, the checkpoint's weight, and the change that was reported."""
    kind = ggml_types.block_type("layer", scheme, columns, tensors.get("weight_g_idx"))
    data, change = ggml_types.pack(kind, scheme, tensors, columns)
    assert ggml_types.BLOCK_SIZES[kind] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    found = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))
    return kind, found, storage.decode(scheme, tensors, columns).dequantize(), change


@given(
    grid=st.sampled_from([(bits, True) for bits in range(2, 9)] + [(bits, False) for bits in range(2, 8)]),
    tile=st.sampled_from(TILES),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    shape=st.tuples(st.integers(1, 5), st.sampled_from([32, 96, 256])),
    seed=st.integers(0, 99),
)
def test_any_codes_zero_points_and_signed_scales_come_back_exactly(grid, tile, dtype, shape, seed):
    (bits, symmetric), noise = grid, torch.Generator().manual_seed(seed)
    scheme = Scheme(weights=QuantArgs(num_bits=bits, symmetric=symmetric, **tile))
    tiles, top = storage.tile_counts(scheme.weights, *shape), 2 ** (bits - 1)
    codes, zeros = (torch.randint(-top, top, size, generator=noise).float() for size in (shape, tiles))
    scale = (torch.rand(tiles, generator=noise) + 0.01) * torch.randn(tiles, generator=noise).sign() / 100
    weight = storage.QuantizedWeight(scheme.weights, codes, scale, None if symmetric else zeros)
    _, found, expected, change = repacked(scheme, storage.encode(scheme, weight, dtype), shape[1])
    assert torch.equal(found, expected)
    assert change == 0


@pytest.mark.parametrize(
    ("preset", "kind", "wider"),
    [
        *(("W2A16", "Q4_0", True), ("W3A16", "Q4_0", True), ("W4A16", "Q4_0", False), ("W4A16_ASYM", "Q5_0", True)),
        *(("W5A16", "Q5_0", False), ("W6A16", "Q8_0", True), ("W8A8", "Q8_0", False)),
        *(("MXFP4", "MXFP4", False), ("MXFP6A16", "Q8_0", True)),
    ],
)
def test_each_preset_gets_the_narrowest_exact_type(preset, kind, wider):
    scheme = PRESETS[preset]
    chosen, found, expected, _ = repacked(scheme, quantize_weight(matrix(), scheme))
    assert (chosen, ggml_types.is_wider(chosen, scheme.weights)) == (kind, wider)
    assert torch.equal(found, expected)


def test_nvfp4_is_exact_up_to_its_global_scale_also_with_negative_scales():
    scheme = PRESETS["NVFP4"]
    tensors = quantize_weight(matrix(), scheme)
    tensors["weight_scale"].view(torch.uint8)[::2, 1::3] |= 128
    kind, found, expected, _ = repacked(scheme, tensors)
    assert kind == "NVFP4"
    torch.testing.assert_close(found / tensors["weight_global_scale"], expected, rtol=1e-6, atol=0)


def test_the_change_through_float32_scales_is_measured():
    scheme = int_scheme(4, 32)
    _, found, expected, change = repacked(scheme, quantize_weight(matrix(dtype=torch.float32), scheme))
    assert 1e-5 < change < 2**-11
    assert change == pytest.approx(((found - expected).norm() / expected.norm()).item(), rel=1e-2)


def test_act_order_fits_where_it_leaves_each_block_in_one_group():
    scheme = int_scheme(4, 64, actorder="group")
    tensors = quantize_weight(matrix(), int_scheme(4, 64))
    tensors["weight_g_idx"] = torch.tensor([1, 0, 0, 1], dtype=torch.int32).repeat_interleave(32)
    _, found, expected, _ = repacked(scheme, tensors)
    assert torch.equal(found, expected)
    with pytest.raises(UnsupportedError, match="act-order"):
        ggml_types.block_type("layer", scheme, 128, tensors["weight_g_idx"].roll(1))


@pytest.mark.parametrize(
    ("scheme", "columns", "cause"),
    [
        (PRESETS["FP8_DYNAMIC"], 128, "8-bit floats"),
        (PRESETS["MXFP8A16"], 128, "8-bit floats"),
        (int_scheme(8, 32, symmetric=False), 128, "zero point"),
        (int_scheme(4, 16), 128, "16 do here"),
        (int_scheme(4, 48), 96, "48 do here"),
        (PRESETS["W8A8"], 48, "no multiple of 32"),
        (PRESETS["NVFP4A16"], 96, "no multiple of 64"),
        (int_scheme(4, 32, actorder="group"), 128, "act-order"),
        (Scheme(weights=int_scheme(4, 32).weights, format=SCALED_PACKED_INT), 128, "inputs"),
    ],
)
def test_a_scheme_without_an_exact_type_is_refused_with_the_layer_and_a_remedy(scheme, columns, cause):
    with pytest.raises(UnsupportedError, match=f"some.layer .*{cause}.*--recipe Q4_K_M"):
        ggml_types.block_type("some.layer", scheme, columns)
