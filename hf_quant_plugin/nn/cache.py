"""Letting a key-value cache grow in place. The stock one copies all of its states for each new token."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from hf_quant_plugin.kernels import dense

#: Set on the newest view of a cache's states, and holds the longer tensor behind it.
_ROOM = "_hf_quant_room"


def _append(old: Tensor, new: Tensor) -> Tensor:
    """`torch.cat([old, new], 2)`, mostly without copying `old`. Nothing that any view shows is ever overwritten."""
    (batch, heads, length, width), count = old.shape, new.shape[2]
    # A cropped or reordered cache is another tensor, and a second copy of this one finds the room taken.
    room = old.__dict__.pop(_ROOM, None)
    if room is None or room.data_ptr() != old.data_ptr() or room.shape[2] < length + count:
        # Not an inference tensor, which could not be written outside inference mode.
        with torch.inference_mode(False):
            room = torch.empty((batch, heads, length + count + 64 + length // 8, width), dtype=old.dtype, device="cpu")
        room.narrow(2, 0, length).copy_(old)
    room.narrow(2, length, count).copy_(new)
    joined = room.narrow(2, 0, length + count)
    joined.__dict__[_ROOM] = room
    return joined


def _continues(old: Tensor, new: Tensor) -> bool:
    return old.dim() == new.dim() == 4 and old.shape[:2] == new.shape[:2] and old.shape[3] == new.shape[3]


def _update(layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    fits = layer.is_initialized and dense.may_bypass_torch(keys, values, layer.keys, layer.values)
    if not (fits and _continues(layer.keys, keys) and _continues(layer.values, values)):
        return DynamicLayer.update(layer, keys, values, *args, **kwargs)
    layer.keys, layer.values = _append(layer.keys, keys), _append(layer.values, values)
    return layer.keys, layer.values


def _plain_layers(arguments: dict[str, Any]) -> Iterator[Any]:
    for name in ("cache", "past_key_values"):
        yield from (layer for layer in getattr(arguments.get(name), "layers", ()) if type(layer) is DynamicLayer)


def lend_update(arguments: dict[str, Any]) -> None:
    """Give the cache among a model's arguments our `update` for one pass. Some models insist on its exact class."""
    for layer in _plain_layers(arguments):
        layer.__dict__.setdefault("update", partial(_update, layer))


def take_back_update(arguments: dict[str, Any]) -> None:
    for layer in _plain_layers(arguments):
        if getattr(layer.update, "func", None) is _update:
            del layer.update
