"""Reads and writes safetensors files one tensor at a time. Nothing is mapped, so only that tensor takes memory."""

import json
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import Stored, stored_from_header
from hf_quant_plugin.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def listed_shards(index: Path) -> list[str]:
    """The files that an index names."""
    try:
        return sorted({inside(index, name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged ({error!r}). Download or write it again.") from None


def inside(source: object, name: str) -> str:
    """`name`, if that file would lie in the checkpoint that names it."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise CheckpointError(f"{source} names the weight file {name!r}, which lies outside the checkpoint.")
    return name


@dataclass(frozen=True)
class Span:
    """Where a tensor lies in a file. It is the `read` of that tensor's Stored."""

    path: Path
    #: The file's size and time of change when it was opened.
    stamp: tuple[int, int]
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self._fill(torch.empty(self.shape, dtype=self.dtype), [0])

    def rows(self, indices: list[int]) -> Tensor:
        """`tensor[indices]`."""
        if indices and not 0 <= min(indices) <= max(indices) < self.shape[0]:
            raise IndexError(f"A row outside 0 to {self.shape[0] - 1} was asked for.")
        return self._fill(torch.empty((len(indices), *self.shape[1:]), dtype=self.dtype), indices)

    def _fill(self, tensor: Tensor, pieces: list[int]) -> Tensor:
        if tensor.numel():
            with self.path.open("rb") as file:
                for index, piece in zip(pieces, _bytes(tensor).reshape(len(pieces), -1), strict=True):
                    file.seek(self.offset + index * len(piece))
                    file.readinto(piece)
                if _stamp(os.fstat(file.fileno())) != self.stamp:
                    raise CheckpointError(f"{self.path} changed while it was being read. Start again.")
        return tensor


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _bytes(tensor: Tensor) -> Any:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def read_shards(paths: Iterable[Path]) -> dict[str, Stored]:
    """Like `formats.files.open_files`, but each read gives memory of its own."""
    tensors: dict[str, Stored] = {}
    for path in paths:
        try:
            # The library checks that the header is sound and covers the file exactly.
            with safe_open(path, framework="pt", backend="pread"), path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header, stamp = json.loads(file.read(length)), _stamp(os.fstat(file.fileno()))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is missing, cut off or damaged ({error}). Download it again.") from None
        header.pop("__metadata__", None)
        for name, row in header.items():
            if name in tensors:
                raise CheckpointError(f"The tensor {name} is in {path.name} and in another shard; remove one.")
            bare = stored_from_header(name, row["dtype"], row["shape"])
            span = Span(path, stamp, 8 + length + row["data_offsets"][0], bare.shape, bare.dtype)
            tensors[name] = Stored.computed(bare.shape, bare.dtype, span)
    return tensors


def write_shards(
    folder: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], max_bytes: int
) -> None:
    """Write a model's weights. `layout` has a tensor of each shape and dtype, and `tensors` come in any order."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in layout.items():
        if shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    paths = [folder / name for name in shard_names(len(shards))]
    write_files(dict(zip(paths, shards, strict=True)), tensors)
    write_index(folder, paths)


def shard_names(count: int) -> list[str]:
    return [SINGLE] if count == 1 else [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]


def write_files(layouts: Mapping[Path, Mapping[str, Tensor]], tensors: Iterable[tuple[str, Tensor]]) -> None:
    places = {
        name: (path, offset) for path, layout in layouts.items() for name, offset in _write_header(path, layout).items()
    }
    for name, tensor in tensors:
        path, offset = places.pop(name)
        planned = layouts[path][name]
        if (tensor.shape, tensor.dtype) != (planned.shape, planned.dtype):
            raise RuntimeError(f"{name} is {tensor.dtype} {tuple(tensor.shape)}, but {planned} was laid out.")
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(_bytes(tensor.detach().cpu().contiguous()))
        del tensor
    if places:
        raise RuntimeError(f"{min(places)} was laid out, but never written.")


def write_index(folder: Path, paths: list[Path]) -> None:
    """A single file needs none."""
    if len(paths) > 1:
        shards = {path.name: read_shards([path]) for path in paths}
        total = sum(stored.nbytes for shard in shards.values() for stored in shard.values())
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_header(path: Path, layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Start the file, and give each tensor's place in it."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Wide elements first, so that every tensor is aligned.
    for name in sorted(layout, key=lambda name: -layout[name].element_size()):
        stored = Stored.of(layout[name])
        header[name] = {"dtype": stored.get_dtype(), "shape": stored.shape, "data_offsets": (end, end + stored.nbytes)}
        end += stored.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return {name: 8 + len(text) + header[name]["data_offsets"][0] for name in layout}
