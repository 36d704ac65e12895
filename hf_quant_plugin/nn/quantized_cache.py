"""KV cache quantization: keys and values are fake-quantized as they enter the cache, after the rotary embedding."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.grids import fake_quantize_activations
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.nn.packed import move_keeping_dtype

_Transform = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")
_BUFFERS = ("k_scale", "v_scale", "k_zero_point", "v_zero_point")
#: What attention modules and configs call their number of key-value heads, or, lacking that, of heads.
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_HEADS = ("num_attention_heads", "num_heads", "n_heads")


@cache
def _cache_argument(cls: type[nn.Module]) -> tuple[str, int] | None:
    """Name and position of the cache among the arguments of an attention class that writes to one."""
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    if (
        code is None
        or "update" not in code.co_names
        or not any(w in cls.__name__ for w in ("Attention", "Attn", "MLA"))
    ):
        return None
    names = list(inspect.signature(cls.forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _CACHE_ARGUMENTS if name in names), None)


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that write keys and values to a cache, by name."""
    return {name: module for name, module in model.named_modules() if _cache_argument(type(module))}  # type: ignore[arg-type]


def kv_heads(attention: Any, config: Any) -> int:
    """How many heads the module writes to the cache. `config` is the model's, for modules that keep none."""
    if hasattr(attention, "kv_lora_rank"):
        raise _no_heads(attention, "caches one latent vector for all heads")
    width, head_dim = getattr(getattr(attention, "k_proj", None), "out_features", 0), getattr(attention, "head_dim", 0)
    if width and head_dim:
        return width // head_dim
    holders = attention, getattr(attention, "config", None) or config.get_text_config()
    for holder, name in (*itertools.product(holders, _KV_HEADS), *itertools.product(holders, _HEADS)):
        if isinstance(count := getattr(holder, name, None), int):
            return count
    raise _no_heads(attention, "does not state its number of heads")


def check_heads(attention: nn.Module, heads: int, *states: Tensor) -> None:
    """Scales per head need `[batch, heads, tokens, width]`. Any other shape might broadcast, and be silently wrong."""
    for state in states:
        if state.dim() != 4 or state.shape[1] != heads:
            raise _no_heads(attention, f"has {heads} key-value heads, but caches states of {list(state.shape)}")


def _no_heads(attention: nn.Module, reason: str) -> UnsupportedError:
    name = type(attention).__name__
    return UnsupportedError(f"{name} {reason}, so kv_cache_scheme cannot have strategy 'attn_head'; use 'tensor'.")


class _Cache:
    """Stands between one attention call and the real cache, which may be None."""

    def __init__(self, real: Any, attention: nn.Module, transform: _Transform) -> None:
        self.real, self.attention, self.transform = real, attention, transform
        self.empty: DynamicCache | None = None

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key, value = self.transform(self.attention, key, value)
        return (key, value) if self.real is None else self.real.update(key, value, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return 0 if self.real is None else self.real.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self.real is not None:
            return getattr(self.real, name)
        # Sparse attention and convolutions keep more than keys and values. To them, an empty cache is as good as none.
        if self.empty is None:
            self.empty = DynamicCache(config=getattr(self.attention, "config", None))
        return getattr(self.empty, name)


class _Intercept:
    """A forward pre-hook. It holds no module, so it is right in a deep copy too."""

    def __init__(self, attention: nn.Module, transform: _Transform) -> None:
        argument = _cache_argument(type(attention))  # type: ignore[arg-type]
        if argument is None:
            raise UnsupportedError(f"{type(attention).__name__} has no key-value cache; drop kv_cache_scheme.")
        (self.name, self.position), self.transform = argument, transform

    def _wrap(self, real: Any, attention: nn.Module) -> Any:
        if real is None or not hasattr(real, "self_attention_cache"):
            return _Cache(real, attention, self.transform)
        # Attention tests the class of an encoder-decoder cache, and then picks one half.
        pair = object.__new__(type(real))
        pair.__dict__.update(real.__dict__)
        pair.self_attention_cache = _Cache(real.self_attention_cache, attention, self.transform)
        pair.cross_attention_cache = _Cache(real.cross_attention_cache, attention, self.transform)
        return pair

    def __call__(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at = self.position
        if at < len(args):
            return (*args[:at], self._wrap(args[at], attention), *args[at + 1 :]), kwargs
        name = self.name
        for alias in _CACHE_ARGUMENTS:
            if kwargs.get(alias) is not None:
                name = alias
        return args, {**kwargs, name: self._wrap(kwargs.get(name), attention)}


class _ApplyKeepingScales:
    """An attention module's `_apply`, under which `half()` and `to(dtype)` move the scales but do not cast them."""

    def __init__(self, attention: nn.Module) -> None:
        # A cycle would keep a dropped block's weights alive.
        self.attention: Any = weakref.ref(attention)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ApplyKeepingScales, (self.attention(),)

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        attention = self.attention()
        moved = {name: move_keeping_dtype(t, fn) for name, t in attention._buffers.items() if name in _BUFFERS}
        try:
            return type(attention)._apply(attention, fn, recurse)
        finally:
            attention._buffers.update(moved)


def _quantize(attention: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if not attention.round_kv_cache:
        return key, value
    args, tensors = attention.kv_cache_scheme, attention._buffers
    if args.strategy == "attn_head":
        check_heads(attention, len(tensors["k_scale"]), key, value)
    quantized_key = fake_quantize_activations(key, args, tensors, "k").to(key.dtype)
    return quantized_key, fake_quantize_activations(value, args, tensors, "v").to(value.dtype)


def quantize_kv_cache(attention: Any, args: QuantArgs, tensors: Mapping[str, Tensor], enabled: bool = True) -> None:
    """Quantize the module's keys and values. `tensors` (`k_scale`, `v_scale`, any zero points) become buffers."""
    remove_kv_quantization(attention)
    hook = _Intercept(attention, _quantize)
    for name, tensor in tensors.items():
        attention.register_buffer(name, tensor)
    attention.kv_cache_scheme, attention.round_kv_cache = args, enabled
    attention._apply = _ApplyKeepingScales(attention)
    attention.register_forward_pre_hook(hook, with_kwargs=True)


def remove_kv_quantization(attention: Any) -> None:
    if "kv_cache_scheme" not in attention.__dict__:
        return
    for key, hook in list(attention._forward_pre_hooks.items()):
        if isinstance(hook, _Intercept) and hook.transform is _quantize:
            del attention._forward_pre_hooks[key], attention._forward_pre_hooks_with_kwargs[key]
    for name in _BUFFERS:
        attention._buffers.pop(name, None)
    del attention.kv_cache_scheme, attention.round_kv_cache, attention._apply


@contextmanager
def observe_kv(attention: nn.Module, callback: Callable[[Tensor, Tensor], object]) -> Iterator[None]:
    """Call `callback(key, value)` with the new, unquantized states of each forward pass, cached or not."""

    def transform(_: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        callback(key, value)
        return key, value

    with attention.register_forward_pre_hook(_Intercept(attention, transform), with_kwargs=True):
        yield
