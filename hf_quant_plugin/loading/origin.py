"""What `from_pretrained` leaves on a model: where its checkpoint is, its fold record, and the token that reaches it.

This module is imported along with transformers, so it stays light. The attributes pickle as plain data, because a dense
model must unpickle without this package.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers.utils import cached_file

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE


class _HeldToken:
    """A Hub token that copies of a model share, and that a pickle holds as None."""

    def __init__(self, value: str | bool) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def record_origin(model: nn.Module, load_config: Any, files: Sequence[str] | None) -> None:
    """Note on the model which checkpoint transformers is loading. `load_config` is its `LoadStateDictConfig`."""
    if not (files and load_config.pretrained_model_name_or_path) or origin_of(model) is not None:
        return
    origin, token = _location(load_config, Path(files[0])), (load_config.download_kwargs or {}).get("token")
    vars(model)["_hf_quant_origin"] = origin
    if token is not None:
        vars(model)["_hf_quant_token"] = _HeldToken(token)
    if (record := _read_fold_record(origin, token)) is not None:
        vars(model)["_hf_quant_folds"] = record


def origin_of(model: nn.Module) -> dict[str, Any] | None:
    """The arguments of `CheckpointSource.of` for the checkpoint that the model was loaded from."""
    return vars(model).get("_hf_quant_origin")


def token_of(model: nn.Module) -> str | bool | None:
    """The `token` that `from_pretrained` was given for this model."""
    held = vars(model).get("_hf_quant_token")
    return None if held is None else held.value


def fold_record_of(model: nn.Module) -> bytes | None:
    """The contents of the fold record that was read with the weights, or None if none was."""
    return vars(model).get("_hf_quant_folds")


def had_no_fold_record(model: nn.Module) -> bool:
    """Whether the model came from a folder that had no fold record at the time, whatever the folder holds now."""
    origin = origin_of(model)
    return origin is not None and "revision" not in origin and fold_record_of(model) is None


def _location(load_config: Any, file: Path) -> dict[str, Any]:
    """The arguments of `CheckpointSource.of`. transformers remembers the name, but not the commit or the subfolder."""
    name, given = os.fspath(load_config.pretrained_model_name_or_path), load_config.download_kwargs or {}
    variant = re.fullmatch(r"(?:pytorch_)?model\.(.+?)(?:-\d+-of-\d+)?\.(?:safetensors|bin)", file.name)
    origin = {key: given.get(key) for key in ("subfolder", "cache_dir", "local_files_only")}
    origin["variant"] = variant[1] if variant and not variant[1].startswith("safetensors") else None
    if Path(name).exists():
        return {**origin, "name": str(Path(name).resolve())}
    commit = next((folder.name for folder in file.parents if folder.parent.name == "snapshots"), None)
    return {**origin, "name": name, "revision": commit}


def _read_fold_record(origin: dict[str, Any], token: str | bool | None) -> bytes | None:
    subfolder = origin["subfolder"] or ""
    if "revision" not in origin:
        path = Path(origin["name"], subfolder, FOLDS_FILE)
        return path.read_bytes() if path.is_file() else None
    # A commit never changes, so a record that is out of reach now can still be fetched when it is needed.
    with suppress(OSError):
        found = cached_file(
            origin["name"],
            FOLDS_FILE,
            subfolder=subfolder,
            revision=origin["revision"],
            cache_dir=origin["cache_dir"],
            local_files_only=bool(origin["local_files_only"]),
            token=token,
            _raise_exceptions_for_missing_entries=False,
        )
        return None if found is None else Path(found).read_bytes()
    return None
