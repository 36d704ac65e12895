"""The scales of an FP8 key-value cache, under the names that vLLM's FP8 checkpoints and ModelOpt give them."""

import re
import warnings
from collections.abc import Callable

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.scheme import QuantArgs

FP8_CACHE = QuantArgs(num_bits=8, type="float")

_CACHE_SCALE = re.compile(r"(.+?)\.(?:([kv])_proj\.(?:output|[kv])_scale|(k|v|kv)_scale)")
_ATTENTION_SCALE = re.compile(r".+\.(?:q_proj\.output_scale|q_scale|prob_output_scale)")


def take_kv_scales(tensors: dict[str, Stored], is_own: Callable[[str], bool]) -> dict[str, dict[str, Stored]]:
    """Remove the cache's scales from `tensors`, and return each attention module's `k_scale` and `v_scale`.

    Scales of queries and of attention weights are removed too, with a warning, since those are not rounded here.
    """
    found: dict[str, dict[str, Stored]] = {}
    names = {}
    for key in list(tensors):
        if (match := _CACHE_SCALE.fullmatch(key)) and not is_own(key):
            attention = match[1]
            names[attention] = key
            scale = tensors.pop(key)
            # A `kv_scale` serves both the keys and the values.
            found.setdefault(attention, {}).update({f"{which}_scale": scale for which in match[2] or match[3]})
    for attention, scales in found.items():
        if len(scales) == 1:
            there, lacking = ("k_", "v_") if "k_scale" in scales else ("v_", "k_")
            name = attention + names[attention].removeprefix(attention).replace(there, lacking)
            raise checks.fault(name, f"is missing, and {names[attention]} needs it")
    if others := [key for key in tensors if _ATTENTION_SCALE.fullmatch(key) and not is_own(key)]:
        message = f"Queries and attention weights are not rounded, so scales such as {others[0]} are left out."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    for key in others:
        del tensors[key]
    return found
