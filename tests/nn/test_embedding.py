"""Packed tables against the dense matrix that their tensors stand for."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.packing import int_scheme, quantize_weight
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.nn import ops
from hf_quant_plugin.nn.embedding import is_table, packed_like

IDS = torch.tensor([[0, 36, 5], [5, 31, 32]])


def pair(scheme, dense=None):
    """A packed table, and a dense one with its values."""
    torch.manual_seed(0)
    dense = dense or torch.nn.Embedding(37, 96)
    packed = packed_like(dense, scheme, quantize_weight(dense.weight, scheme))
    dense.weight.data = packed.dequantize()
    return packed, dense


@pytest.mark.slow
@given(st.integers(2, 8), st.sampled_from([32, 40, -1]), st.booleans(), st.lists(st.integers(0, 36), max_size=9))
def test_rows_are_those_of_the_whole_matrix(bits, group_size, symmetric, ids):
    packed, dense = pair(int_scheme(bits, group_size, symmetric=symmetric))
    ids = torch.tensor(ids, dtype=torch.long)
    assert torch.equal(packed(ids), dense(ids))


BLOCKS = QuantArgs(type="float", strategy="block", block_structure=(8, 32))


@pytest.mark.parametrize(
    "weights", [*(PRESETS[n].weights for n in ("NVFP4", "MXFP4", "MXFP8", "FP8")), BLOCKS], ids=str
)
def test_float_grids_are_looked_up_too(weights):
    packed, dense = pair(Scheme(weights=weights))
    assert torch.equal(packed(IDS.int()), dense(IDS))


@pytest.mark.parametrize("token", [-1, 37])
def test_an_id_outside_the_table_raises(token):
    with pytest.raises(IndexError):
        pair(int_scheme())[0](torch.tensor([token]))


def test_a_table_that_renormalizes_its_rows_is_not_packed():
    assert is_table(torch.nn.Embedding(4, 4))
    assert not is_table(torch.nn.Embedding(4, 4, max_norm=1.0))


@pytest.mark.slow
def test_a_subclass_keeps_its_forward_through_copies_casts_and_compiling():
    packed, dense = pair(int_scheme(), Gemma3TextScaledWordEmbedding(37, 96, 0, embed_scale=3.0))
    assert isinstance(packed, Gemma3TextScaledWordEmbedding)
    assert set(packed.state_dict()) == {"weight_packed", "weight_scale", "weight_shape"}
    restored = packed.with_dense_weight(dense.weight)
    assert type(restored) is type(dense)
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    for module in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), compiled, restored):
        assert torch.equal(module(IDS), dense(IDS))
    assert torch.equal(packed.bfloat16()(IDS), dense.bfloat16()(IDS))
    assert packed.weight_scale.dtype == torch.float32


def test_indexing_the_weight_decodes_only_those_rows(monkeypatch):
    packed, dense = pair(int_scheme(symmetric=False))
    assert torch.equal(packed.weight.T + 0, dense.weight.T)
    monkeypatch.delattr(ops, "dense_weight")
    for index in (3, -1, slice(2, 9, 3), (4, slice(None)), (slice(1, 3), 7)):
        assert torch.equal(packed.weight[index] + 0, dense.weight[index])
    assert torch.equal(torch.nn.functional.embedding(IDS, packed.weight), dense(IDS))
    with pytest.raises(UnsupportedError, match="dequantize"):
        packed.weight[3].zero_()
