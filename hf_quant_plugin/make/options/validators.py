"""The checks of single options. Each takes the option and a value, and returns the value as the code uses it.

Only the checks of a device and a dtype import torch, and only when they are called.
"""

from collections.abc import Callable, Collection
from os import PathLike
from typing import TYPE_CHECKING, Any

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.options.declaration import Option
from hf_quant_plugin.utils.sizes import size_in_bytes
from hf_quant_plugin.utils.wording import CURLY_QUOTES

if TYPE_CHECKING:
    import torch

DTYPE_NAMES = ("auto", "float32", "bfloat16", "float16")


def whole_number(least: int) -> Callable[[Option, Any], int]:
    """A check for an integer of at least `least` that fits in 64 bits."""

    def check(option: Option, value: Any) -> int:
        if not isinstance(value, int) or not least <= value < 2**63:
            raise HfQuantError(f"{option.label} must be a whole number of at least {least}, not {value!r}.")
        return value

    return check


def byte_count(least: int) -> Callable[[Option, Any], int]:
    """A check that turns a size such as "500MB" into a number of bytes, which must be at least `least`."""
    return lambda option, value: size_in_bytes(value, option.label, least)


def one_of(choices: Collection[int | str]) -> Callable[[Option, Any], int | str]:
    """A check for one of these numbers or lower-case names. A name may be given in any letter case."""

    def check(option: Option, value: Any) -> int | str:
        if isinstance(value, str):
            value = value.lower()
        if type(value) not in (int, str) or value not in choices:
            raise HfQuantError(f"{option.label} is {value!r:.60}; use one of {', '.join(map(str, choices))}.")
        return value

    return check


def true_or_false(option: Option, value: Any) -> bool:
    """Check that the value is a bool."""
    if not isinstance(value, bool):
        raise HfQuantError(f"{option.label} is {value!r:.60}; pass True or False.")
    return value


def group_size(option: Option, value: Any) -> int:
    """Check that the value is a number of weights per scale, or -1."""
    if not isinstance(value, int) or (value < 1 and value != -1):
        raise HfQuantError(f"{option.label} must be a positive whole number, or -1 for per channel, not {value!r}.")
    return value


def mean_bits(option: Option, value: Any) -> float:
    """Check that the value can be the mean number of bits per parameter."""
    if type(value) not in (int, float) or not 0 < value <= 64:
        raise HfQuantError(f"{option.label} is the mean bits per parameter, such as 4.5, not {value!r}.")
    return value


def layer_patterns(option: Option, value: Any) -> tuple[str, ...] | None:
    """The names or patterns of layers as a tuple, or None if there are none."""
    patterns = [value] if isinstance(value, str) else value
    if not patterns:
        return None
    if not isinstance(patterns, list | tuple) or not all(isinstance(entry, str) and entry for entry in patterns):
        raise HfQuantError(f"{option.label} takes names or patterns of layers, not {value!r:.60}.")
    for pattern in patterns:
        if pattern.startswith(CURLY_QUOTES):
            raise HfQuantError(f"{option.label} has {pattern:.80} in curly quotes. Replace them by straight ones.")
    return tuple(patterns)


def names(option: Option, value: Any) -> tuple[str, ...]:
    """The names in a list, or in a text that separates them by commas, as a tuple."""
    given = value.split(",") if isinstance(value, str) else value
    is_list = isinstance(given, list | tuple) and all(isinstance(name, str | PathLike) for name in given)
    found = tuple(str(name).strip() for name in given) if is_list else ()
    if not found or not all(found) or len(set(found)) < len(found):
        raise HfQuantError(f"{option.label} takes one or more names, each once, not {value!r:.60}.")
    return found


def float_dtype(option: Option, value: Any) -> "torch.dtype | None":
    """The torch dtype that the value is or names, or None for "auto"."""
    import torch

    if isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    name = str(one_of(DTYPE_NAMES)(option, value))
    return None if name == "auto" else getattr(torch, name)


def usable_device(option: Option, value: Any) -> "str | torch.device":
    """Check that a tensor can be made on this device, unless it is "auto"."""
    if value == "auto":
        return value

    import torch

    from hf_quant_plugin.utils.ranks import own_device

    try:
        torch.zeros(1, device=own_device(value)).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0][:120]
        remedy = f"Set {option.label} to auto or cpu."
        raise HfQuantError(f"The device {value!r} cannot be used ({cause}). {remedy}") from None
    return value
