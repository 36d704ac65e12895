"""The states of a gated delta rule in a cache, which the C code updates in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from hf_quant_plugin.kernels.c_parts import Delta
from hf_quant_plugin.kernels.c_structs import CONSTANTS
from hf_quant_plugin.nn.known_code import is_known_code

#: The methods by which the model's own code would read and write the states.
_LAYER_METHODS = ("update_conv_state", "update_recurrent_state")
_CACHE_METHODS = (*_LAYER_METHODS, "get_conv_state", "get_recurrent_state")


def _has_own_methods(owner: Any, names: tuple[str, ...]) -> bool:
    """Whether none of these methods of a cache or a layer has been replaced, on the object or on its class."""
    methods = (getattr(type(owner), name, None) for name in names)
    return vars(owner).keys().isdisjoint(names) and all(method is None or is_known_code(method) for method in methods)


def state_shapes(delta: Delta, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the convolution's state and of the rule's."""
    channels = delta.inputs[0].layer.rows
    return (batch, channels, CONSTANTS["CONV_TAPS"]), (batch, delta.value_heads, delta.key_dim, delta.value_dim)


@dataclass(slots=True)
class RecurrentStates:
    """The states of a convolution and of a delta rule, and the layer of a cache that they belong to, if any."""

    layer: Any
    tensors: tuple[Tensor, Tensor]
    #: Whether the tensors are new zeros, which the layer does not hold yet.
    are_new: bool

    @staticmethod
    def of(cache: Any, index: int, delta: Delta, batch: int, dtype: torch.dtype) -> "RecurrentStates | None":
        """The states at `index` of a stock cache or of no cache, or None if the C code cannot update them."""
        shapes, dtypes = state_shapes(delta, batch), (dtype, torch.float32)
        layer: Any = None
        if cache is not None:
            layer = cache.layers[index] if index < len(cache.layers) else None
            if type(layer) is not LinearAttentionLayer or layer.record_past:
                return None
            if not (_has_own_methods(cache, _CACHE_METHODS) and _has_own_methods(layer, _LAYER_METHODS)):
                return None
        if layer is None or not layer.has_previous_state[0]:
            conv, rule = (
                torch.zeros(shape, dtype=kind, device="cpu") for shape, kind in zip(shapes, dtypes, strict=True)
            )
            return RecurrentStates(layer, (conv, rule), True)
        tensors: Any = layer.conv_states[0], layer.recurrent_states[0]
        for tensor, shape, kind in zip(tensors, shapes, dtypes, strict=True):
            if type(tensor) is not Tensor or (tensor.shape, tensor.dtype) != (shape, kind):
                return None
            if not (tensor.is_cpu and tensor.is_contiguous()):
                return None
        return RecurrentStates(layer, tensors, False)

    def copies(self) -> list[Tensor]:
        """Copies of the states, for `restore`."""
        return [tensor.clone() for tensor in self.tensors]

    def restore(self, copies: list[Tensor]) -> None:
        """Undo the updates since `copies` was called."""
        for tensor, earlier in zip(self.tensors, copies, strict=True):
            tensor.copy_(earlier)

    def commit(self, count: int) -> None:
        """Tell the layer that its states have taken `count` more tokens."""
        layer = self.layer
        if layer is None:
            return
        if self.are_new:
            conv, rule = self.tensors
            layer.update_conv_state(conv, conv_kernel_size=conv.shape[-1])
            layer.update_recurrent_state(rule)
            count -= conv.shape[-1]  # The layer has taken the state for as many tokens.
        # Older versions of transformers do not count.
        if (length := getattr(layer, "cumulative_length_linear", None)) is not None:
            length.add_(count)
