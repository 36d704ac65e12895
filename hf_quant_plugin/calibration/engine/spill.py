"""Keeps the activations of paused batches within a budget, by moving them into mapped files."""

import ctypes
import dataclasses
import functools
import inspect
import itertools
import mmap
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from greenlet import greenlet, settrace
from torch import Tensor, UntypedStorage

#: A smaller storage is not worth a file.
_SMALLEST = 32 << 10


class Spill:
    """A moved tensor stays the same Python object with the same values, strides and aliases.

    Reading it maps its pages in again; `park` the task once more to drop them. A GPU tensor is on the CPU while its
    task is parked, and goes back when the task resumes. With no budget, nothing moves.
    """

    def __init__(self, budget_bytes: int | None = None, folder: Path | None = None) -> None:
        self._budget, self._parent = budget_bytes, folder
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self._resident: dict[greenlet, int] = {}
        self._total = 0
        #: What each parked task must get back on a device.
        self._away: dict[greenlet, list[Tensor]] = {}
        self._homes: weakref.WeakKeyDictionary[UntypedStorage, torch.device] = weakref.WeakKeyDictionary()
        self._tracers: list[Any] = []
        #: How much went into files, over the whole run.
        self.written_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tracers:
            settrace(self._tracers.pop())
        self._away.clear()
        self._resident.clear()
        self._total = 0
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def park(self, task: greenlet, extra: Sequence[Tensor] = ()) -> None:
        """`task` has paused. `extra` are tensors of its batch that its frames may not hold."""
        if self._budget is None:
            return
        self.release(task)
        found = _reachable([*extra, *_locals(task)])
        held = 0
        for group in _by_storage(found):
            storage = group[0].untyped_storage()
            if self._is_filed(storage):
                _drop_pages(storage)
            elif storage.nbytes() >= _SMALLEST and _are_all_users(group):
                # Batches take turns, so keeping the first that fit moves the least.
                if self._total + held + storage.nbytes() <= self._budget:
                    held += storage.nbytes()
                else:
                    _rebind(group, self._file(storage))
        self._resident[task] = held
        self._total += held
        if away := [tensor for tensor in found if self._homes and tensor.untyped_storage() in self._homes]:
            self._away[task] = away
            if not self._tracers:
                self._tracers.append(settrace(self._on_switch))

    def release(self, task: greenlet) -> None:
        """`task` has ended. Its files go when its tensors do."""
        self._total -= self._resident.pop(task, 0)
        self._away.pop(task, None)

    def _is_filed(self, storage: UntypedStorage) -> bool:
        return storage.device.type == "cpu" and Path(storage.filename or "").parent == self._folder

    def _file(self, storage: UntypedStorage) -> UntypedStorage:
        if self._folder is None:
            if self._parent is not None:
                self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="activations-", dir=self._parent))
        path = self._folder / str(next(self._numbers))
        host = storage.cpu()
        # Writing through the mapping would turn a full disk into SIGBUS.
        path.write_bytes((ctypes.c_char * host.nbytes()).from_address(host.data_ptr()))
        filed: Any = UntypedStorage.from_file(str(path), True, host.nbytes())
        if sys.platform != "win32":
            path.unlink()
        if _needs_return(storage):
            self._homes[filed] = storage.device
        self.written_bytes += host.nbytes()
        return filed

    def _on_switch(self, event: str, tasks: tuple[greenlet, greenlet]) -> None:
        for group in _by_storage(self._away.pop(tasks[1], [])):
            filed = group[0].untyped_storage()
            if filed in self._homes:
                _rebind(group, UntypedStorage(filed.nbytes(), device=self._homes[filed]).copy_(filed))
        if self._tracers[0] is not None:
            self._tracers[0](event, tasks)


def _needs_return(storage: UntypedStorage) -> bool:
    return storage.device.type != "cpu"


def _locals(task: greenlet) -> Iterator[object]:
    frame = task.gr_frame
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            names = frame.f_locals
            yield from list(names.values())
            # Before Python 3.13 this is a copy that the frame keeps, and it would keep replaced tensors alive.
            # A third owner is the function itself, through `locals()`.
            if type(names) is dict and sys.getrefcount(names) <= 3:
                names.clear()
        frame = frame.f_back


def _reachable(pending: list[Any]) -> list[Tensor]:
    """The plain tensors in nested containers, and those that they are views of. Modules are not entered."""
    seen: set[int] = set()
    found = []
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is Tensor:
            if item.layout == torch.strided and not (item.requires_grad or item.is_meta or item.is_nested):
                found.append(item)
                pending.append(item._base)
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple):
            pending.extend(item)
        elif _is_record(item):
            pending.extend(getattr(item, "__dict__", {}).values())
    return found


def _is_record(item: object) -> bool:
    """Caches, and the dataclasses that model code passes around."""
    kind = type(item)
    if kind.__module__.startswith("transformers."):
        return (
            "Cache" in kind.__name__
            or kind.__module__ == "transformers.cache_utils"
            or (dataclasses.is_dataclass(kind) and not kind.__name__.endswith("Config"))
        )
    return False


def _by_storage(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    return list(groups.values())


def _are_all_users(group: list[Tensor]) -> bool:
    """If some other tensor shared the storage, moving would free nothing and would part the two."""
    storage = group[0].untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) == len(group) + 1)  # one more for `storage` itself


def _rebind(group: list[Tensor], storage: UntypedStorage) -> None:
    for tensor in group:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=storage.device)
            moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            moved = moved.conj() if tensor.is_conj() else moved
            tensor.data = moved._neg_view() if tensor.is_neg() else moved


def _drop_pages(storage: UntypedStorage) -> None:
    """Take a shared file mapping out of the resident set. Its contents stay in the file."""
    if hasattr(mmap, "MADV_DONTNEED"):
        _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
