"""Letting a key-value cache grow in place. The stock one copies all of its states for each new token."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_quant_plugin.kernels import c_dense
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES
from hf_quant_plugin.nn.block_parts import is_known_code

#: Set on the newest view of a cache's states: its address and shape, and its place in the longer tensor behind it.
_ROOM = "_hf_quant_room"
_STOCK_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_STOCK_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
_HOOK_TABLES = [f"_forward_{kind}hooks{table}" for kind in ("", "pre_") for table in ("", "_with_kwargs")]
_HOOK_TABLES += ["_forward_hooks_always_called"]


class Room(NamedTuple):
    """`states` of `[batch, heads, length, width]`, as the tokens from `start` on of a tensor that has `capacity`."""

    states: Tensor
    address: int
    shape: tuple[int, ...]
    start: int
    capacity: int

    @staticmethod
    def behind(states: Tensor, count: int) -> "Room":
        """Room for `count` more tokens, mostly without a copy. Nothing that any view shows is ever overwritten."""
        # A cropped or reordered cache is another tensor, and a second copy of this one finds the room taken.
        address, shape, start, capacity = states.__dict__.pop(_ROOM, (0, (), 0, 0))
        if address == states.data_ptr() and shape == states.shape and start + shape[2] + count <= capacity:
            return Room(states, address, shape, start, capacity)
        batch, heads, length, width = shape = states.shape
        capacity = length + count + 64 + (length + count) // 8
        # Not an inference tensor, which could not be written outside inference mode.
        with torch.inference_mode(False):
            whole = torch.empty((batch, heads, capacity, width), dtype=states.dtype, device="cpu")
        # `torch.save` writes all the memory behind a view, so none of it may hold what the process had there before.
        whole[:, :, length + count :].zero_()
        return Room(whole.narrow(2, 0, length).copy_(states), whole.data_ptr(), shape, 0, capacity)

    def fields(self) -> tuple[int, ...]:
        """As `kernels.block.States`."""
        states, address, (batch, heads, _, width), start, capacity = self
        size = (batch * heads * capacity - start) * width * states.itemsize
        return address, size, FLOAT_TYPES[states.dtype], heads * capacity * width, capacity * width

    def grown(self, count: int, dropped: int = 0) -> Tensor:
        """The states with `count` more tokens at the end, and `dropped` fewer at the start."""
        states, _, (batch, heads, length, width), start, capacity = self
        shape, start = (batch, heads, length + count - dropped, width), start + dropped
        view = states.as_strided(shape, (heads * capacity * width, capacity * width, width, 1), start * width)
        view.__dict__[_ROOM] = view.data_ptr(), shape, start, capacity
        return view


def stock_layer(cache: Any, index: int) -> Any:
    """A cache's layer, or None unless both are transformers' plain dynamic or static ones."""
    if type(cache) not in _STOCK_CACHES or cache.offloading or _has_foreign_update(cache):
        return None
    layer = cache.layers[index] if index < len(cache.layers) else None
    if layer is None and cache.layer_class_to_replicate is DynamicLayer:
        layer = DynamicLayer()  # as the one that `update` is about to add
    return layer if type(layer) in _STOCK_LAYERS and not _has_foreign_update(layer) else None


def _has_foreign_update(owner: Any) -> bool:
    """Whether the `update` of a cache or of a layer has been replaced, on the object or on its class."""
    if "update" in owner.__dict__ and getattr(owner.update, "func", None) is not _update:
        return True
    return not is_known_code(type(owner).update)


def growing_length(layer: Any, batch: int, heads: int, width: int, dtype: torch.dtype) -> int:
    """How many tokens of this shape a layer holds, or 0 unless it can grow in place."""
    kind = type(layer)
    if kind is not DynamicLayer and (kind is not DynamicSlidingWindowLayer or getattr(layer, "record_past", False)):
        return 0
    keys, values = layer.keys, layer.values
    if not (type(keys) is type(values) is Tensor and keys.dtype == values.dtype == dtype):
        return 0
    shape = keys.shape
    fits = len(shape) == 4 and shape == values.shape == (batch, heads, shape[2], width)
    return shape[2] if fits and keys.is_cpu and values.is_cpu else 0


def commit(layer: Any, keys: Room, values: Room, count: int) -> None:
    """Let a layer show `count` more tokens. A sliding one keeps one fewer than its window."""
    dropped = 0
    if type(layer) is DynamicSlidingWindowLayer:
        layer.cumulative_length += count
        dropped = max(0, keys.shape[2] + count - (layer.sliding_window - 1)) if layer.sliding_window > 1 else 0
    layer.keys, layer.values = keys.grown(count, dropped), values.grown(count, dropped)


def _update(layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    fits = keys.dim() == 4 and keys.shape == values.shape and c_dense.may_bypass_torch(keys, values)
    length = growing_length(layer, len(keys), keys.shape[1], keys.shape[3], keys.dtype) if fits else 0
    if fits and not layer.is_initialized:
        # The prompt goes straight into a tensor with room, so that the first new token need not copy it.
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys[:, :, :0], values[:, :, :0]
    elif not length:
        return DynamicLayer.update(layer, keys, values, *args, **kwargs)
    count = keys.shape[2]
    commit(layer, Room.behind(layer.keys, count), Room.behind(layer.values, count), count)
    layer.keys.narrow(2, length, count).copy_(keys)
    layer.values.narrow(2, length, count).copy_(values)
    return layer.keys, layer.values


def _plain_layers(arguments: dict[str, Any]) -> Iterator[Any]:
    for name in ("cache", "past_key_values"):
        yield from (layer for layer in getattr(arguments.get(name), "layers", ()) if type(layer) is DynamicLayer)


def _lend_update(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Give the cache among a model's arguments our `update` for one pass. Some models insist on its exact class."""
    if not (is_compiling() or torch.is_grad_enabled()) and is_known_code(DynamicLayer.update):
        for layer in _plain_layers(kwargs):
            layer.__dict__.setdefault("update", partial(_update, layer))


def _take_back_update(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if not is_compiling():
        for layer in _plain_layers(kwargs):
            if getattr(layer.update, "func", None) is _update:
                del layer.update


def grow_caches_in_place(model: nn.Module, enabled: bool) -> None:
    """For the blocks that call the cache's `update`, as those that are not fused do."""
    for key, hook in [*model._forward_pre_hooks.items(), *model._forward_hooks.items()]:
        if hook in (_lend_update, _take_back_update):
            for name in _HOOK_TABLES:
                getattr(model, name).pop(key, None)
    if enabled:
        model.register_forward_pre_hook(_lend_update, with_kwargs=True)
        model.register_forward_hook(_take_back_update, with_kwargs=True, always_call=True)
