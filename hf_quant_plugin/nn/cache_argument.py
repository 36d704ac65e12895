"""The names of the argument by which models, blocks and attention modules take the key-value cache."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

#: The names under which a whole model or a decoder block takes the cache.
MODEL_CACHE_ARGUMENTS = ("cache", "past_key_values")
#: The name that GPT-2 began with. compressed-tensors does not know it.
OLDEST_CACHE_ARGUMENT = "layer_past"
#: All names, in order of preference. Some attention modules, and remote code, still use the last two.
CACHE_ARGUMENTS = (*MODEL_CACHE_ARGUMENTS, "past_key_value", OLDEST_CACHE_ARGUMENT)


def cache_parameter(forward: Callable[..., object]) -> str | None:
    """The name of the parameter by which a `forward` method takes the cache, or None if it declares none."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)


def cache_keyword(forward: Callable[..., object]) -> str:
    """The keyword with which to pass a cache to the `forward` method of a model or a decoder block."""
    return "cache" if cache_parameter(forward) == "cache" else "past_key_values"


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """The cache among the keyword arguments of a call of a model or a decoder block, or None if there is none."""
    for name in MODEL_CACHE_ARGUMENTS:
        cache = arguments.get(name)
        if cache is not None:
            return cache
    return None
