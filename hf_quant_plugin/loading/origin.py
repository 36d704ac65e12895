"""Recording which checkpoint `from_pretrained` loads a model from, with its fold record and the Hub token.

This module is imported along with transformers, so it imports nothing heavy.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.utils import cached_file

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE
from hf_quant_plugin.loading.model_state import ModelState

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig

    from hf_quant_plugin.checkpoint.source import GgufSource

_WEIGHTS_WITH_VARIANT = re.compile(r"(?:pytorch_)?model\.(.+?)(?:-\d+-of-\d+)?\.(?:safetensors|bin)")


def record_origin(model: nn.Module, load_config: "LoadStateDictConfig", files: Sequence[str] | None) -> None:
    """Store in the model's state which checkpoint transformers is loading, unless an earlier load has done so."""
    state = ModelState(model)
    name = load_config.pretrained_model_name_or_path
    if not files or not name or state.origin is not None:
        return
    download_arguments = dict(load_config.download_kwargs or {})
    origin = _checkpoint_location(os.fspath(name), download_arguments, Path(files[0]))
    state.origin = origin
    state.token = (load_config.download_kwargs or {}).get("token")
    state.fold_record = _read_fold_record(origin, state.token)


def record_gguf_origin(model: nn.Module, source: "GgufSource") -> None:
    """Store in the model's state which GGUF file it is loaded from, and name the model for that file.

    transformers has named it for the temporary folder with its config. PEFT records the name as an adapter's base.
    """
    state = ModelState(model)
    state.origin, state.token = source.location, source.token
    state.fold_record = folds.to_bytes() if (folds := source.folds()) else None
    for module in model.modules():
        if hasattr(module, "name_or_path"):
            vars(module)["name_or_path"] = vars(module)["config"].name_or_path = source.name


def had_no_fold_record(model: nn.Module) -> bool:
    """Whether the model came from a folder that had no fold record at the time, whatever the folder holds now."""
    state = ModelState(model)
    return state.origin is not None and "revision" not in state.origin and state.fold_record is None


def _checkpoint_location(name: str, download_arguments: dict[str, Any], weights_file: Path) -> dict[str, Any]:
    """The arguments of `CheckpointSource.of` for the checkpoint that `weights_file` belongs to.

    transformers remembers a model's name, but not its commit, its subfolder or its variant.
    """
    location = {key: download_arguments.get(key) for key in ("subfolder", "cache_dir", "local_files_only")}
    variant = _WEIGHTS_WITH_VARIANT.fullmatch(weights_file.name)
    location["variant"] = variant[1] if variant and not variant[1].startswith("safetensors") else None
    if Path(name).exists():
        return {**location, "name": str(Path(name).resolve())}
    commit = next((folder.name for folder in weights_file.parents if folder.parent.name == "snapshots"), None)
    return {**location, "name": name, "revision": commit}


def _read_fold_record(origin: dict[str, Any], token: str | bool | None) -> bytes | None:
    """The contents of the checkpoint's fold record, or None if it has none or the Hub is out of reach.

    The record is downloaded along with the weights, so that an adapter can be loaded offline later.
    """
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
