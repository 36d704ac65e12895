"""The weight files of a checkpoint: names, shapes and dtypes at once, values on request."""

import pickle
import threading
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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
    """A tensor that has not been read. It also passes for a safetensors slice, which transformers loads from."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The values, mapped from the file where possible: they take no memory until used, and then only once.
    read: Callable[[], Tensor]
    #: The same for a tensor that is about to be converted. Mapped pages would stay resident beside the result.
    read_once: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls.computed(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @classmethod
    def computed(cls, shape: tuple[int, ...], dtype: torch.dtype, compute: Callable[[], Tensor]) -> "Stored":
        return cls(shape, dtype, compute, compute)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def placeholder(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def get_dtype(self) -> str:
        return _DTYPE_NAMES[self.dtype]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def stored_from_header(name: str, dtype: str, shape: Iterable[int], read: Any = None, read_once: Any = None) -> Stored:
    if dtype not in _DTYPES:
        raise CheckpointError(f"The tensor {name} has dtype {dtype}, which no supported format uses.")
    return Stored(tuple(shape), _DTYPES[dtype], read, read_once)


def open_files(paths: Iterable[str | Path]) -> dict[str, Stored]:
    """The tensors of safetensors files and torch pickles. A damaged file raises CheckpointError."""
    tensors: dict[str, Stored] = {}
    for path in map(Path, paths):
        found = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        if twice := found.keys() & tensors.keys():
            raise CheckpointError(f"The tensor {min(twice)} is in {path.name} and in another shard; remove one.")
        tensors.update(found)
    return tensors


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({cause}). Download or write it again.")


def _open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        unmapped = safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    # A mapping counts in full against limits on memory, even if only the headers are wanted.
    mapped = cache(partial(safe_open, path, framework="pt"))

    def read(name: str) -> Tensor:
        return mapped().get_tensor(name)

    slices = {name: unmapped.get_slice(name) for name in unmapped.keys()}  # noqa: SIM118 (not a dict)
    return {
        name: stored_from_header(
            name, piece.get_dtype(), piece.get_shape(), partial(read, name), partial(unmapped.get_tensor, name)
        )
        for name, piece in slices.items()
    }


def _load_pickle(path: Path, device: str) -> Mapping[str, Tensor]:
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
    values: dict[str, Tensor] = {}
    # transformers reads from several threads, and each would load the whole file.
    lock = threading.Lock()

    def take(name: str) -> Tensor:
        with lock:
            if name not in values:
                values.update(_load_pickle(path, "cpu"))
            # Handed over rather than kept, so that a repacked tensor frees its source.
            tensor = values.pop(name) if values[name].dim() > 1 else values[name]
        return tensor.detach().contiguous()

    headers = _load_pickle(path, "meta")
    return {name: Stored.computed(tuple(t.shape), t.dtype, partial(take, name)) for name, t in headers.items()}
