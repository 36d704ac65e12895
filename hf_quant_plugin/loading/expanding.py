"""Reading the layers of a quantized checkpoint as dense weights, each of which is expanded when it is read."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hf_quant_plugin.checkpoint.readers.protocol import FormatReader, StoredLayer
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.ops import dense_weight


def _expanded(layer: StoredLayer, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Stored:
    """The dense weight of a stored layer, to be computed when it is read. `transposed` is for a Conv1D."""

    def read() -> Tensor:
        weight = dense_weight(*layer.read(), shape[0 if transposed else 1]).to(dtype)
        return weight.T.contiguous() if transposed else weight

    return Stored.computed(shape, dtype, read)


def expanded_weights(model: nn.Module, layers: Mapping[str, StoredLayer]) -> dict[str, Stored]:
    """The expanded float32 weights of stored layers, by their keys in the `state_dict()` of a dense meta model."""
    weights = {}
    for name, layer in layers.items():
        dense = model.get_submodule(name)
        weights[f"{name}.weight"] = _expanded(
            layer, tuple(dense.get_parameter("weight").shape), torch.float32, is_conv1d(dense)
        )
    return weights


def expanded_unused(reader: FormatReader, unused: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    """The tensors that the model has no place for, with each quantized layer among them replaced by its dense weight.

    If those layers were copied in another maker's layout, servers would misread them.
    """
    tensors = dict(unused)
    for module, found in reader.quantized.items():
        names = [f"{module}.{leaf}" for leaf in found]
        if names[0] not in tensors:
            continue
        for name in names:
            tensors.pop(name, None)
        try:
            shape = reader.shape(module)
            scheme = reader.config.scheme_for([module], ["Linear"])
            assert scheme is not None
            tensors[f"{module}.weight"] = _expanded(reader.layer(module, scheme, found, *shape), shape, dtype)
        except CheckpointError:
            message = f"{module}, which transformers does not load, cannot be expanded. What is saved will lack it."
            warnings.warn(message, FallbackWarning, stacklevel=2)
    return tensors
