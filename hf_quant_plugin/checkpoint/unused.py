"""Stored tensors that transformers has no place for, such as multi-token prediction layers. Servers use them."""

import json
import re
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from hf_quant_plugin.checkpoint import shards
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.source import Origin
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.loading.auto import fetch
from hf_quant_plugin.loading.streaming import open_checkpoint, open_dense, settings_of

#: Buffers that older releases stored, and that every reader now computes.
_COMPUTED = ("inv_freq", "position_ids", "masked_bias", "cos_cached", "sin_cached")


def worth_keeping(unused: Mapping[str, Stored]) -> dict[str, Stored]:
    def is_computed(name: str, stored: Stored) -> bool:
        leaf = name.rpartition(".")[2]
        return leaf in _COMPUTED or (leaf in ("bias", "causal_mask") and len(stored.shape) == 4)

    return {name: stored for name, stored in unused.items() if not is_computed(name, stored)}


def ignore_entries(dropped: Mapping[str, Stored]) -> list[str]:
    """What tells a server that these layers are dense."""
    entries = []
    for name, stored in dropped.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and len(stored.shape) == 2 and stored.dtype in FLOATS:
            entries.append(module)
        elif leaf.endswith("_proj") and len(stored.shape) == 3:
            # Fused experts, which servers look up one by one.
            entries.append(f"re:{re.escape(module)}\\..*")
    return list(dict.fromkeys(entries))


def describe(dropped: Mapping[str, Stored]) -> str:
    return f"Copied {len(dropped)} tensors that transformers does not load, such as {min(dropped)}, unquantized."


def ignore_in_config(folder: Path, dropped: Mapping[str, Stored]) -> None:
    path, entries = folder / "config.json", ignore_entries(dropped)
    config = json.loads(path.read_bytes())
    if entries and (settings := config.get("quantization_config")):
        settings["ignore"] = list(dict.fromkeys([*settings.get("ignore", ()), *entries]))
        path.unlink()  # It may be a link.
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def add_dropped(folder: Path, source: str | PathLike[str], **hub_arguments: Any) -> list[str]:
    """Give a folder that `save_pretrained` has just written the dropped tensors of its source, in a new shard.

    Nothing is added if the saved model is of another class than the source's, such as its text half alone.
    """
    if fetch(source, neural_compressor.CONFIG_FILE, **hub_arguments) is not None:
        return []  # It was saved from a loaded model.
    origin = Origin(source, **hub_arguments)
    saved = Origin(folder, trust_remote_code=origin.trust_remote_code)
    if saved.config.architectures != origin.config.architectures:
        return []
    opened = open_dense(origin, values=False) if settings_of(origin)[0] is None else open_checkpoint(origin)
    names = worth_keeping(opened.unused if opened else {}).keys() - saved.tensors().keys()
    if settings_of(saved)[0] is None and any(name.endswith(".weight_scale") for name in names):
        lost = f"{len(names)} tensors that transformers does not load, such as {min(names)}"
        warnings.warn(f"The dense model lacks {lost}, since they are quantized.", FallbackWarning, stacklevel=2)
        return []
    if not names:
        return []
    dropped = {name: stored for name, stored in origin.tensors().items() if name in names}
    paths = [folder / name for name in shards.shard_names(len(saved.files) + 1)]
    layout = {name: stored.placeholder() for name, stored in dropped.items()}
    shards.write_files({paths[-1]: layout}, ((name, stored.read()) for name, stored in dropped.items()))
    for old, new in zip(saved.files, paths, strict=False):
        old.rename(new)
    (folder / shards.INDEX).unlink(missing_ok=True)
    shards.write_index(folder, paths)
    ignore_in_config(folder, dropped)
    return sorted(dropped)
