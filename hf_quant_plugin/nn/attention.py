"""Attention on a CPU: a C kernel for each new token, float32 for prompts, and a cache that grows in place."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer

from hf_quant_plugin.kernels import dense

#: Set on the attention modules of our models. Those of other models in the process are passed through.
_MARK = "_hf_quant_attention"
#: Set on the newest view of a cache's states, and holds the longer tensor behind it.
_ROOM = "_hf_quant_room"
#: Arguments that change the result, and that the C kernel lacks.
_EXTRAS = ("dropout", "position_bias", "softcap", "output_attentions")
_HOOK_TABLES = [f"_forward_{kind}hooks{table}" for kind in ("", "pre_") for table in ("", "_with_kwargs")]
_HOOK_TABLES += ["_forward_hooks_always_called"]


@cache
def _wrap_sdpa() -> None:
    """Wrap "sdpa" rather than add a name: models, masks and saved configs all test for that one."""
    stock = AttentionInterface()["sdpa"]

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not getattr(module, _MARK, False) or len(args) > 1 or not dense.may_bypass_torch(query, key, value):
            return stock(module, query, key, value, *args, **kwargs)
        mask = args[0] if args else kwargs.pop("attention_mask", None)
        if not any(isinstance(extra, Tensor) or extra for extra in map(kwargs.get, _EXTRAS)):
            output = dense.attend(query, key, value, mask, kwargs.get("scaling"))
            if output is not None:
                return output, None
        if not dense.is_slow_in_torch(query.dtype) or kwargs.get("position_bias") is not None:
            return stock(module, query, key, value, mask, **kwargs)
        if mask is not None and mask.is_floating_point():
            mask = mask.float()
        output, weights = stock(module, query.float(), key.float(), value.float(), mask, **kwargs)
        return output.to(query.dtype), weights

    AttentionInterface.register("sdpa", attention)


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


def _growing_layers(kwargs: dict[str, Any]) -> Iterator[Any]:
    if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
        for name in ("cache", "past_key_values"):
            yield from (layer for layer in getattr(kwargs.get(name), "layers", ()) if type(layer) is DynamicLayer)


def _lend_update(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """The stock layer copies all of its states for each token. Ours stands in for one pass; the class stays."""
    for layer in _growing_layers(kwargs):
        layer.__dict__.setdefault("update", partial(_update, layer))


def _take_back_update(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for layer in _growing_layers(kwargs):
        if getattr(layer.update, "func", None) is _update:
            del layer.update


def accelerate_attention(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        module.__dict__.pop(_MARK, None)
        if enabled and any(word in type(module).__name__ for word in ("Attention", "Attn", "MLA")):
            module.__dict__[_MARK] = True
    for key, hook in [*model._forward_pre_hooks.items(), *model._forward_hooks.items()]:
        if hook in (_lend_update, _take_back_update):
            for name in _HOOK_TABLES:
                getattr(model, name).pop(key, None)
    if enabled:
        _wrap_sdpa()
        model.register_forward_pre_hook(_lend_update, with_kwargs=True)
        model.register_forward_hook(_take_back_update, with_kwargs=True, always_call=True)
