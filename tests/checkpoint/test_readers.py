"""Layers that are packed here bit by bit, as their writers do, decode to the formula's weight."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.neural_compressor import NeuralCompressor
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.nn.ops import dense_weight


def whole_fields(values, bits):
    """Each row as int32 words of `32 // bits` fields."""
    per_word = 32 // bits
    rows = [
        [sum(v << bits * i for i, v in enumerate(row[at : at + per_word])) for at in range(0, len(row), per_word)]
        for row in values.tolist()
    ]
    return torch.tensor(rows).to(torch.int32)


def random_layer(bits, rows, columns, group_size):
    torch.manual_seed(rows * columns)
    groups = -(-columns // group_size)
    return (
        torch.randint(2**bits, (rows, columns)),
        torch.randint(2**bits, (rows, groups)),
        torch.randn(rows, groups).half(),
    )


def decoded(dialect, name, rows, columns):
    scheme = dialect.config.scheme_for([name], ["Linear"])
    return dialect.layer(name, scheme, dialect.quantized[name], rows, columns)


@given(st.integers(2, 8), st.integers(1, 20), st.integers(1, 50), st.integers(1, 40), st.booleans(), st.booleans())
def test_neural_compressor(bits, rows, columns, group_size, says_symmetric, scaled):
    codes, zeros, scales = random_layer(bits, rows, columns, group_size)
    inner, factors = "fc.linear" if scaled else "fc", torch.rand(columns) if scaled else torch.ones(columns)
    tensors = {
        f"{inner}.qweight": whole_fields(codes, bits).T,
        f"{inner}.qzeros": whole_fields((zeros.T - 1) % 2**bits, bits),
        f"{inner}.scales": scales.T,
        **({"fc.input_scale": factors} if scaled else {}),
    }
    settings = {"bits": bits, "group_size": group_size, "sym": says_symmetric}
    dialect = NeuralCompressor(settings, {key: Stored.of(tensor) for key, tensor in tensors.items()})
    scheme, stored = decoded(dialect, "fc", rows, columns).read()
    group = torch.arange(columns) // group_size
    expected = (codes - zeros[:, group]) * scales[:, group].float() * factors
    torch.testing.assert_close(dense_weight(scheme, stored, columns), expected)
    assert (stored["weight_scale"] >= 0).all()


@given(st.sampled_from([3, 5, 6, 7]), st.integers(1, 40), st.integers(1, 40))
def test_a_wide_layer_tells_how_the_narrow_ones_are_packed(bits, rows, columns):
    shapes, tensors, expected = {"narrow": (rows, columns), "wide": (1, 320)}, {}, {}
    for name, shape in shapes.items():
        codes, zeros, scales = random_layer(bits, *shape, 8)
        group = torch.arange(shape[1]) // 8
        expected[name] = (codes - zeros[:, group]) * scales[:, group].float()
        values = {
            "packed": whole_fields(codes, bits),
            "zero_point": whole_fields(zeros.T, bits).T,
            "scale": scales,
            "shape": torch.tensor(shape),
        }
        tensors |= {f"{name}.weight_{leaf}": Stored.of(tensor) for leaf, tensor in values.items()}
    scheme = Scheme(weights=QuantArgs(num_bits=bits, group_size=8, symmetric=False))
    dialect = CompressedTensors(CompressedConfig((Group(("Linear",), scheme),)), tensors)
    layers = {name: decoded(dialect, name, *shape) for name, shape in shapes.items()}
    for name, layer in layers.items():
        torch.testing.assert_close(dense_weight(*layer.read(), shapes[name][1]), expected[name])


def test_2024_checkpoints_store_unused_zero_points_and_omit_zero_ones():
    codes, scales = torch.arange(-4, 4, dtype=torch.int8).reshape(2, 4), torch.tensor([[0.5], [2.0]])
    for symmetric, more in [(True, {"fc.weight_zero_point": torch.zeros(2, 1, dtype=torch.int8)}), (False, {})]:
        group = {"targets": ["Linear"], "weights": {"strategy": "channel", "symmetric": symmetric}}
        config = CompressedConfig.from_dict({"config_groups": {"g": group}, "format": "int-quantized"}, legacy=True)
        tensors = {"fc.weight": codes, "fc.weight_scale": scales, **more}
        dialect = CompressedTensors(config, {key: Stored.of(tensor) for key, tensor in tensors.items()})
        assert torch.equal(dense_weight(*decoded(dialect, "fc", 2, 4).read(), 4), codes * scales)
