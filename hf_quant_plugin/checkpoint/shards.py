"""The names of a model's safetensors shards and of their index."""

import json
from pathlib import Path, PurePosixPath

from hf_quant_plugin.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def listed_shards(index: Path) -> list[str]:
    """The sorted names of the weight files that an index lists."""
    try:
        return sorted({inside(index, name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, json.JSONDecodeError, UnicodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged ({error!r}). Download or write it again.") from None


def inside(source: object, name: str) -> str:
    """A file name from an untrusted file, once it is checked not to lead out of the checkpoint.

    `source` is what the error calls the file that gave the name.
    """
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise CheckpointError(f"{source} names {name!r}, which lies outside the checkpoint.")
    return name


def with_variant(name: str, variant: str | None) -> str:
    """The name that transformers gives a weight file or an index of a variant, such as `model.fp16.safetensors`."""
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"
