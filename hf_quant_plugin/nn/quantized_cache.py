"""KV cache quantization: keys and values are fake-quantized as they enter the cache, after the rotary embedding."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.nn.cache_argument import CACHE_ARGUMENTS, cache_parameter
from hf_quant_plugin.nn.packed import move_keeping_dtype

_Transform = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
_BUFFERS = ("k_scale", "v_scale", "k_zero_point", "v_zero_point")
#: The names under which attention modules and configs keep their number of key-value heads, and of all heads.
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_HEADS = ("num_attention_heads", "num_heads", "n_heads")


@cache
def _cache_argument(cls: type[nn.Module]) -> tuple[str, int] | None:
    """The name and position of the cache among the arguments of an attention class. Other classes give None."""
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    is_attention = any(word in cls.__name__ for word in ("Attention", "Attn", "MLA"))
    if code is None or "update" not in code.co_names or not is_attention:
        return None
    name = cache_parameter(cls.forward)
    if name is None:
        return None
    return name, list(inspect.signature(cls.forward).parameters)[1:].index(name)


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that write keys and values to a cache, by name."""
    return {name: module for name, module in model.named_modules() if _cache_argument(type(module))}  # type: ignore[arg-type]


def kv_heads(attention: nn.Module, config: PreTrainedConfig) -> int:
    """The number of heads that an attention module writes to the cache.

    `config` is the model's config, which is read if the module keeps none of its own.
    """
    if hasattr(attention, "kv_lora_rank"):
        raise _per_head_error(attention, "caches one latent vector for all heads")
    key_features = getattr(getattr(attention, "k_proj", None), "out_features", 0)
    head_dim = getattr(attention, "head_dim", 0)
    if key_features and head_dim:
        return key_features // head_dim
    holders = attention, getattr(attention, "config", None) or config.get_text_config()
    for holder, name in (*itertools.product(holders, _KV_HEADS), *itertools.product(holders, _HEADS)):
        if isinstance(count := getattr(holder, name, None), int):
            return count
    raise _per_head_error(attention, "does not state its number of heads")


def check_heads(attention: nn.Module, heads: int, *states: Tensor) -> None:
    """Refuse keys or values that are not `[batch, heads, tokens, head_dim]`, which scales per head need.

    Any other shape might broadcast against the scales, and give a wrong result without an error.
    """
    for state in states:
        if state.dim() != 4 or state.shape[1] != heads:
            raise _per_head_error(attention, f"has {heads} key-value heads, but caches states of {list(state.shape)}")


def _per_head_error(attention: nn.Module, reason: str) -> UnsupportedError:
    name = type(attention).__name__
    return UnsupportedError(f"{name} {reason}, so kv_cache_scheme cannot have strategy 'attn_head'; use 'tensor'.")


def check_scale_names(attention: nn.Module) -> None:
    """Refuse an attention module that uses the name of one of the cache's scales for an attribute of its own."""
    for name in _BUFFERS:
        if name in vars(attention):
            raise UnsupportedError(
                f"{type(attention).__name__} has a {name} of its own, and checkpoints store a scale of the key-value "
                "cache under that name, so its cache cannot be quantized. Drop kv_cache_scheme."
            )


class _TransformingCache:
    """A cache for one attention call, which transforms new keys and values and hands them to the real cache.

    The real cache may be None.
    """

    def __init__(self, real: Any, attention: nn.Module, transform: _Transform) -> None:
        self.real, self.attention, self.transform = real, attention, transform
        self.empty: DynamicCache | None = None

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Transform the new keys and values, and return them after those that the real cache holds."""
        key, value = self.transform(self.attention, key, value)
        return (key, value) if self.real is None else self.real.update(key, value, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        """The number of tokens in the real cache."""
        return 0 if self.real is None else self.real.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self.real is not None:
            return getattr(self.real, name)
        # Sparse attention and convolutions keep more than keys and values. To them, an empty cache is as good as none.
        if self.empty is None:
            self.empty = DynamicCache(config=getattr(self.attention, "config", None))
        return getattr(self.empty, name)


class _WrapCacheHook:
    """A forward pre-hook that gives an attention module a `_TransformingCache` in place of its cache.

    The hook holds no module, so it also works in a deep copy of the model.
    """

    def __init__(self, attention: nn.Module, transform: _Transform) -> None:
        argument = _cache_argument(type(attention))  # type: ignore[arg-type]
        if argument is None:
            raise UnsupportedError(f"{type(attention).__name__} has no key-value cache; drop kv_cache_scheme.")
        self.name, self.position = argument
        self.transform = transform

    def _wrap(self, real: Any, attention: nn.Module) -> Any:
        if real is None or not hasattr(real, "self_attention_cache"):
            return _TransformingCache(real, attention, self.transform)
        # Attention tests the class of an encoder-decoder cache, and then picks one half.
        pair = object.__new__(type(real))
        pair.__dict__.update(real.__dict__)
        pair.self_attention_cache = _TransformingCache(real.self_attention_cache, attention, self.transform)
        pair.cross_attention_cache = _TransformingCache(real.cross_attention_cache, attention, self.transform)
        return pair

    def __call__(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        at = self.position
        if at < len(args):
            return (*args[:at], self._wrap(args[at], attention), *args[at + 1 :]), kwargs
        name = self.name
        for alias in CACHE_ARGUMENTS:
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


def _quantize(attention: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Round keys and values to the module's `kv_cache_scheme`, unless rounding is turned off."""
    if not attention.round_kv_cache:
        return key, value
    args = cast(QuantArgs, attention.kv_cache_scheme)
    tensors = cast(Mapping[str, Tensor], attention._buffers)
    if args.strategy == "attn_head":
        check_heads(attention, len(tensors["k_scale"]), key, value)
    quantized_key = fake_quantize_activations(key, args, tensors, "k").to(key.dtype)
    return quantized_key, fake_quantize_activations(value, args, tensors, "v").to(value.dtype)


def kv_cache_scheme_of(module: nn.Module) -> QuantArgs | None:
    """The scheme that `quantize_kv_cache` has given this very module, or None."""
    return vars(module).get("kv_cache_scheme")


def set_kv_rounding(module: nn.Module, enabled: bool) -> None:
    """Turn the rounding of a module's keys and values on or off. A module without a scheme is left alone."""
    if kv_cache_scheme_of(module) is not None:
        vars(module)["round_kv_cache"] = enabled


def quantize_kv_cache(
    attention: nn.Module, args: QuantArgs, tensors: Mapping[str, Tensor], enabled: bool = True
) -> None:
    """Quantize the module's keys and values. `tensors` (`k_scale`, `v_scale`, any zero points) become buffers."""
    remove_kv_quantization(attention)
    check_scale_names(attention)
    hook = _WrapCacheHook(attention, _quantize)
    for name, tensor in tensors.items():
        attention.register_buffer(name, tensor)
    vars(attention).update(kv_cache_scheme=args, round_kv_cache=enabled, _apply=_ApplyKeepingScales(attention))
    attention.register_forward_pre_hook(hook, with_kwargs=True)


def remove_kv_quantization(attention: nn.Module) -> None:
    """Undo `quantize_kv_cache`, if it was called on this module."""
    if kv_cache_scheme_of(attention) is None:
        return
    for key, hook in list(attention._forward_pre_hooks.items()):
        if isinstance(hook, _WrapCacheHook) and hook.transform is _quantize:
            del attention._forward_pre_hooks[key], attention._forward_pre_hooks_with_kwargs[key]
    for name in _BUFFERS:
        attention._buffers.pop(name, None)
    del attention.kv_cache_scheme, attention.round_kv_cache, attention._apply


@contextmanager
def observe_kv(attention: nn.Module, callback: Callable[[Tensor, Tensor], object]) -> Iterator[None]:
    """A context in which `callback(key, value)` gets the new, unquantized keys and values of each forward pass.

    The pass does not need to use a cache.
    """

    def transform(_: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        callback(key, value)
        return key, value

    with attention.register_forward_pre_hook(_WrapCacheHook(attention, transform), with_kwargs=True):
        yield
