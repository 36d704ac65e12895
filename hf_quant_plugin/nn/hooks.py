"""Finding the forward hooks that would miss a call if the C code ran in place of their modules."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from hf_quant_plugin.nn.cache_buffer import is_own_hook


def _is_idle(hook: Any) -> bool:
    """Whether a hook is one by which transformers collects outputs, and that output is not wanted in this call.

    transformers leaves these hooks in place after the call that asked for them.
    """
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    collector = hook.__globals__.get("_active_collector")
    names = hook.__code__.co_freevars
    if collector is None or "key" not in names:
        return False
    return hook.__closure__[names.index("key")].cell_contents not in (collector.get() or ())


def hook_tables(modules: Iterable[nn.Module]) -> list[Mapping[int, Any]]:
    """The tables in which these modules keep their forward hooks and pre-hooks, now and later."""
    return [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]


def has_hooks(tables: list[Mapping[int, Any]]) -> bool:
    """Whether any of these tables has a hook that would do something of its own in this call."""
    used = [*filter(None, tables)]
    return bool(used) and not all(_is_idle(hook) or is_own_hook(hook) for table in used for hook in table.values())
