"""The config.json to write: the source's own, with only what has changed.

Serialising the config object would respell keys such as `rope_theta`, and readers with an older transformers would then
silently use their defaults.
"""

import copy
import json
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.checkpoint.copying import scrubbed
from hf_quant_plugin.checkpoint.readers.registry import remove_declared
from hf_quant_plugin.checkpoint.source import CheckpointSource

_DTYPE_KEYS = ("dtype", "torch_dtype")
_BOOKKEEPING = (*_DTYPE_KEYS, "_name_or_path", "transformers_version", "transformers_weights", "architectures")


def dense_config(model: PreTrainedModel, source: CheckpointSource | None) -> dict[str, Any]:
    """The contents of a model's config.json, without `quantization_config`. They keep the spelling of `source`."""
    config = copy.deepcopy(model.config)
    remove_declared(config)
    written = _edited_original(config, source.raw_config) if source else None
    written = written or json.loads(config.to_json_string())
    written.pop("transformers_weights", None)
    written["architectures"] = [type(model).__name__]
    if declared_dtype(written) != model.dtype:
        _set_dtype(written, str(model.dtype).removeprefix("torch."), top=True)
    return scrubbed(written)


def declared_dtype(config: dict[str, Any]) -> torch.dtype | None:
    """The dtype that the contents of a config.json name, or None if they name none."""
    dtype = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    return dtype if isinstance(dtype, torch.dtype) else None


def _set_dtype(config: dict[str, Any], name: str, top: bool) -> None:
    """Set the dtype in a config.json and in its nested configs. Only the `top` one gets the key if it lacks it."""
    keys = [key for key in _DTYPE_KEYS if key in config]
    if top and not keys:
        keys = ["dtype"]
    config.update(dict.fromkeys(keys, name))
    for key, part in config.items():
        if isinstance(part, dict) and (key.endswith("_config") or "model_type" in part):
            _set_dtype(part, name, top=False)


def _edited_original(config: PreTrainedConfig, original: dict[str, Any]) -> dict[str, Any] | None:
    """The `original` config.json, edited so that it reads back as `config`. None means that no such edit was found."""
    if original.get("model_type") != config.model_type:
        return None
    edited = copy.deepcopy(original)
    wanted = _values(config)
    remove_declared(edited)

    def parsed() -> dict[str, Any]:
        return _values(type(config).from_dict(copy.deepcopy(edited)))

    try:
        return edited if _apply_changes(edited, parsed(), wanted) and parsed() == wanted else None
    except Exception:  # Config classes validate in their own ways, and the folder may hold another model by now.
        return None


def _values(config: PreTrainedConfig) -> dict[str, Any]:
    """All the settings of a config as plain data, without the keys that only record how it was saved."""

    def hook(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in _BOOKKEEPING}

    return json.loads(config.to_json_string(use_diff=False), object_hook=hook)


def _apply_changes(raw: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Make the changes from `before` to `after` in the `raw` config.json, and return whether that was possible."""
    for key in before.keys() - after.keys():
        raw.pop(key, None)
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if all(isinstance(part, dict) for part in (raw.get(key), before.get(key), value)) and "model_type" in value:
            if not _apply_changes(raw[key], before[key], value):
                return False
        elif key not in raw and key.startswith(("rope_", "layer_types")):
            return False  # The value was derived from older keys, which would now contradict it.
        else:
            raw[key] = value
    return True
