"""Writing safetensors shards and their index one tensor at a time, since `save_file` needs a whole shard in memory."""

import json
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, listed_shards, with_variant
from hf_quant_plugin.checkpoint.tensors import Stored, as_bytes
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import write_json

#: The most that a shard takes besides its tensors and their entries: a length, metadata and padding.
_SHARD_OVERHEAD_BYTES = 128


def write_shards(
    folder: Path,
    layout: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    max_bytes: int,
    variant: str | None = None,
) -> None:
    """Write a model's weights in place of any earlier ones, which stay until all the new ones are complete.

    `layout` gives each tensor's shape and dtype, and may be on the meta device. `tensors` may come in any order.
    """
    stem = with_variant(SINGLE, variant).removesuffix(".safetensors")
    index = with_variant(INDEX, variant)
    shards = _split(layout, max_bytes)
    if len(shards) == 1:
        names = [f"{stem}.safetensors"]
    else:
        names = [f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    files = dict(zip(names, shards, strict=True))
    # The earlier files may be mapped by the very model that is being saved.
    drafts = {name: folder / f".{name}.draft" for name in files}
    try:
        _write_files({drafts[name]: shard for name, shard in files.items()}, tensors)
        for name in _earlier_files(folder, stem, index) - files.keys():
            (folder / name).unlink(missing_ok=True)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    if len(files) > 1:
        weight_map = {name: file for file, shard in files.items() for name in shard}
        total = sum(tensor.nbytes for tensor in layout.values())
        write_json(folder / index, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(layout: Mapping[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    """The tensors in order, divided into shards of at most `max_bytes`. A larger tensor gets a shard of its own."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in layout.items():
        if shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _earlier_files(folder: Path, stem: str, index: str) -> set[str]:
    """The names of the weight files and the index that an earlier save may have left in a folder.

    They must go, since transformers prefers a single file to an index, and servers read every safetensors file.
    """
    pattern = re.compile(re.escape(stem) + r"(-\d+-of-\d+)?\.safetensors")
    names = {index, *(path.name for path in folder.iterdir() if pattern.fullmatch(path.name))}
    with suppress(CheckpointError):
        names.update(name for name in listed_shards(folder / index) if name.endswith(".safetensors"))
    return names


def _write_files(layouts: Mapping[Path, Mapping[str, Tensor]], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write each file's header, and then each tensor at its place as it arrives."""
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
            file.write(as_bytes(tensor).cpu().numpy().data)
        del tensor
    if places:
        raise RuntimeError(f"{min(places)} was laid out, but never written.")


def largest_file_bytes(layout: Mapping[str, Tensor], max_bytes: int) -> int:
    """A close upper bound on the total size of the shards that `write_shards` would write.

    It counts one header of all tensors, whose offsets are at least as long as those in any shard.
    """
    data = sum(tensor.nbytes for tensor in layout.values())
    return len(_header(layout)[0]) + data + _SHARD_OVERHEAD_BYTES * len(_split(layout, max_bytes))


def _write_header(path: Path, layout: Mapping[str, Tensor]) -> dict[str, int]:
    header, places = _header(layout)
    path.write_bytes(header)
    return places


def _header(layout: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """The header of a safetensors file with these tensors, and the offset of each tensor in the file."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Tensors with wide elements come first, so that every tensor is aligned.
    for name in sorted(layout, key=lambda name: -layout[name].element_size()):
        stored = Stored.of(layout[name])
        header[name] = {"dtype": stored.get_dtype(), "shape": stored.shape, "data_offsets": (end, end + stored.nbytes)}
        end += stored.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    places = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in layout}
    return struct.pack("<Q", len(text)) + text, places
