"""Remembering what a plan for the C code was made from, so that a later call can tell whether it still holds.

A snapshot keeps every object and all the memory that it has seen alive. So an object that is still the same one has not
been replaced, and the C code never reads memory that a replaced tensor has given back.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from hf_quant_plugin.kernels.native import PLAIN_TYPES
from hf_quant_plugin.nn.subclasses import original_class

#: The attributes that every module has. The hooks among them are left to hooks.py.
_STANDARD = frozenset(vars(nn.Module()))


def are_same(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def _with_nested(table: Mapping[str, Any]) -> Iterator[Iterable[Any]]:
    """Live views of the values of a table of attributes, and of those of the plain dicts and lists inside it."""
    yield table.values()
    for name, value in table.items():
        if type(value) is list:
            yield value
        elif type(value) is dict and name not in _STANDARD:
            yield from _with_nested(value)


class Snapshot:
    """The objects that some live views show, the classes of some modules, and the places of some tensors."""

    def __init__(
        self, views: Iterable[Iterable[Any]], modules: Iterable[nn.Module] = (), tensors: Iterable[Any] = ()
    ) -> None:
        self._views, self._modules = [*views], [*modules]
        self._tensors = [tensor for tensor in tensors if type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided]
        self._objects, self._places = self._read_objects(), self._read_places()
        self._memory = [tensor.detach() for tensor in self._tensors]

    def _read_objects(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(type, self._modules)]

    def _read_places(self) -> list[Any]:
        # Assigning a slice or a transpose to `weight.data` may keep the address.
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.size, tensors), *map(Tensor.stride, tensors)]

    def holds(self) -> bool:
        """Whether nothing has been added, removed, replaced or moved since the snapshot was taken."""
        return are_same(self._read_objects(), self._objects) and self._read_places() == self._places


def of_modules(modules: Iterable[nn.Module], owner: nn.Module | None = None) -> Snapshot:
    """A snapshot of the attributes, children and tensors of some modules.

    Of `owner`, it takes only the tensors. So that module can keep the snapshot without a cycle.
    """
    modules = [*modules]
    everyone = modules if owner is None else [owner, *modules]
    views = [view for module in modules for view in _with_nested(vars(module))]
    views += [module._modules.values() for module in modules]
    tables = [table for module in everyone for table in (module._parameters, module._buffers)]
    tensors = (tensor for table in tables for name, tensor in table.items() if name != "weight_shape")
    return Snapshot([*views, *(table.values() for table in tables)], modules, tensors)


_shared: WeakValueDictionary[Any, Snapshot] = WeakValueDictionary()


def of_code(modules: Iterable[nn.Module]) -> Snapshot:
    """A snapshot of the classes and configs of some modules, of their model's file, and of `torch.nn.functional`.

    The blocks of a model get one snapshot between them.
    """
    modules = [*modules]
    classes = frozenset(map(original_class, modules))
    configs = {id(config): config for module in modules if hasattr(config := vars(module).get("config"), "__dict__")}
    key = classes, frozenset(configs)
    if (snapshot := _shared.get(key)) is None or not snapshot.holds():
        bases = {base for cls in classes for base in cls.__mro__ if issubclass(base, nn.Module)} - {nn.Module}
        files = [getattr(inspect.unwrap(cls.forward), "__globals__", {}) for cls in classes]
        own_files = {
            name: file for file in files if (name := file.get("__name__", "")).startswith("transformers.models.")
        }
        views: list[Iterable[Any]] = [_Functions(vars(base)) for base in bases]
        views += [_Functions(file) for file in (*own_files.values(), vars(nn.functional))]
        views += [view for config in configs.values() for view in _with_nested(vars(config))]
        snapshot = _shared[key] = Snapshot([*views, [*configs.values()]])
    return snapshot


class _Functions:
    """A live view of the functions that a class or a file has now. Python adds other entries to them as it runs."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table
        self._names = [*dict.fromkeys(["forward", *(name for name, value in table.items() if callable(value))])]

    def __iter__(self) -> Iterator[Any]:
        return map(self._table.get, self._names)
