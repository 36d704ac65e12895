"""A model's `state_dict()`, read one tensor at a time from memory, from files or from the results of a run."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter

from hf_quant_plugin.checkpoint.tensors import FLOATS, same_bits
from hf_quant_plugin.nn.experts import SplitExperts


@dataclass
class LazyState:
    model: Any
    #: A tensor of the right shape and dtype for each key. It may be on the meta device.
    tensors: Mapping[str, Tensor]
    read: Callable[[str], Tensor]

    @classmethod
    def of(cls, model: Any, state_dict: Mapping[str, Tensor] | None = None) -> Self:
        """For a model in memory, parts of which may be offloaded."""
        tensors = model.state_dict() if state_dict is None else state_dict
        return cls(
            model, tensors, lambda key: load_offloaded_parameter(model, key) if tensors[key].is_meta else tensors[key]
        )


def state_reader(
    model: Any,
    parameter: Callable[[str], Tensor],
    packed: Collection[str],
    layer: Callable[[str], Mapping[str, Tensor]],
) -> Callable[[str], Tensor]:
    """The `read` for a meta model whose experts are split. It also takes the keys of fused experts.

    `parameter` gives the values of its Parameters, and `layer` the stored tensors of the layers named in `packed`.
    """
    layer = lru_cache(1)(layer)

    def read(key: str) -> Tensor:
        path, _, leaf = key.rpartition(".")
        if path in packed and leaf != "bias":
            return layer(path)[leaf]
        module, fused = model.get_submodule(path), leaf.removesuffix("_bias")
        if isinstance(module, SplitExperts) and fused in module.layout:
            kind, projections = "weight" if fused == leaf else "bias", module.layout[fused]
            names = [[f"{path}.{index}.{part}.{kind}" for part in projections] for index in range(len(module))]
            return module._join([[parameter(name) for name in row] for row in names])
        return parameter(key) if leaf in module._parameters else module._buffers[leaf]

    return read


def casts_of(tensor: Tensor) -> list[torch.dtype]:
    """The dtypes that a model's tensor may have passed through, without anyone changing the model."""
    if tensor.dtype not in FLOATS:
        return [tensor.dtype]
    return list(dict.fromkeys([tensor.dtype, torch.bfloat16, torch.float16]))


def first_difference(state: LazyState, read_stored: Callable[[str], Tensor]) -> str | None:
    """A key whose tensor is not the stored one, or a cast of it. None if there is no such key."""
    for key in state.tensors:
        if key in (state.model._keys_to_ignore_on_save or ()):
            continue
        try:
            stored = read_stored(key)
        except (AttributeError, KeyError):
            return key
        held = state.read(key)
        if not any(same_bits(held, stored.to(dtype).to(held.dtype)) for dtype in casts_of(stored)):
            return key
    return None
