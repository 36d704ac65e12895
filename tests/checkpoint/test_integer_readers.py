"""GPTQ and AWQ layers that are packed here with Python's integers, as each writer does, decode to the formula."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_plugin import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.checkpoint.readers.registry import find_declared, open_reader
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.nn.ops import dense_weight


def streams(values, bits):
    """Each row as one bit stream in int32 words."""
    numbers = [sum(value << bits * index for index, value in enumerate(row)) for row in values.tolist()]
    words = range(-(-values.shape[1] * bits // 32))
    return torch.tensor([[number >> 32 * word & 0xFFFFFFFF for word in words] for number in numbers]).to(torch.int32)


def random_layer(bits, rows, columns, group_size, shuffled=False):
    """Codes `[N, K]`, zero points and scales `[N, G]`, the group of each column, and the weight."""
    torch.manual_seed(rows * columns + bits)
    group = (torch.randperm(columns) if shuffled else torch.arange(columns)) // (
        columns if group_size < 0 else group_size
    )
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(2**bits, (rows, int(group.max()) + 1))
    scales = torch.randn(zeros.shape).half()
    return codes, zeros, scales, group, (codes - zeros[:, group]) * scales[:, group].float()


def decoded(config, shape, **tensors):
    settings = find_declared({"quantization_config": config}).settings()
    reader = open_reader(
        settings, (), {f"fc.{leaf}": Stored.of(tensor.contiguous()) for leaf, tensor in tensors.items()}
    )
    assert reader.shape("fc") == tuple(shape)
    layer = reader.layer("fc", reader.config.scheme_for(["fc"], ()), reader.quantized["fc"], *shape)
    return dense_weight(*layer.read(), shape[1])


def one_too_low(zeros, bits):
    return streams((zeros - 1) % 2**bits, bits)


def words_too_low(zeros, bits):
    return one_too_low(zeros, 3) if bits == 3 else streams(zeros, bits) - streams(torch.ones_like(zeros), bits)


def gptqmodel(release):
    return {"quant_method": "gptq", "meta": {"quantizer": ["optimum:2.0.0", f"gptqmodel:{release}"]}}


WRITERS = [
    ({"quant_method": "gptq"}, one_too_low),
    ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, streams),
    (gptqmodel("7.7.0"), words_too_low),
    ({"quant_method": "auto-round"}, one_too_low),
    ({"quant_method": "auto-round", "packing_format": "auto_round"}, streams),
    ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, one_too_low),
    ({"quant_method": "intel/auto-round", "backend": "auto_gptq:tritonv2"}, one_too_low),
    ({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, streams),
]
SIZES = st.sampled_from([32, 64, 96])


@pytest.mark.filterwarnings("ignore:AutoGPTQ has overwritten")
@given(st.sampled_from(WRITERS), st.sampled_from([2, 3, 4, 8]), SIZES, SIZES, st.sampled_from([-1, 16, 64]), st.data())
def test_gptq(writer, bits, rows, columns, group_size, data):
    shuffled, says_symmetric = data.draw(st.booleans()), data.draw(st.booleans())
    codes, zeros, scales, group, weight = random_layer(bits, rows, columns, group_size, shuffled)
    config = {**writer[0], "bits": bits, "group_size": group_size, "sym": says_symmetric}
    tensors = {"qweight": streams(codes, bits).T, "qzeros": writer[1](zeros.T, bits), "scales": scales.T}
    assert torch.equal(decoded(config, weight.shape, **tensors, **{"g_idx": group} if shuffled else {}), weight)


@given(st.integers(1, 5), st.integers(1, 600), st.sampled_from([-1, 8, 32]))
def test_awq_gemm(words, columns, group_size):
    codes, zeros, scales, _, weight = random_layer(4, 8 * words, columns, group_size)
    order = torch.arange(8 * words).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": streams(codes[order].T, 4), "qzeros": streams(zeros[order].T, 4), "scales": scales.T}
    assert torch.equal(decoded({"w_bit": 4, "q_group_size": group_size}, weight.shape, **tensors), weight)


@pytest.mark.parametrize(("group_size", "words"), [(128, 1), (64, 2), (32, 4)])
def test_awq_gemv(group_size, words):
    codes, zeros, scales, _, weight = random_layer(4, 3, 256, group_size)
    zeros, scales = (torch.nn.functional.pad(t, (0, 8 * words - t.shape[1])) for t in (zeros, scales))
    tensors = {"qweight": streams(codes, 4), "qzeros": streams(zeros, 4), "scales": scales}
    config = {"quant_method": "awq", "version": "GEMV", "group_size": group_size}
    assert torch.equal(decoded(config, weight.shape, **tensors), weight)
    with pytest.raises(CheckpointError, match=r"fc\.(scales|qzeros)"):
        decoded(config | {"group_size": 256}, weight.shape, **tensors)


def test_zero_points_that_are_ambiguous_or_lost_are_reported():
    codes, zeros, scales, _, weight = random_layer(3, 32, 32, -1)
    tensors, grid = {"qweight": streams(codes, 3).T, "scales": scales.T}, {"bits": 3, "group_size": -1}
    middle = torch.full((1, 32), 4)
    # Older releases of GPTQModel subtract 4, not 1.
    old = decoded(gptqmodel("2.2.0") | grid, weight.shape, **tensors, qzeros=streams(middle - 4, 3))
    assert torch.equal(old, (codes - 4) * scales.float())
    with pytest.raises(UnsupportedError, match=r"fc\.qzeros.*before 7\.3"):
        decoded(gptqmodel("2.2.0") | grid, weight.shape, **tensors, qzeros=streams(zeros.T, 3))
    with pytest.raises(CheckpointError, match=r"fc\.qzeros.*checkpoint_format"):
        decoded({"quant_method": "gptq"} | grid, weight.shape, **tensors, qzeros=streams(middle, 3))

    tensors["qweight"], config = streams(codes, 4).T, {"quant_method": "gptq", "group_size": -1, "sym": False}
    stored = torch.full((1, 32), 7)
    stored[0, 5] = 15
    with warnings.catch_warnings(action="error"):
        decoded(config, weight.shape, **tensors, qzeros=streams(stored, 4))
    stored[0, 5:8] = 15
    with pytest.warns(FallbackWarning, match=r"fc\.qzeros"):
        decoded(config, weight.shape, **tensors, qzeros=streams(stored, 4))


def test_shapes_that_do_not_tell_the_layout_are_refused():
    codes, zeros, scales, _, weight = random_layer(5, 32, 96, 48)
    tensors = {"qweight": streams(codes, 5).T, "qzeros": one_too_low(zeros.T, 5), "scales": scales.T}
    config = {"quant_method": "auto-round", "bits": 5, "group_size": 48}
    assert torch.equal(decoded(config, weight.shape, **tensors), weight)
    with pytest.raises(UnsupportedError, match=r"fc\.scales fits the group sizes \[48, 64\]"):
        decoded(config | {"extra_config": {"fc": {"group_size": 64}}}, weight.shape, **tensors)
    with pytest.raises(UnsupportedError, match=r"fc\.qweight has 5 bits"):
        decoded(config | {"quant_method": "gptq"}, weight.shape, **tensors)
