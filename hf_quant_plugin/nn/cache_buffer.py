"""Letting a key-value cache grow in place. The stock one copies all of its states for each new token."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_plugin.kernels import c_dense, c_structs
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES
from hf_quant_plugin.nn.cache_argument import given_cache
from hf_quant_plugin.nn.known_code import is_known_code

_STOCK_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_STOCK_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
#: The attributes in which a module registers its forward hooks.
_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


#: Where a view lies in a longer tensor: the view's address and shape, its first token there, and that tensor's tokens.
#: This is a plain tuple because `torch.save` writes it along with the view, and `torch.load` refuses unknown classes.
_Place = tuple[int, tuple[int, ...], int, int]
#: The attribute that holds the `_Place` of a cache's newest view. Only `_take_place` reads it.
_PLACE = "_hf_quant_room"


def _take_place(states: Tensor) -> _Place | None:
    """Remove and return the place that `CacheBuffer.grown` has recorded on a view, if there is one."""
    return states.__dict__.pop(_PLACE, None)


@dataclass(slots=True)
class CacheBuffer:
    """The keys or values of a cache layer, as a view of a longer tensor that has spare capacity after them."""

    #: The cached tokens, as `[batch, heads, length, head_dim]`.
    states: Tensor
    address: int
    shape: tuple[int, ...]
    #: The index of the first cached token in the longer tensor.
    start: int
    #: The number of tokens in the longer tensor.
    capacity: int

    @staticmethod
    def reserve(states: Tensor, count: int) -> "CacheBuffer":
        """A buffer that holds `states` and has capacity for `count` more tokens after them.

        Most calls reuse the memory behind `states`. Nothing that an earlier view shows is ever overwritten.
        """
        # The record is erased, so that a second cache which shares this tensor copies it. A cropped or reordered cache
        # is another tensor, and has no record.
        place = _take_place(states)
        if place is not None:
            address, shape, start, capacity = place
            if address == states.data_ptr() and shape == states.shape and start + shape[2] + count <= capacity:
                return CacheBuffer(states, address, shape, start, capacity)
        batch, heads, length, head_dim = shape = states.shape
        capacity = length + count + 64 + (length + count) // 8
        # An inference tensor could not be written outside inference mode.
        with torch.inference_mode(False):
            whole = torch.empty((batch, heads, capacity, head_dim), dtype=states.dtype, device="cpu")
        # `torch.save` writes all the memory behind a view, so none of it may hold what the process had there before.
        whole[:, :, length:].zero_()
        return CacheBuffer(whole.narrow(2, 0, length).copy_(states), whole.data_ptr(), shape, 0, capacity)

    def to_struct(self) -> Any:
        """The `hfq_states` by which the C code reads the cached tokens and writes the next."""
        batch, heads, _, head_dim = self.shape
        head_stride = self.capacity * head_dim
        dtype = self.states.dtype
        size = (batch * heads * head_stride - self.start * head_dim) * dtype.itemsize
        buffer = self.address, size, FLOAT_TYPES[dtype]
        return c_structs.States(buffer=buffer, strides=(heads * head_stride, head_stride))

    def view(self, count: int, dropped: int = 0) -> Tensor:
        """A view of the states with `count` more tokens at the end, and `dropped` fewer at the start."""
        batch, heads, length, head_dim = self.shape
        head_stride = self.capacity * head_dim
        shape, strides = (
            (batch, heads, length + count - dropped, head_dim),
            (heads * head_stride, head_stride, head_dim, 1),
        )
        return self.states.as_strided(shape, strides, (self.start + dropped) * head_dim)

    def grown(self, count: int, dropped: int = 0) -> Tensor:
        """The same as `view`, as the one tensor through which the spare capacity can be reserved again."""
        view = self.view(count, dropped)
        view.__dict__[_PLACE] = view.data_ptr(), tuple(view.shape), self.start + dropped, self.capacity
        return view


def is_stock_cache(cache: Any) -> bool:
    """Whether a cache is transformers' plain dynamic or static one, with its own `update`."""
    return type(cache) in _STOCK_CACHES and not cache.offloading and not _has_foreign_update(cache)


def stock_layer(cache: Cache, index: int) -> CacheLayerMixin | None:
    """The layer of a stock cache at `index`, or None unless it is transformers' plain dynamic or static class."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    if layer is None and cache.layer_class_to_replicate is DynamicLayer:
        layer = DynamicLayer()  # This stands for the layer that `update` is about to add.
    return layer if type(layer) in _STOCK_LAYERS and not _has_foreign_update(layer) else None


def _has_foreign_update(owner: Cache | CacheLayerMixin) -> bool:
    """Whether the `update` of a cache or of a layer has been replaced, on the object or on its class."""
    if "update" in owner.__dict__ and getattr(owner.update, "func", None) is not _update:
        return True
    return not is_known_code(type(owner).update)


def growing_length(layer: CacheLayerMixin, batch: int, heads: int, head_dim: int, dtype: torch.dtype) -> int:
    """The number of tokens that a cache layer holds, or 0 unless it has this shape and dtype and can grow in place."""
    kind = type(layer)
    if kind is not DynamicLayer and (kind is not DynamicSlidingWindowLayer or getattr(layer, "record_past", False)):
        return 0
    keys, values = layer.keys, layer.values
    if not (type(keys) is type(values) is Tensor and keys.dtype == values.dtype == dtype):
        return 0
    shape = keys.shape
    fits = len(shape) == 4 and shape == values.shape == (batch, heads, shape[2], head_dim)
    return shape[2] if fits and keys.is_cpu and values.is_cpu else 0


def commit(layer: DynamicLayer, keys: CacheBuffer, values: CacheBuffer, count: int) -> None:
    """Extend a cache layer's keys and values by the next `count` tokens of their buffers.

    A layer with a sliding window then drops its oldest tokens, and keeps one fewer than its window.
    """
    dropped = 0
    if type(layer) is DynamicSlidingWindowLayer:
        layer.cumulative_length += count
        if layer.sliding_window > 1:
            dropped = max(0, keys.shape[2] + count - (layer.sliding_window - 1))
    layer.keys, layer.values = keys.grown(count, dropped), values.grown(count, dropped)


def _update(layer: DynamicLayer, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The replacement for `DynamicLayer.update` that appends keys and values in place where it can."""
    fits = keys.dim() == 4 and keys.shape == values.shape and c_dense.may_bypass_torch(keys, values)
    length = growing_length(layer, len(keys), keys.shape[1], keys.shape[3], keys.dtype) if fits else 0
    if fits and not layer.is_initialized:
        # The prompt goes straight into a tensor with spare capacity, so that the first new token need not copy it.
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys[:, :, :0], values[:, :, :0]
    elif not length:
        return DynamicLayer.update(layer, keys, values, *args, **kwargs)
    count = keys.shape[2]
    commit(layer, CacheBuffer.reserve(layer.keys, count), CacheBuffer.reserve(layer.values, count), count)
    layer.keys.narrow(2, length, count).copy_(keys)
    layer.values.narrow(2, length, count).copy_(values)
    return layer.keys, layer.values


def _plain_layers(arguments: dict[str, Any]) -> list[DynamicLayer]:
    """The plain dynamic layers of the cache among the arguments of a model's call."""
    return [layer for layer in getattr(given_cache(arguments), "layers", ()) if type(layer) is DynamicLayer]


def is_own_hook(hook: Any) -> bool:
    """Whether a hook is one of those that `grow_caches_in_place` adds."""
    return hook is _lend_update or hook is _take_back_update


def _lend_update(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that gives the layers of the call's cache the in-place `update`, for this one pass.

    A subclass of the cache would not do, since some models insist on its exact class.
    """
    if not (is_compiling() or torch.is_grad_enabled()) and is_known_code(DynamicLayer.update):
        for layer in _plain_layers(kwargs):
            layer.__dict__.setdefault("update", partial(_update, layer))


def _take_back_update(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """A forward hook that undoes `_lend_update`."""
    if not is_compiling():
        for layer in _plain_layers(kwargs):
            if getattr(layer.update, "func", None) is _update:
                del layer.update


def grow_caches_in_place(model: nn.Module, enabled: bool) -> None:
    """Add or remove the hooks that let a `DynamicCache` grow in place during the model's forward passes.

    The hooks serve blocks that call the cache's `update`, as those that are not fused do.
    """
    for key, hook in [*model._forward_pre_hooks.items(), *model._forward_hooks.items()]:
        if is_own_hook(hook):
            for name in _HOOK_TABLES:
                getattr(model, name).pop(key, None)
    if enabled:
        model.register_forward_pre_hook(_lend_update, with_kwargs=True)
        model.register_forward_hook(_take_back_update, with_kwargs=True, always_call=True)
