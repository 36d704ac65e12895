"""Opening a checkpoint's weight files: names, shapes and dtypes are read at once, and values on request."""

import os
import pickle
import threading
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_quant_plugin.errors import CheckpointError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint whose shape and dtype are known, and whose values are read on request.

    It has the methods of a safetensors slice too, so that transformers can load from it.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Returns the values, mapped from the file where possible. They take no memory until used, and then only once.
    read: Callable[[], Tensor]
    #: Returns the values in memory that is freed with the tensor. Mapped pages would stay resident after their use.
    read_once: Callable[[], Tensor]
    #: Returns `tensor[indices]`. It is set only if some rows can be read without the others.
    read_rows: Callable[[Sequence[int]], Tensor] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        """A Stored for a tensor that is in memory already."""
        return cls.computed(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @classmethod
    def computed(cls, shape: tuple[int, ...], dtype: torch.dtype, compute: Callable[[], Tensor]) -> "Stored":
        """A Stored whose values `compute` makes anew on each read."""
        return cls(shape, dtype, compute, compute)

    @property
    def nbytes(self) -> int:
        """The size of the tensor's values in bytes."""
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def unmapped(self) -> "Stored":
        """The same tensor, with a `read` that copies the values into memory and does not map the file."""
        return replace(self, read=self.read_once)

    def rows(self, indices: Sequence[int]) -> Tensor:
        """The rows at these indices. Where the file allows it, no other row is read."""
        return self.read_once()[list(indices)] if self.read_rows is None else self.read_rows(indices)

    def placeholder(self) -> Tensor:
        """A meta tensor of the same shape and dtype."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def get_dtype(self) -> str:
        """The dtype's name in safetensors, such as `BF16`."""
        return _DTYPE_NAMES[self.dtype]

    def get_shape(self) -> list[int]:
        """The shape as a list, as a safetensors slice gives it."""
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def stored_from_header(name: str, dtype: str, shape: Iterable[int]) -> Stored:
    """A Stored for an entry of a safetensors header. Reading its values raises an error."""
    if dtype not in _DTYPES:
        raise CheckpointError(f"The tensor {name} has dtype {dtype}, which no supported format uses.")

    def refuse() -> Tensor:
        raise CheckpointError(f"The tensor {name} has not been downloaded.")

    return Stored.computed(tuple(shape), _DTYPES[dtype], refuse)


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view of a tensor, or of a contiguous copy. Such views let NaNs and FP8 values be compared."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have the same shape, dtype and bytes."""
    return a is b or ((a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(as_bytes(a), as_bytes(b).to(a.device)))


def largest_weight_dtype(tensors: Mapping[str, Stored]) -> torch.dtype:
    """The dtype of the largest float weight, which is taken for the model's if its config names none.

    Scales and a few small tensors may have another dtype.
    """
    floats = [stored for key, stored in tensors.items() if stored.dtype in FLOATS and key.endswith("weight")]
    return max(floats, key=lambda stored: stored.nbytes).dtype if floats else torch.get_default_dtype()


def open_files(paths: Iterable[str | Path]) -> dict[str, Stored]:
    """The tensors of safetensors files and torch pickles. A damaged file raises CheckpointError."""
    tensors: dict[str, Stored] = {}
    for path in map(Path, paths):
        found = open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        if twice := found.keys() & tensors.keys():
            raise CheckpointError(f"The tensor {min(twice)} is in {path.name} and in another shard; remove one.")
        tensors.update(found)
    return tensors


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({cause}). Download or write it again.")


def open_safetensors(path: Path) -> dict[str, Stored]:
    """The tensors of one safetensors file, unread."""
    try:
        # The library checks that the tensors follow each other without gaps, up to the end of the file.
        with safe_open(path, framework="pt", backend="pread") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: stored_from_header(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        status = path.stat()
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    # A mapping counts in full against limits on memory, so it is made only for `read`.
    mapped = cache(partial(safe_open, path, framework="pt"))

    def read(name: str) -> Tensor:
        return mapped().get_tensor(name)

    tensors = {}
    offset = status.st_size - sum(header.nbytes for header in headers.values())
    for name, header in headers.items():
        copy_out = partial(_copy_out, path, status, offset, header)
        tensors[name] = Stored(header.shape, header.dtype, partial(read, name), copy_out, copy_out)
        offset += header.nbytes
    return dict(sorted(tensors.items()))


def _copy_out(
    path: Path, opened: os.stat_result, offset: int, header: Stored, rows: Sequence[int] | None = None
) -> Tensor:
    """Read a tensor, or some of its rows, from a safetensors file into new memory.

    The library's slices are not used, since they either read the whole tensor or map the whole file.
    """
    if rows and not 0 <= min(rows) <= max(rows) < header.shape[0]:
        raise IndexError(f"A row outside 0 to {header.shape[0] - 1} was asked for.")
    shape = header.shape if rows is None else (len(rows), *header.shape[1:])
    tensor = torch.empty(shape, dtype=header.dtype, device="cpu")
    if tensor.numel():
        with path.open("rb") as file:
            for index, piece in zip(rows or [0], as_bytes(tensor).view(len(rows or [0]), -1).numpy(), strict=True):
                file.seek(offset + index * len(piece))
                file.readinto(piece)
            now = os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (opened.st_size, opened.st_mtime_ns):
            raise CheckpointError(f"{path} changed while it was being read. Start again.")
    return tensor


def _load_pickle(path: Path, device: str) -> Mapping[str, Tensor]:
    """The state dict in a torch pickle, loaded without running any code from it."""
    try:
        state = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "objects other than tensors, which are never unpickled" if zipfile.is_zipfile(path) else "no tensors"
        raise CheckpointError(f"{path} is damaged or holds {cause} (weights_only=True).") from error
    except Exception as error:  # The unpickler has no error class of its own for nonsense.
        raise _damaged(path, str(error).partition("\n")[0] or type(error).__name__) from None
    plain = isinstance(state, Mapping) and all(
        isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
        for key, value in state.items()
    )
    if not plain:
        raise CheckpointError(f"{path} does not hold a state dict, a mapping from names to tensors.")
    return state


def _open_pickle(path: Path) -> dict[str, Stored]:
    """The tensors of a torch pickle, unread. The first read loads the whole file."""
    values: dict[str, Tensor] = {}
    # transformers reads from several threads, and each would load the whole file.
    lock = threading.Lock()

    def take(name: str) -> Tensor:
        with lock:
            if name not in values:
                values.update(_load_pickle(path, "cpu"))
            # A matrix is handed over rather than kept, so that a repacked tensor frees its source.
            tensor = values.pop(name) if values[name].dim() > 1 else values[name]
        return tensor.detach().contiguous()

    headers = _load_pickle(path, "meta")
    return {name: Stored.computed(tuple(t.shape), t.dtype, partial(take, name)) for name, t in headers.items()}
