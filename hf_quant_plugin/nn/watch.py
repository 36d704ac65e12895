"""Detecting that modules have changed or have gained hooks, cheaply enough to ask for every token."""

import inspect
from array import array
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels import native
from hf_quant_plugin.nn.subclasses import original_class

#: The attribute in which a fused block keeps its state, and with it the `Watch` of the block.
SLOT = "_fused_block"
_forward = attrgetter("forward")
_address = Tensor.data_ptr


def _fingerprint_of(module: nn.Module) -> int:
    """A hash that changes when any attribute of the module is added, removed or replaced."""
    return native.extension.fingerprint((module.__dict__,), b"")


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in native.PLAIN_TYPES and tensor.layout == torch.strided


def _is_idle(hook: Any) -> bool:
    """Whether a hook is one by which transformers collects outputs, and that output is not wanted in this call.

    transformers leaves its hooks for attentions and router logits in place after the call that asked for them.
    """
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    collector = hook.__globals__.get("_active_collector")
    names = hook.__code__.co_freevars
    if collector is None or "key" not in names:
        return False
    return hook.__closure__[names.index("key")].cell_contents not in (collector.get() or ())


class Watch:
    """A snapshot of some modules, which can tell whether they have changed since it was taken.

    It sees any attribute, child or tensor being replaced, and classes and configs being patched. `root` is watched like
    `modules`, but its own hooks do not count. The watch keeps no reference to `root`, so `root` can hold it in SLOT
    without a cycle.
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
            # The globals of the model's file hold helpers such as `apply_rotary_pos_emb`.
            tables.append(getattr(inspect.unwrap(original_class(root).forward), "__globals__", {}))
            self._root = _fingerprint_of(root), [value for name, value in vars(root).items() if name != SLOT]
        unique = [*{id(table): table for table in tables}.values()]
        self._watched = (*unique, *children)
        own = (item for module in everyone for item in (*module._parameters.items(), *module._buffers.items()))
        self._tensors: list[Any] = [t for name, t in own if _has_memory(t) and name != "weight_shape"]
        self._addresses = [*map(_address, self._tensors)]
        # Assigning a slice or a transpose to `weight.data` may keep the address.
        self._parameters = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        self._parameter_layouts = self._shapes_and_strides()
        # While the old objects and their memory are alive, no new one can have the same address.
        self._kept = [[*table.items()] for table in unique], [tensor.detach() for tensor in self._tensors]
        self._hooks = [hooks for module in children for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        # These are the addresses that `is_current` reads. The C code prefetches them all at once.
        lines = [*map(id, (*self._watched, *self._hooks, *self._tensors))]
        lines += [tensor._cdata + offset for tensor in self._tensors for offset in (0, 64, 128, 192)]
        lines += [tensor.untyped_storage()._cdata + offset for tensor in self._tensors for offset in (0, 64)]
        self._lines = array("Q", lines).tobytes()
        self._fingerprint = native.extension.fingerprint(self._watched, b"")

    def _shapes_and_strides(self) -> list[Any]:
        return [*map(Tensor.size, self._parameters), *map(Tensor.stride, self._parameters)]

    def is_current(self, root: nn.Module | None = None) -> bool:
        """Whether the modules are as they were. `root` must be the module that the watch was made with, if any."""
        return (
            native.extension.fingerprint(self._watched, self._lines) == self._fingerprint
            and [*map(_address, self._tensors)] == self._addresses
            and self._shapes_and_strides() == self._parameter_layouts
            and [*map(_forward, self._classes)] == self._forwards
            and (root is None or _fingerprint_of(root) == self._root[0])
        )

    def has_hooks(self) -> bool:
        """Whether any of the modules has a forward hook or pre-hook that would do something in this call."""
        return any(self._hooks) and not all(_is_idle(hook) for hooks in self._hooks for hook in hooks.values())
