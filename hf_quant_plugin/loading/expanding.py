"""Quantized layers as dense tensors, each expanded when it is read."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.readers.protocol import FormatReader, StoredLayer
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.ops import dense_weight


def _expanded(layer: StoredLayer, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Stored:
    def read() -> Tensor:
        weight = dense_weight(*layer.read(), shape[0 if transposed else 1]).to(dtype)
        return weight.T.contiguous() if transposed else weight

    return Stored.computed(shape, dtype, read)


def expanded_weights(model: Any, layers: Mapping[str, StoredLayer]) -> dict[str, Stored]:
    """The weights of these layers of a dense meta model, by their names in its `state_dict()`."""
    weights = {}
    for name, layer in layers.items():
        dense = model.get_submodule(name)
        weights[f"{name}.weight"] = _expanded(layer, tuple(dense.weight.shape), torch.float32, is_conv1d(dense))
    return weights


def expanded_unused(reader: FormatReader, unused: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    """Tensors that the model has no place for. Copied in another maker's layout, servers would misread them."""
    tensors = dict(unused)
    for module, found in reader.quantized.items():
        names = [f"{module}.{leaf}" for leaf in found]
        if names[0] not in tensors:
            continue
        for name in names:
            tensors.pop(name, None)
        try:
            shape, scheme = reader.shape(module), reader.config.scheme_for([module], ["Linear"])
            assert scheme is not None
            tensors[f"{module}.weight"] = _expanded(reader.layer(module, scheme, found, *shape), shape, dtype)
        except CheckpointError:
            message = f"{module}, which transformers does not load, cannot be expanded. What is saved will lack it."
            warnings.warn(message, FallbackWarning, stacklevel=2)
    return tensors
