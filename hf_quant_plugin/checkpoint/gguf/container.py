"""The container of a GGUF file: its metadata, and where each tensor's bytes are.

The file is untrusted. No count in it is believed before it has been compared with a limit and with the bytes that are
left. The reader of the `gguf` package is not used, since it believes them all, and takes a minute for a vocabulary.
"""

import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.gguf.metadata import damaged
from hf_quant_plugin.checkpoint.gguf.names import MAGIC
from hf_quant_plugin.errors import CheckpointError, UnsupportedError

#: Real headers have up to 20 MB and 1.3 million values.
_MAX_HEADER_BYTES = 128 << 20
_MAX_VALUES = 4 << 20
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4
#: The code of `struct` and of numpy for each type of metadata value that has a fixed size, by the type's number.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


def require_gguf() -> ModuleType:
    """Import and return the optional `gguf` package, or raise an error that says how to install it."""
    try:
        import gguf
    except ImportError:
        raise UnsupportedError("GGUF files need the gguf package: pip install 'hf-quant-plugin[gguf]'.") from None
    return gguf


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a GGUF file, unread."""

    name: str
    #: The shape with the columns last, which is the reverse of the file's own order.
    shape: tuple[int, ...]
    type_number: int
    path: Path
    offset: int
    #: The size and the time of change that the file had when it was opened.
    stamp: tuple[int, int]

    @cached_property
    def _type(self) -> tuple[str, int, int]:
        gguf = require_gguf()
        if self.type_number not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"{self.path} has {self.name} in type number {self.type_number}, which the gguf package does not "
                "know. Unless the file is damaged, upgrade that package, or use a file of another type."
            )
        return gguf.GGMLQuantizationType(self.type_number).name, *gguf.GGML_QUANT_SIZES[self.type_number]

    @property
    def kind(self) -> str:
        """The name of the tensor's type, such as "Q4_K"."""
        return self._type[0]

    @property
    def block_columns(self) -> int:
        """The number of values in a block of the tensor's type."""
        return self._type[1]

    def bytes_of(self, values: int) -> int:
        """The number of bytes that so many values take, which must be whole blocks."""
        return values // self.block_columns * self._type[2]

    @property
    def nbytes(self) -> int:
        """The size of the tensor in the file."""
        return self.bytes_of(math.prod(self.shape))

    def read(self, first: int, rows: int, columns: int) -> Tensor:
        """The uint8 `[rows, row bytes]` from row `first` onward, taking the tensor as rows of `columns` values."""
        data = torch.empty(rows, self.bytes_of(columns), dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + first * data.shape[1])
            file.readinto(data.view(-1).numpy().data)
            if file_stamp(os.fstat(file.fileno())) != self.stamp:
                raise CheckpointError(f"{self.path} changed while it was being read. Start again.")
        return data


@dataclass(frozen=True)
class Container:
    """The header of one GGUF file."""

    path: Path
    values: Mapping[str, Any]
    tensors: Mapping[str, FileTensor]
    size: int

    def check_tensors(self) -> None:
        """Raise unless each tensor consists of whole blocks, and lies within the file and apart from the others."""
        end = 0
        for tensor in sorted(self.tensors.values(), key=lambda tensor: tensor.offset):
            if 0 in tensor.shape or tensor.shape[-1] % tensor.block_columns:
                raise damaged(str(self.path), f"{tensor.name} is {tensor.kind} of the shape {list(tensor.shape)}")
            if tensor.offset < end:
                raise damaged(str(self.path), f"{tensor.name} overlaps another tensor")
            end = tensor.offset + tensor.nbytes
            if end > self.size:
                raise damaged(str(self.path), f"{tensor.name} ends at byte {end:,} of {self.size:,}")


def file_stamp(status: os.stat_result) -> tuple[int, int]:
    """A file's size and time of change, which show whether it has been replaced."""
    return status.st_size, status.st_mtime_ns


def read_container(path: Path) -> Container:
    """Read the header of a GGUF file. One that is damaged is refused."""
    with path.open("rb") as file:
        stamp = file_stamp(os.fstat(file.fileno()))
        header = _HeaderReader(str(path), file, stamp[0])
        tensor_count, value_count = header.counts()
        values = header.entries(value_count, lambda: header.value(header.scalar("I")))
        places = header.entries(tensor_count, header.tensor_place)
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(str(path), f"general.alignment is {alignment!r:.50}")
        start = file.tell() + -file.tell() % alignment
    tensors = {
        name: FileTensor(name, shape, type_number, path, start + offset, stamp)
        for name, (shape, type_number, offset) in places.items()
    }
    return Container(path, values, tensors, stamp[0])


class _HeaderReader:
    """The reader of the parts of a header, in their order, within a budget of bytes and of values."""

    def __init__(self, name: str, file: BinaryIO, size: int) -> None:
        self._name = name
        self._file = file
        self._bytes_left = min(size, _MAX_HEADER_BYTES)
        self._values_left = _MAX_VALUES
        self._where = "its first bytes"

    def _take(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0 or len(data := self._file.read(count)) < count:
            raise damaged(self._name, f"its header ends, or exceeds {_MAX_HEADER_BYTES >> 20} MiB, at {self._where}")
        return data

    def scalar(self, code: str) -> Any:
        """The next number, of the type that has this code in `struct`."""
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        """The next string."""
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def counts(self) -> tuple[int, int]:
        """Check the start of the file, and return its numbers of tensors and of metadata values."""
        if self._take(len(MAGIC)) != MAGIC:
            raise damaged(self._name, "it does not start as a GGUF file does")
        if (version := self.scalar("I")) not in (2, 3):
            raise UnsupportedError(
                f"{self._name} has GGUF version {version}. Only the little-endian versions 2 and 3 are read, so "
                "download or convert the model again."
            )
        counts = self.scalar("Q"), self.scalar("Q")
        if max(counts) > _MAX_ENTRIES:
            raise damaged(self._name, f"it claims {counts[0]:,} tensors and {counts[1]:,} keys")
        return counts

    def entries(self, count: int, read: Any) -> dict[str, Any]:
        """The next `count` names, each with what the function `read` makes of the bytes after it."""
        found: dict[str, Any] = {}
        for _ in range(count):
            name = self.text()
            self._where = f"{name:.100}"
            if name in found:
                raise damaged(self._name, f"it has {self._where} twice")
            found[name] = read()
        return found

    def value(self, kind: int) -> Any:
        """The next metadata value. A float32 becomes the shortest decimal that stands for it, such as 1e-5."""
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            return self._array(self.scalar("I"), self.scalar("Q"))
        code = self._code(kind)
        return float(str(np.float32(self.scalar(code)))) if code == "f" else self.scalar(code)

    def _array(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise damaged(self._name, f"{self._where} claims {count:,} values")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self._name, f"{self._where} has a value of type {kind}")
        return _SCALARS[kind]

    def tensor_place(self) -> tuple[tuple[int, ...], int, int]:
        """The next tensor's shape with the columns last, the number of its type, and its offset in the data."""
        dimensions = self.scalar("I")
        if dimensions > _MAX_DIMENSIONS:
            raise damaged(self._name, f"{self._where} has {dimensions:,} dimensions")
        shape = tuple(self.scalar("Q") for _ in range(dimensions))[::-1]
        return shape or (1,), self.scalar("I"), self.scalar("Q")
