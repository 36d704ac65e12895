"""Remembering what a plan for the C code was made from, so that a later call can tell whether it still holds.

A snapshot keeps every object and all the memory that it has seen alive. So an object that is still the same one has not
been replaced, and the C code never reads memory that a replaced tensor has given back.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from operator import getitem, is_
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels.native import PLAIN_TYPES
from hf_quant_plugin.nn.subclasses import original_class

#: The tables in which a module keeps its children and its tensors.
_MEMBERS = ("_modules", "_parameters", "_buffers")
#: The attributes of every module that a forward call without gradients does not depend on.
_UNREAD = frozenset(vars(nn.Module())) - {"training", *_MEMBERS, "_forward_hooks", "_forward_pre_hooks"}
#: A mapping or a list, and one of its keys.
_Entry = tuple[Any, Any]


def are_same(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def _nested(table: Any) -> Iterator[Any]:
    """A dict or a list, and all the plain dicts and lists inside it."""
    yield table
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if type(value) in (dict, list) and key not in _UNREAD and key not in _MEMBERS:
            yield from _nested(value)


class Snapshot:
    """The contents of some dicts and lists, some single entries, the classes of modules, and the places of tensors."""

    def __init__(
        self,
        tables: Iterable[Any],
        entries: Iterable[_Entry] = (),
        modules: Iterable[nn.Module] = (),
        tensors: Iterable[Any] = (),
    ) -> None:
        self._tables, self._modules = [*tables], [*modules]
        entries = [*entries]
        for table in self._tables:
            keys = table if isinstance(table, dict) else range(len(table))
            entries += [(table, key) for key in keys if key not in _UNREAD]
        self._holders, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._values = [*map(getitem, self._holders, self._keys)]
        self._tensors = [tensor for tensor in tensors if type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided]
        self._parameters = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        self._memory = [tensor.detach() for tensor in self._tensors]
        self._outline = self._read_outline()

    def _read_outline(self) -> list[Any]:
        # Assigning a slice or a transpose to `weight.data` may keep the address.
        parameters = self._parameters
        places = [*map(Tensor.data_ptr, self._tensors), *map(Tensor.size, parameters), *map(Tensor.stride, parameters)]
        return [*map(len, self._tables), *map(type, self._modules), *places]

    def holds(self) -> bool:
        """Whether nothing has been added, removed, replaced or moved since the snapshot was taken."""
        try:
            is_same = all(map(is_, map(getitem, self._holders, self._keys), self._values))
        except LookupError:
            return False
        return is_same and self._read_outline() == self._outline


def of_modules(modules: Iterable[nn.Module], owner: nn.Module | None = None) -> Snapshot:
    """A snapshot of the attributes, children and tensors of some modules. Their hooks are left to hooks.py.

    Of `owner`, it takes only the tensors. So that module can keep the snapshot without a cycle.
    """
    modules = [*modules]
    everyone = modules if owner is None else [owner, *modules]
    attributes = [table for module in modules for table in (*_nested(vars(module)), module._modules)]
    members = [table for module in everyone for table in (module._parameters, module._buffers)]
    tensors = (tensor for table in members for name, tensor in table.items() if name != "weight_shape")
    return Snapshot([*attributes, *members], (), modules, tensors)


def _functions(table: Mapping[str, Any]) -> list[_Entry]:
    """The entries of a class or a file that can be called. Python adds others to them as it runs."""
    return [(table, name) for name, value in table.items() if callable(value)]


_shared: WeakValueDictionary[Any, Snapshot] = WeakValueDictionary()


def of_code(modules: Iterable[nn.Module]) -> Snapshot:
    """A snapshot of the classes and configs of some modules, of their model's file, and of `torch.nn.functional`.

    The blocks of a model get one snapshot between them.
    """
    modules = [*modules]
    classes = frozenset(map(original_class, modules))
    configs = [vars(config) for module in modules if hasattr(config := vars(module).get("config"), "__dict__")]
    key = classes, frozenset(map(id, configs))
    if (snapshot := _shared.get(key)) is None or not snapshot.holds():
        bases = {base for cls in classes for base in cls.__mro__ if issubclass(base, nn.Module)} - {nn.Module}
        files = (getattr(inspect.unwrap(cls.forward), "__globals__", {}) for cls in classes)
        own = {name: file for file in files if (name := file.get("__name__", "")).startswith("transformers.models.")}
        entries = [
            entry for table in (*map(vars, bases), *own.values(), vars(nn.functional)) for entry in _functions(table)
        ]
        # A class that inherits its `forward` may be given one.
        entries += [(_Attributes(cls), "forward") for cls in classes if "forward" not in vars(cls)]
        settings = {id(table): table for config in configs for table in _nested(config)}
        snapshot = _shared[key] = Snapshot(settings.values(), entries)
    return snapshot


class _Attributes:
    """An object's attributes as a mapping."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)
