"""Safetensors shards and their index, written one tensor at a time: `save_file` needs a whole shard in memory."""

import json
from pathlib import Path, PurePosixPath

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
        raise CheckpointError(f"{source} names {name!r}, which lies outside the checkpoint.")
    return name


def with_variant(name: str, variant: str | None) -> str:
    """The name that transformers gives a weight file or an index of a variant, such as `model.fp16.safetensors`."""
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"
