"""Noticing, cheaply enough to ask for every token, that modules have changed or have gained hooks."""

import inspect
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.subclasses import original_class

_forward, _address = attrgetter("forward"), Tensor.data_ptr


def _is_idle(hook: Any) -> bool:
    """transformers leaves its hooks for attentions and router logits in place for good, also when none are wanted."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    collector, names = hook.__globals__.get("_active_collector"), hook.__code__.co_freevars
    if collector is None or "key" not in names:
        return False
    return hook.__closure__[names.index("key")].cell_contents not in (collector.get() or ())


class Watch:
    """Sees any attribute, child or tensor of `modules` being replaced, and their classes and configs being patched.

    `root` is watched as they are, but is not kept alive, and its own hooks do not count.
    """

    def __init__(self, modules: Iterable[nn.Module], root: nn.Module | None = None) -> None:
        children = [*modules]
        everyone = children if root is None else [root, *children]
        self._classes = [*{original_class(module) for module in everyone}]
        self._forwards = [*map(_forward, self._classes)]
        tables = [table for m in everyone for table in (vars(m), m._modules, m._parameters, m._buffers)]
        tables += [vars(module.config) for module in everyone if hasattr(vars(module).get("config"), "__dict__")]
        if root is not None:
            # The model's file, which holds helpers such as the rotation.
            tables.append(inspect.unwrap(original_class(root).forward).__globals__)
        unique = [*{id(table): table for table in tables}.values()]
        self._watched = (*unique, *children)
        self._identities = native.extension.identities(self._watched)
        own = (tensor for module in everyone for tensor in (*module._parameters.values(), *module._buffers.values()))
        self._tensors: list[Any] = [tensor for tensor in own if type(tensor) in native.PLAIN_TYPES]
        self._addresses = [*map(_address, self._tensors)]
        # While the old objects and their memory are alive, no new one can have the same address.
        self._kept = [[*table.items()] for table in unique], [tensor.detach() for tensor in self._tensors]
        self._hooks = [hooks for module in children for hooks in (module._forward_hooks, module._forward_pre_hooks)]

    def is_current(self) -> bool:
        return (
            native.extension.identities(self._watched) == self._identities
            and [*map(_address, self._tensors)] == self._addresses
            and [*map(_forward, self._classes)] == self._forwards
        )

    def has_hooks(self) -> bool:
        return any(self._hooks) and not all(_is_idle(hook) for hooks in self._hooks for hook in hooks.values())
