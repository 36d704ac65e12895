"""Offloading the activations of paused batches to memory-mapped files, to keep within a memory budget."""

import ctypes
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from hf_quant_plugin.utils.memory import drop_pages, trim_heap

#: A smaller storage is not worth a file.
_SMALLEST = 32 << 10
#: The heap's free pages are released whenever this many more bytes have been written.
_TRIM_EVERY = 64 << 20


class Activations(TorchFunctionMode):
    """A record of the large tensors that one batch has computed, so that a `Spill` can offload them.

    It is a torch function mode, to be entered whenever that batch runs. It holds weak references only.
    """

    def __init__(self, spill: "Spill") -> None:
        super().__init__()
        self._spill = spill
        #: For each storage, the tensors that are known to use it, by id.
        self.storages: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[int, Tensor]] = WeakKeyDictionary()
        #: The share of the memory budget that these tensors take.
        self.resident_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if self._spill.away:
            # A model may cache a tensor of one batch, and use it for the next.
            for _, storage in _large_tensors([*args, *kwargs.values()]):
                self._spill.restore(storage, shared=True)
        result = func(*args, **kwargs)
        for tensor, storage in _large_tensors([result]):
            if storage not in self.storages:
                if any(storage is given for _, given in _large_tensors([*args, *kwargs.values()])):
                    continue  # the result is a view of a weight, a buffer or an input
                self.storages[storage] = WeakValueDictionary()
            self.storages[storage][id(tensor)] = tensor
        return result

    def move(self, storage: UntypedStorage, copy: UntypedStorage) -> None:
        """Point the tensors that use `storage` at `copy`."""
        known = self.storages[copy] = self.storages.pop(storage)
        for tensor, used in list(_large_tensors([(tensor, tensor._base) for tensor in known.values()])):
            if used is storage:
                known[id(tensor)] = tensor
                with torch.inference_mode(tensor.is_inference()):
                    moved = torch.empty(0, dtype=tensor.dtype, device=copy.device)
                    moved.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
                    tensor.data = moved.conj() if tensor.is_conj() else moved


class Spill:
    """A memory budget for activations, past which they are offloaded to files. A budget of None is unlimited.

    An offloaded tensor is the same object with the same values, strides and aliases, backed by a file in `folder` or in
    the temporary directory. So it is always safe to read. A GPU tensor is on the CPU until its batch resumes.
    """

    def __init__(self, budget_bytes: int | None = None, folder: Path | None = None) -> None:
        #: The bytes of the budget that are still free.
        self._room = math.inf if budget_bytes is None else budget_bytes
        self._folder = folder
        self._directory: TemporaryDirectory[str] | None = None
        self._mapped: WeakSet[UntypedStorage] = WeakSet()
        #: The files that are not deleted yet, each with its storage.
        self._lingering: dict[Path, ref[UntypedStorage]] = {}
        #: For each offloaded storage that must go back to a device: that device, and its batch's activations.
        self.away: WeakKeyDictionary[UntypedStorage, tuple[torch.device, Activations]] = WeakKeyDictionary()
        #: The bytes written to files so far.
        self.written_bytes = 0
        self._trimmed_at = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._directory is not None:
            self._directory.cleanup()

    def offload(self, activations: Activations) -> None:
        """Move those of a batch's tensors that do not fit the budget to files.

        Call this when the batch has paused, and again after its tensors were read, since that maps their pages in.
        """
        self._release(activations)
        for reference in activations.storages.keyrefs():
            if (storage := reference()) is None:
                continue
            if storage in self._mapped:
                drop_pages(storage)
            elif storage.nbytes() <= self._room:  # batches take turns, so keeping the first that fit moves the least
                self._room -= storage.nbytes()
                activations.resident_bytes += storage.nbytes()
            else:
                device = storage.device
                mapped = self._write(storage.cpu())
                activations.move(storage, mapped)
                del storage
                if (in_use := reference()) is not None:
                    # The storage has an alias that the batch did not make. Moving it would free nothing, and would part
                    # the two.
                    activations.move(mapped, in_use)
                    del activations.storages[in_use]
                elif _must_return(device):
                    self.away[mapped] = device, activations
        if self.written_bytes >= self._trimmed_at + _TRIM_EVERY:
            self._trimmed_at = self.written_bytes
            trim_heap()

    def reload(self, activations: Activations) -> None:
        """Return a batch's tensors to their device, when the batch is about to resume or has been abandoned."""
        self._release(activations)
        if self.away:
            for storage in list(activations.storages):
                self.restore(storage)

    def _release(self, activations: Activations) -> None:
        """Give a batch's share of the budget back."""
        self._room += activations.resident_bytes
        activations.resident_bytes = 0

    def restore(self, storage: UntypedStorage, shared: bool = False) -> None:
        """Move a storage back to its device, if it has left one.

        A storage that is `shared` between batches is never offloaded again.
        """
        if storage in self.away:
            device, activations = self.away.pop(storage)
            activations.move(storage, copy := UntypedStorage(storage.nbytes(), device=device).copy_(storage))
            if shared:
                del activations.storages[copy]

    def _delete_unmapped(self) -> None:
        """Delete the files that could not be deleted while they were mapped, and whose storages have gone since."""
        for path in [path for path, storage in self._lingering.items() if storage() is None]:
            with suppress(PermissionError):
                path.unlink()
                del self._lingering[path]

    def _write(self, storage: UntypedStorage) -> UntypedStorage:
        """Write a CPU storage to a new file, and return that file as a memory-mapped storage."""
        if self._directory is None:
            if self._folder is not None:
                self._folder.mkdir(parents=True, exist_ok=True)
            self._directory = TemporaryDirectory("", "activations-", self._folder, ignore_cleanup_errors=True)
        self._delete_unmapped()
        path = Path(self._directory.name, str(self.written_bytes))
        try:
            # Writing through the mapping would turn a full disk into SIGBUS.
            path.write_bytes((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        except OSError as error:
            error.add_note(f"Activations go to {path.parent}. Make room, or raise --memory-budget (memory_budget).")
            raise
        mapped: Any = UntypedStorage.from_file(str(path), True, storage.nbytes())
        try:
            path.unlink()
        except PermissionError:  # Windows deletes no file that is mapped.
            self._lingering[path] = ref(mapped)
        self._mapped.add(mapped)
        self.written_bytes += storage.nbytes()
        return mapped


def _must_return(device: torch.device) -> bool:
    """Whether an offloaded tensor must be copied back to `device` before use. A CPU computes on the file itself."""
    return device.type != "cpu"


def _large_tensors(values: Iterable[Any]) -> Iterator[tuple[Tensor, UntypedStorage]]:
    """The tensors in nested lists and tuples that can be offloaded and are worth it, each with its storage."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _large_tensors(value)
        elif type(value) in (Tensor, torch.nn.Parameter):
            try:
                storage = value.untyped_storage()
            except NotImplementedError:  # sparse, or inside vmap
                continue
            if storage.nbytes() >= _SMALLEST and not (value.is_meta or value.is_nested or value.is_neg()):
                yield value, storage
