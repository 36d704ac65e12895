"""GGUF's block types and llama.cpp's grids, against the decoder of the `gguf` package."""

import numpy as np
import pytest
import torch
from support.kernel_cases import GGML_SCHEMES, random_layer

from hf_quant_plugin.formats import ggml_blocks, storage
from hf_quant_plugin.formats.ggml_blocks import BLOCK_TYPES
from hf_quant_plugin.formats.grids import GGML_GRIDS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme

gguf = pytest.importorskip("gguf")


def random_blocks(name, rows, blocks):
    """Random bytes of a type, and the weight that `gguf` decodes from them. Blocks that are not finite are left out."""
    kind = gguf.GGMLQuantizationType[name]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = np.random.default_rng(rows).integers(0, 256, (4 * rows * blocks + 16, size), dtype=np.uint8)
    if name == "NVFP4":
        data[:, :4] %= 127  # its scales have no sign and no NaN
    if name == "MXFP4":
        data[:, 0] = data[:, 0] % 200 + 20
    with np.errstate(all="ignore"):
        data = data[np.isfinite(gguf.dequantize(data, kind)).all(1)][: rows * blocks].reshape(rows, -1)
    return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (7, 3)])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_decode_as_in_gguf_and_come_back_byte_for_byte(name, rows, blocks, monkeypatch):
    monkeypatch.setattr(ggml_blocks, "_STRIP", 3 * blocks * BLOCK_TYPES[name].columns)
    data, expected = random_blocks(name, rows, blocks)
    kind, columns = BLOCK_TYPES[name], expected.shape[1]
    before = data.clone()
    tensors = kind.from_blocks(data)
    specs = storage.tensor_specs(kind.scheme, rows, columns, torch.float16)
    assert {leaf: (tuple(tensor.shape), tensor.dtype) for leaf, tensor in tensors.items()} == specs
    assert torch.equal(storage.decode(kind.scheme, tensors, columns).dequantize(), expected)
    assert torch.equal(kind.to_blocks(tensors, columns), before)
    assert torch.equal(data, before)


@pytest.mark.parametrize("name", GGML_SCHEMES)
def test_a_layer_takes_as_many_bytes_as_in_gguf(name):
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    shape_bytes = 16
    assert storage.stored_bytes(GGML_SCHEMES[name], 3, 512, torch.bfloat16) == 3 * 512 // columns * size + shape_bytes


@pytest.mark.parametrize("groups", [1, 9, 35])
@pytest.mark.parametrize("name", GGML_SCHEMES)
def test_rows_with_a_short_last_block_are_stored_exactly(name, groups):
    scheme = GGML_SCHEMES[name]
    columns = groups * scheme.weights.group_size
    tensors = random_layer(scheme, 5, columns)
    weight = storage.decode(scheme, tensors, columns)
    again = storage.encode(scheme, weight, torch.bfloat16)
    assert all(torch.equal(again[leaf], tensors[leaf]) for leaf in tensors)
    ids = torch.tensor([4, 0, 4])
    assert torch.equal(storage.decode_rows(scheme, tensors, columns, ids), weight.dequantize()[ids])


def test_a_table_rounds_to_its_nearest_level():
    grid = GGML_GRIDS["IQ4_XS"]
    x = torch.linspace(-150, 150, 10_007)
    levels = torch.tensor(grid.levels).float()
    assert torch.equal((grid.round(x) - x).abs(), (x[:, None] - levels).abs().amin(1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": {"type": "q4_k", "group_size": 128}}, "Q4_K has group_size 32"),
        ({"weights": {"type": "q4_k", "actorder": "group"}}, "actorder 'group' needs an integer grid"),
        ({"weights": {"type": "q4_k"}, "input_activations": {}}, "take no input_activations"),
        ({"weights": {}, "input_activations": {"type": "q6_k", "dynamic": True}}, "a grid for weights"),
        ({"weights": {"type": "q4_k"}, "format": "pack-quantized"}, "cannot hold Q4_K"),
    ],
)
def test_settings_that_a_grid_rules_out_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Scheme.model_validate(fields)


def test_every_grid_can_be_spelt_by_its_name():
    assert [QuantArgs(type=name).grid for name in GGML_GRIDS] == list(GGML_GRIDS.values())
