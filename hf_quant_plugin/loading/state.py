"""A model's `state_dict()`, read one tensor at a time from memory, from files or from the results of a run."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import load_offloaded_parameter

from hf_quant_plugin.checkpoint.tensors import FLOATS, same_bits
from hf_quant_plugin.nn.experts import SplitExperts


@dataclass
class LazyState:
    """A model's `state_dict()` whose values are read on demand, so that they need not all be in memory at once."""

    model: PreTrainedModel
    #: For each key, a tensor of the right shape and dtype. It may be on the meta device.
    tensors: Mapping[str, Tensor]
    #: A function that returns the values of the tensor with a given key.
    read: Callable[[str], Tensor]

    @classmethod
    def of(cls, model: PreTrainedModel, state_dict: Mapping[str, Tensor] | None = None) -> Self:
        """The state of a model in memory, or the given `state_dict` of it. Offloaded tensors are read from disk."""
        tensors = model.state_dict() if state_dict is None else state_dict

        def read(key: str) -> Tensor:
            return load_offloaded_parameter(model, key) if tensors[key].is_meta else tensors[key]

        return cls(model, tensors, read)


def state_reader(
    model: nn.Module,
    read_parameter: Callable[[str], Tensor],
    packed: Collection[str],
    read_layer: Callable[[str], Mapping[str, Tensor]],
) -> Callable[[str], Tensor]:
    """A function that returns the tensor for a key of `state_dict()`, for a meta model whose experts are split.

    The function also takes the keys of fused experts, and joins their parts. `read_parameter` returns the values of a
    Parameter by its name, and `read_layer` the stored tensors of one of the layers that `packed` names.
    """
    read_layer = lru_cache(1)(read_layer)

    def read(key: str) -> Tensor:
        path, _, leaf = key.rpartition(".")
        if path in packed and leaf != "bias":
            return read_layer(path)[leaf]
        module = model.get_submodule(path)
        fused = leaf.removesuffix("_bias")
        if isinstance(module, SplitExperts) and fused in module.layout:
            kind = "weight" if fused == leaf else "bias"
            projections = module.layout[fused]
            names = [[f"{path}.{index}.{part}.{kind}" for part in projections] for index in range(len(module))]
            return module._join([[read_parameter(name) for name in row] for row in names])
        return read_parameter(key) if leaf in module._parameters else module.get_buffer(leaf)

    return read


def harmless_casts(tensor: Tensor) -> list[torch.dtype]:
    """The dtypes that a model's tensor may have been cast to without that counting as a change of the model."""
    if tensor.dtype not in FLOATS:
        return [tensor.dtype]
    return list(dict.fromkeys([tensor.dtype, torch.bfloat16, torch.float16]))


def first_difference(state: LazyState, read_stored: Callable[[str], Tensor]) -> str | None:
    """The first key whose tensor in `state` is neither the stored one nor a cast of it, or None if all match."""
    for key in state.tensors:
        if key in (state.model._keys_to_ignore_on_save or ()):
            continue
        try:
            stored = read_stored(key)
        except (AttributeError, KeyError):
            return key
        held = state.read(key)
        if not any(same_bits(held, stored.to(dtype).to(held.dtype)) for dtype in harmless_casts(stored)):
            return key
    return None
