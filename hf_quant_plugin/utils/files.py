"""Reading JSON, and writing files so that they appear whole or not at all."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from hf_quant_plugin.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a checkpoint's file. A missing or damaged file raises CheckpointError."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Download or write it again.") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Download or write it again.")
    return data


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Write a JSON object with sorted keys, so that the file appears whole or not at all."""
    replace_file(path, json.dumps(data, indent=2, sort_keys=True) + "\n")


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def replace_file(path: Path, content: str | bytes) -> None:
    """Write a file so that it appears whole or not at all.

    A link at `path` is replaced and not followed, since it might lead into the Hub cache.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.replace(path)


def publish(draft: Path, path: Path) -> None:
    """Rename a file or folder so that, even after a power cut, `path` is absent or whole."""
    for item in [draft, *(draft.rglob("*") if draft.is_dir() else ())]:
        _sync(item)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    """Flush a file or a folder to disk. Windows cannot flush a folder."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def work_folder(output: Path) -> Path:
    """The folder beside `output` that holds a run's unfinished work."""
    return output.with_name(f"{output.name}.unfinished")


def nearest_folder(path: Path) -> Path:
    """The first of `path` and its parents that exists."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))
