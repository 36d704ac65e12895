"""Attention on a CPU: C kernels for the rotary embedding and for each new token, and float32 for prompts.

transformers looks both functions up by name for each call, so they are wrapped for the whole process. The wrappers act
only during the forward pass of one of our models, and hand everything else to the original.
"""

import inspect
import threading
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import AttentionInterface

from hf_quant_plugin.kernels import dense
from hf_quant_plugin.nn.cache import lend_update, take_back_update

_ROTARY = "apply_rotary_pos_emb"
#: Arguments of attention that change the result, and that the C kernel lacks.
_EXTRAS = ("dropout", "position_bias", "softcap", "output_attentions")
_HOOK_TABLES = [f"_forward_{kind}hooks{table}" for kind in ("", "pre_") for table in ("", "_with_kwargs")]
_HOOK_TABLES += ["_forward_hooks_always_called"]


class _Pass(threading.local):
    #: Whether this thread is inside one of our models, and records no gradient.
    is_ours = False


_pass = _Pass()


def _enter(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if not (is_compiling() or torch.is_grad_enabled()):
        _pass.is_ours = True
        lend_update(kwargs)


def _leave(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if not is_compiling():
        _pass.is_ours = False
        take_back_update(kwargs)


@cache
def _wrap_sdpa() -> None:
    """Wrap "sdpa" rather than add a name: models, masks and saved configs all test for that one."""
    stock = AttentionInterface()["sdpa"]

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _pass.is_ours or len(args) > 1 or not query.is_cpu:
            return stock(module, query, key, value, *args, **kwargs)
        mask = args[0] if args else kwargs.pop("attention_mask", None)
        if not any(isinstance(extra, Tensor) or extra for extra in map(kwargs.get, _EXTRAS)):
            output = dense.attend(query, key, value, mask, kwargs.get("scaling"))
            if output is not None:
                return output, None
        is_slow = dense.may_bypass_torch(query, key, value) and dense.is_slow_in_torch(query.dtype)
        if not is_slow or kwargs.get("position_bias") is not None:
            return stock(module, query, key, value, mask, **kwargs)
        if mask is not None and mask.is_floating_point():
            mask = mask.float()
        output, weights = stock(module, query.float(), key.float(), value.float(), mask, **kwargs)
        return output.to(query.dtype), weights

    AttentionInterface.register("sdpa", attention)


def _rotates_halves(function: Any) -> bool:
    """Models use one name for several rotations, so each is tried on numbers."""
    options: Any = {"generator": torch.Generator("cpu").manual_seed(0), "device": "cpu", "dtype": torch.float32}
    query, key = (torch.randn(2, 3, heads, 16, **options).transpose(1, 2) for heads in (4, 2))
    cos, sin = torch.randn(2, 2, 3, 16, **options)
    try:
        expected, actual = function(query, key, cos, sin), dense.rotate(query, key, cos, sin)
        torch.testing.assert_close(actual, expected)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True


def _rotate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    return None if is_compiling() or not _pass.is_ours or len(args) != 4 or kwargs else dense.rotate(*args)


def _wrap_rotary(namespace: dict[str, Any]) -> None:
    stock = namespace[_ROTARY]
    if getattr(stock, "is_ours", False) or not _rotates_halves(stock):
        return
    if inspect.isfunction(stock):
        namespace[_ROTARY] = wraps(stock)(lambda *args, **kwargs: _rotate(args, kwargs) or stock(*args, **kwargs))
        namespace[_ROTARY].is_ours = True
    elif isinstance(stock, nn.Module):
        # The `kernels` package makes the function a module, which it finds again by its identity.
        # Its `forward` stays: while compiling, that package would take another one for a kernel, and recurse.
        original = type(stock)

        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return _rotate(args, kwargs) or original.__call__(self, *args, **kwargs)

        stock.__class__ = type(original.__name__, (original,), {"__call__": call, "is_ours": True})


def accelerate_attention(model: nn.Module, enabled: bool) -> None:
    for key, hook in [*model._forward_pre_hooks.items(), *model._forward_hooks.items()]:
        if hook in (_enter, _leave):
            for name in _HOOK_TABLES:
                getattr(model, name).pop(key, None)
    if not enabled:
        return
    _wrap_sdpa()
    for kind in {type(module) for module in model.modules()}:
        forward = inspect.unwrap(kind.forward)
        if inspect.isfunction(forward) and _ROTARY in forward.__code__.co_names and _ROTARY in forward.__globals__:
            _wrap_rotary(forward.__globals__)
    model.register_forward_pre_hook(_enter, with_kwargs=True)
    model.register_forward_hook(_leave, with_kwargs=True, always_call=True)
