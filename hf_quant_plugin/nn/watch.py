"""Noticing, cheaply enough to ask for every token, that modules have changed or have gained hooks."""

import inspect
from array import array
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.subclasses import original_class

SLOT = "_fused_block"
_forward, _address = attrgetter("forward"), Tensor.data_ptr


def _fingerprint_of(module: nn.Module) -> int:
    return native.extension.fingerprint((module.__dict__,), b"")


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in native.PLAIN_TYPES and tensor.layout == torch.strided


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

    `root` is watched as they are, but its own hooks do not count. It may hold this in SLOT, which makes no cycle.
    """

    def __init__(self, modules: Iterable[nn.Module], root: nn.Module | None = None) -> None:
        children = [*modules]
        everyone = children if root is None else [root, *children]
        self._classes = [*{original_class(module) for module in everyone}]
        self._forwards = [*map(_forward, self._classes)]
        tables = [table for module in everyone for table in (module._modules, module._parameters, module._buffers)]
        tables += map(vars, children)
        tables += [vars(module.config) for module in everyone if hasattr(vars(module).get("config"), "__dict__")]
        if root is not None:
            # The model's file, which holds helpers such as the rotation.
            tables.append(getattr(inspect.unwrap(original_class(root).forward), "__globals__", {}))
            self._root = _fingerprint_of(root), [value for name, value in vars(root).items() if name != SLOT]
        unique = [*{id(table): table for table in tables}.values()]
        self._watched = (*unique, *children)
        own = (item for module in everyone for item in (*module._parameters.items(), *module._buffers.items()))
        self._tensors: list[Any] = [t for name, t in own if _has_memory(t) and name != "weight_shape"]
        self._addresses = [*map(_address, self._tensors)]
        # Assigning a slice or a transpose to `weight.data` may keep the address.
        self._parameters = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        self._forms = self._present_forms()
        # While the old objects and their memory are alive, no new one can have the same address.
        self._kept = [[*table.items()] for table in unique], [tensor.detach() for tensor in self._tensors]
        self._hooks = [hooks for module in children for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        # What the checks read, so that it is fetched from memory all at once.
        lines = [*map(id, (*self._watched, *self._hooks, *self._tensors))]
        lines += [tensor._cdata + offset for tensor in self._tensors for offset in (0, 64, 128, 192)]
        lines += [tensor.untyped_storage()._cdata + offset for tensor in self._tensors for offset in (0, 64)]
        self._lines = array("Q", lines).tobytes()
        self._fingerprint = native.extension.fingerprint(self._watched, b"")

    def _present_forms(self) -> list[Any]:
        return [*map(Tensor.size, self._parameters), *map(Tensor.stride, self._parameters)]

    def is_current(self, root: nn.Module | None = None) -> bool:
        return (
            native.extension.fingerprint(self._watched, self._lines) == self._fingerprint
            and [*map(_address, self._tensors)] == self._addresses
            and self._present_forms() == self._forms
            and [*map(_forward, self._classes)] == self._forwards
            and (root is None or _fingerprint_of(root) == self._root[0])
        )

    def has_hooks(self) -> bool:
        return any(self._hooks) and not all(_is_idle(hook) for hooks in self._hooks for hook in hooks.values())
