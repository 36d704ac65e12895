import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import distance
from support.packing import int_scheme, quantize_weight

from hf_quant_plugin import UnsupportedError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.nn.linear import PackedLinear


def layer(scheme, rows=8, columns=32, seed=0):
    torch.manual_seed(seed)
    dense = torch.nn.Linear(columns, rows)
    return PackedLinear.replacing(dense, scheme, quantize_weight(dense.weight, scheme), backend="reference")


@given(
    st.integers(2, 8), st.booleans(), st.integers(1, 20), st.integers(1, 70), st.lists(st.integers(0, 3), max_size=3)
)
def test_output_and_gradients_are_the_dense_layers(bits, symmetric, rows, columns, batch):
    packed = layer(int_scheme(bits, symmetric=symmetric), rows, columns)
    x = torch.randn(*batch, columns, requires_grad=True)
    found, expected = packed(x), torch.nn.functional.linear(x, packed.dequantize(), packed.bias)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, packed.bias), upstream) for y in (found, expected)))


@pytest.mark.slow
def test_compiled_training_step():
    packed, x = layer(PRESETS["W8A8"]), torch.randn(3, 32, requires_grad=True)
    torch.compile(packed, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert distance(x.grad, packed.dequantize().sum(0).expand(3, -1)) < 1e-6


def test_weight_can_be_read_but_not_written():
    packed = layer(int_scheme())
    assert packed.weight.shape == (8, 32)
    assert torch.equal(packed.weight * 1, packed.dequantize())
    writes = [
        lambda: packed.weight.add_(1),
        lambda: packed.weight.data.zero_(),
        lambda: setattr(packed.weight, "data", torch.zeros(8, 32)),
        lambda: setattr(packed, "weight", torch.nn.Parameter(torch.zeros(8, 32))),
        packed.reset_parameters,
        lambda: packed.weight[0].zero_(),
        lambda: packed.weight.T[:, 1:].view(32, 7).fill_(1),
        lambda: packed.weight.data.chunk(2)[1].__setitem__(0, 1),
    ]
    for write in writes:
        with pytest.raises(UnsupportedError, match="cannot be changed"):
            write()
    assert torch.equal(packed.weight.T[3] + 0, packed.dequantize()[:, 3])
    assert packed.weight.layout == torch.strided
    dense = torch.nn.Linear(32, 8)
    with pytest.raises(RuntimeError, match="incompatible"):
        dense.weight.data = packed.weight.data
    dense.weight.data = packed.weight.clone()
    assert torch.equal(dense.weight, packed.dequantize())


@pytest.mark.parametrize("scheme", [int_scheme(), PRESETS["W8A8"], PRESETS["NVFP4"]], ids=str)
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_reaches_the_kernel(scheme, assign):
    first, second, x = layer(scheme), layer(scheme, seed=1), torch.randn(2, 32)
    first.backend = second.backend = "auto"
    with torch.no_grad():
        assert not torch.equal(first(x), second(x))
        first.load_state_dict(second.state_dict(), assign=assign)
        assert torch.equal(first(x), second(x))


def test_input_of_another_width():
    with pytest.raises(RuntimeError, match="in_features=32"):
        layer(int_scheme())(torch.zeros(1, 33))
