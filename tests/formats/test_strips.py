"""Decoding or encoding a weight in strips gives what doing so whole does."""

from dataclasses import replace

import pytest
import torch
from support.kernel_cases import GGML_SCHEMES, SCHEMES, random_input, random_layer, repack_in_whole_words

from hf_quant_plugin.formats import storage
from hf_quant_plugin.nn.linear import PackedLinear

ALL = SCHEMES | GGML_SCHEMES


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    monkeypatch.setattr(storage, "_SMALLEST_STRIP", 7 * 96)


@pytest.mark.parametrize("name", ALL)
def test_the_strips_make_up_the_weight(name):
    scheme, stored = ALL[name], random_layer(ALL[name], 64, 96)
    expected = storage.decode(scheme, stored, 96).dequantize()
    for tensors in (stored, repack_in_whole_words(scheme, stored, 96)):
        strips = list(storage.decode_strips(scheme, tensors, 96))
        assert len(strips) == 10
        assert all(torch.equal(values, expected[rows]) for rows, values in strips)
        assert sum(len(values) for _, values in strips) == 64


@pytest.mark.parametrize("name", [name for name in ALL if ALL[name].weights.strategy not in ("tensor", "block")])
def test_packed_strips_join_to_the_whole_weight(name):
    scheme = ALL[name]
    whole = storage.decode(scheme, random_layer(scheme, 75, 96), 96)
    per_row = [key for key, value in vars(whole).items() if torch.is_tensor(value) and value.dim() == 2]
    cut = storage.joining_multiple(scheme)
    parts = [
        replace(whole, **{key: vars(whole)[key][rows] for key in per_row}) for rows in (slice(cut), slice(cut, 75))
    ]
    joined = storage.join_rows([storage.encode(scheme, part, torch.float32) for part in parts])
    assert torch.equal(storage.decode(scheme, joined, 96).dequantize(), whole.dequantize())


@pytest.mark.parametrize("name", ["int4-g32-zeros", "int4-teq"])
def test_the_reference_and_its_gradient_cover_every_strip(name):
    layer = PackedLinear(ALL[name], random_layer(ALL[name], 64, 96), 96, backend="reference")
    x, grad = random_input(3, 96).requires_grad_(), random_input(3, 64)
    output = layer(x)
    output.backward(grad)
    torch.testing.assert_close(output, x @ layer.dequantize().T, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(x.grad, grad @ layer.dequantize(), rtol=1e-4, atol=1e-4)
